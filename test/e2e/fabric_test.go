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

// fabric is a lab with a pod on each node, whose links a test changes before it starts sluice.
type fabric struct {
	*lab.Lab
	local, remote *lab.Pod
	// matchesSockets says that a firewall rule of Node1 does, so that the node's own TCP must go direct.
	matchesSockets bool
}

func newFabric(t *testing.T, options lab.Options) *fabric {
	l := lab.New(t, options)
	if options.PodMTU != 0 {
		// Otherwise its first large datagram would be lost, under any proxy.
		lab.Must(t, l.Outside.SetSysctls(fmt.Sprint("net.ipv6.conf.eth0.mtu=", options.PodMTU)))
	}
	return &fabric{Lab: l, local: l.Node1.AddPod(t, "local"), remote: l.Node2.AddPod(t, "remote")}
}

// onNodes runs a script on each node. It has the addresses of its own node in
// $self4, $self6, $pods4, $pods6, $end4 and $end6, and the other's in $far_self4 and so on.
// The ends are spare addresses of the pod network, for a tunnel.
func (f *fabric) onNodes(t *testing.T, script string) {
	t.Helper()
	for i, node := range f.Nodes {
		router := fmt.Sprintf("router4=%s router6=%s\n", f.Router.IPv4, f.Router.IPv6)
		node.Exec(t, "bash", "-ec", router+variables("", node)+variables("far_", f.Nodes[1-i])+script)
	}
}

func variables(prefix string, node *lab.Node) string {
	pair := func(name string, ipv4, ipv6 fmt.Stringer) string {
		return fmt.Sprintf("%s4=%s %[1]s6=%[3]s ", prefix+name, ipv4, ipv6)
	}
	end := node.Pods.Nth(0)
	return pair("self", node.IPv4, node.IPv6) + pair("pods", node.Pods.IPv4, node.Pods.IPv6) +
		pair("end", end.IPv4, end.IPv6) +
		prefix + "name=" + node.Name() + "\n"
}

// moveUplink is the end of a script that has put a link "upper" on top of eth0.
const moveUplink = `
	ip address flush dev eth0 scope global
	ip link set eth0 up
	ip link set upper up
	ip address add $self4/24 dev upper
	ip address add $self6/64 dev upper nodad
	for family in -4 -6; do ip $family route flush dev eth0; done
	ip route add default via $router4
	ip route add default via $router6
	ip route add $far_pods4 via $far_self4
	ip route add $far_pods6 via $far_self6`

// path is one way through Node1's proxy.
type path struct {
	client   *lab.Host
	protocol lab.Protocol
	to       netip.AddrPort
	service  *lab.Service
}

// paths lead to each pod on each lane, so half of them are relayed.
func (f *fabric) paths(t *testing.T) (paths []path) {
	for _, pod := range []*lab.Pod{f.local, f.remote} {
		server := pod.Serve(t, 8080)
		for _, lane := range each.Lanes {
			service := f.Service(pod.Name()+"-"+lane, server).WithNodePort().WithLane(lane)
			f.Apply(t, service)
			eachKind(func(protocol lab.Protocol, family lab.Family) {
				paths = append(paths,
					path{f.local.Host, protocol, service.ClusterIP(family), service},
					path{f.Node1.Host, protocol, service.ClusterIP(family), service},
					path{f.Outside, protocol, service.NodePort(f.Node1.IP(family)), service},
					// This client's packets come in the way that those between pods do.
					path{f.remote.Host, protocol, service.NodePort(f.Node1.Pods.Nth(1).IP(family)), service})
			})
		}
	}
	return paths
}

// try sends what must be segmented or fragmented, before and after a hand-off.
func (p path) try() error {
	conn, err := p.client.Dial(p.protocol, p.to, lab.Patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	reply, err := conn.Ask()
	if err != nil {
		return err
	}
	if err := p.sendMuch(conn); err != nil {
		return fmt.Errorf("while young: %w", err)
	}
	if err := keepTalking(conn, reply); err != nil {
		return err
	}
	return p.sendMuch(conn)
}

func (p path) sendMuch(conn *lab.Conn) error {
	if p.protocol == lab.TCP {
		return conn.Stream(1, 100_000)
	}
	return conn.Echo(echo.Payload(1, 4097))
}

func tryAll(t *testing.T, paths []path) {
	var group errgroup.Group
	group.SetLimit(16)
	for _, p := range paths {
		group.Go(func() error {
			if err := p.try(); err != nil {
				t.Errorf("%s from %s by %s to %s: %v", p.protocol, p.client.Name(), p.to, p.service.Name, err)
			}
			return nil
		})
	}
	lab.Must(t, group.Wait())
}

func (f *fabric) expectEveryPathWorks(t *testing.T) {
	paths, empty := f.paths(t), f.Service("empty", f.local.Endpoint(8080).Unready()).WithNodePort()
	f.Apply(t, empty)
	if log := f.Node1.StartSluice(t).Log(); strings.Contains(log, "level=WARN") {
		t.Errorf("the daemon started with warnings:\n%s", log)
	}
	tryAll(t, paths)
	eachKind(func(protocol lab.Protocol, family lab.Family) {
		expectOutcome(t, f.remote.Host, protocol, empty.NodePort(f.Node1.Pods.Nth(1).IP(family)), lab.Refused)
	})
	half, diverted := float64(len(paths)/2), divertedByStalls(t, f.Node1, len(paths))
	if f.matchesSockets {
		diverted += 4 // the node's own TCP, to two relayed Services in two families
	}
	if !t.Failed() {
		expectMetric(t, f.Node1, diverted, "sluice_diverted_flows_total")
		expectMetric(t, f.Node1, half+diverted, "sluice_flows_total", "lane=direct")
	}
	if !t.Failed() {
		f.Node1.AwaitMetric(t, half-diverted, "sluice_handoffs_total")
	}
}
