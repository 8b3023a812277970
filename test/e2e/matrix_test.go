package e2e

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
	"github.com/sluice-proxy/sluice/test/internal/each"
	"github.com/sluice-proxy/sluice/test/lab"
)

// cell is one way to reach one endpoint.
type cell struct {
	client   *lab.Host
	protocol lab.Protocol
	frontend string
	to       netip.AddrPort
	server   *lab.Server
}

type matrix struct {
	*lab.Lab
	clients []*lab.Host
	cells   []cell
}

func TestMatrix(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]lab.Options{
		"apiserver": {APIServer: true},
		"vxlan":     {VXLAN: true, NoOffloads: true, NoBridgeNetfilter: true},
	} {
		t.Run(name, func(t *testing.T) {
			each.Lane(t, func(t *testing.T, lane, flag string) {
				m := newMatrix(t, options)
				if log := m.StartSluice(t, flag)[0].Log(); strings.Contains(log, "level=WARN") {
					t.Errorf("the daemon started with warnings:\n%s", log)
				}
				m.run(t)
				m.checkLane(t, lane)
				m.checkHandshakes(t)
			})
		})
	}
}

func newMatrix(t *testing.T, options lab.Options) *matrix {
	m := &matrix{Lab: lab.New(t, options)}
	node := m.Node1
	pods := []*lab.Pod{
		node.AddPod(t, "routed"), node.AddBridgedPod(t, "bridged"),
		node.AddPodWith(t, "unnumbered", lab.PodOptions{Wiring: lab.Unnumbered}),
	}
	m.clients = []*lab.Host{node.Host, m.Outside}
	// Each pod serves too, so it is its own endpoint in some cells.
	servers := []*lab.Host{
		node.AddBridgedPod(t, "next-door").Host, m.Node2.AddPod(t, "remote").Host, node.Host, m.Node2.Host,
		m.AddNeighbour(t, "external", 50),
	}
	for _, pod := range pods {
		m.clients, servers = append(m.clients, pod.Host), append(servers, pod.Host)
	}
	for _, host := range servers {
		server := host.Serve(t, 8080)
		service := m.Service("to-"+host.Name(), server).WithLoadBalancer().WithExternalIPs()
		m.Apply(t, service)
		for _, client := range m.clients {
			m.addCells(client, service, server)
		}
	}
	return m
}

func (m *matrix) addCells(client *lab.Host, service *lab.Service, server *lab.Server) {
	eachKind(func(protocol lab.Protocol, family lab.Family) {
		frontends := map[string]netip.AddrPort{
			"ClusterIP": service.ClusterIP(family), "NodePort": service.NodePort(m.Node1.IP(family)),
			"LoadBalancer": service.LoadBalancerIP(family), "ExternalIP": service.ExternalIP(family),
		}
		if client == m.Node1.Host {
			frontends["localhost"] = service.NodePort(lab.Loopback.IP(family))
		}
		for frontend, to := range frontends {
			m.cells = append(m.cells, cell{client, protocol, frontend, to, server})
		}
	})
}

func (m *matrix) run(t *testing.T) {
	var group errgroup.Group
	group.SetLimit(24)
	for _, c := range m.cells {
		group.Go(func() error {
			if err := m.try(c); err != nil {
				t.Errorf("%s %s from %s by %s to %s: %v", lab.FamilyOf(c.to.Addr()), c.protocol, c.client.Name(),
					c.frontend, c.server.Host.Name(), err)
			}
			return nil
		})
	}
	lab.Must(t, group.Wait())
}

func (m *matrix) try(c cell) error {
	conn, err := c.client.Dial(c.protocol, c.to, lab.Patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, err := conn.Ask()
	if err != nil {
		return err
	}
	if reply.Server != c.server.Host.Name() || !m.isRightSource(c, conn.Source().Addr(), reply.Source.Addr()) {
		return fmt.Errorf("%s answered, and saw %s as %s", reply.Server, conn.Source(), reply.Source)
	}
	if err := exchange(conn, c.protocol); err != nil {
		return fmt.Errorf("while young: %w", err)
	}
	if err := keepTalking(conn, reply); err != nil {
		return err
	}
	return exchange(conn, c.protocol)
}

func exchange(conn *lab.Conn, protocol lab.Protocol) error {
	if protocol == lab.TCP {
		return conn.Stream(1, 100_000)
	}
	return conn.Echo(echo.Payload(1, 1200))
}

// isRightSource holds the endpoint's view to what kube-proxy would show it.
func (m *matrix) isRightSource(c cell, client, seen netip.Addr) bool {
	server := c.server.Host
	fromPod := lab.PodNetwork.Prefix(lab.FamilyOf(client)).Contains(client) && c.client != m.Node1.Host
	toPod := lab.PodNetwork.Prefix(lab.FamilyOf(client)).Contains(server.IP(lab.FamilyOf(client)))
	switch {
	case c.frontend == "localhost":
		return m.Node1.Owns(seen)
	case server == m.Node1.Host: // no masquerade applies to what the node itself receives
		return seen == client
	case fromPod && toPod && c.frontend == "ClusterIP" && c.client != server:
		return seen == client
	}
	return m.Node1.Owns(seen)
}

// checkLane makes sure that the flows went the way that the test is named for.
func (m *matrix) checkLane(t *testing.T, lane string) {
	// The node's datagrams to an endpoint on itself always go direct.
	var localhost, toItself int
	for _, c := range m.cells {
		if c.frontend == "localhost" {
			localhost++
		} else if c.protocol == lab.UDP && c.client == m.Node1.Host && c.server.Host == c.client {
			toItself++
		}
	}
	relayed, stalled := float64(localhost), divertedByStalls(t, m.Node1, len(m.cells))
	if lane == "relay" {
		relayed = float64(len(m.cells) - toItself)
		m.Node1.AwaitMetric(t, relayed-float64(localhost)-stalled, "sluice_handoffs_total")
	}
	// A flow that has left the relay counts for both lanes.
	if got := m.Node1.Metrics(t).Sum("sluice_flows_total", "lane=relay"); got > relayed || got < relayed-stalled {
		t.Errorf("%v flows were relayed, want %v", got, relayed)
	}
	expectMetric(t, m.Node1, float64(len(m.cells))-relayed+stalled, "sluice_flows_total", "lane=direct")
	expectMetric(t, m.Node1, 0, "sluice_relay_failures_total")
}

// slowHandshakes is how many of a client's handshakes may take a second although nothing was lost.
var slowHandshakes = 0

// checkHandshakes finds a lost first packet, which TCP turns into a second's delay.
func (m *matrix) checkHandshakes(t *testing.T) {
	// A flow leaves a stalled relay with its next SYN.
	stalled := int(divertedByStalls(t, m.Node1, len(m.cells)))
	for _, client := range m.clients {
		if repeated := client.TCPCounter(t, "TCPSynRetrans"); repeated > stalled+slowHandshakes {
			t.Errorf("%s had to send %d SYNs again", client.Name(), repeated)
		}
	}
}
