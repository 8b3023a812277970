package handoff

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sluice-proxy/sluice/test/lab"
)

var (
	connections = flag.Int("connections", 2000, "how many connections the torture test makes")
	firstSeed   = flag.Uint64("seed", 1, "the seed of its first connection")
)

func TestMain(m *testing.M) { lab.Main(m) }

// dialects are what the peers' TCP may be set to speak.
var dialects = [][]string{
	{},
	{"net.ipv4.tcp_ecn=1"},
	{"net.ipv4.tcp_timestamps=0", "net.ipv4.tcp_ecn=0"},
	{"net.ipv4.tcp_sack=0"},
	{"net.ipv4.tcp_window_scaling=0", "net.ipv4.tcp_ecn=1"},
	{"net.ipv4.tcp_rmem=4096 16384 65536"},
}

type chamber struct {
	*lab.Lab
	clients  []*lab.Host
	services []*lab.Service
	cables   []*lab.Cable
	// serving counts the servers' halves of connections.
	serving sync.WaitGroup
}

// addPod varies the wiring, the MTU and the dialect with each pod.
func (c *chamber) addPod(t *testing.T, role string, i int) *lab.Host {
	options := lab.PodOptions{Wiring: lab.Wiring(i / 2 % 2)}
	if options.Wiring == lab.Routed {
		options.MTU = []int{1450, 1300, 1400}[i%3]
	}
	if i%3 != 2 {
		options.Cable = &lab.Cable{Loss: 0.01, Duplication: 0.01, Reordering: 0.02, Seed: uint64(len(c.cables))}
		c.cables = append(c.cables, options.Cable)
	}
	pod := c.Nodes[i%2].AddPodWith(t, fmt.Sprint(role, "-", i), options)
	lab.Must(t, pod.SetSysctls(dialects[(i+len(role)*len(c.services))%len(dialects)]...))
	return pod.Host
}

func newChamber(t *testing.T) *chamber {
	c := &chamber{Lab: lab.New(t, lab.Options{VXLAN: true, NoOffloads: true})}
	c.clients = []*lab.Host{c.Node1.Host, c.Outside}
	servers := []*lab.Host{c.Node1.Host, c.AddNeighbour(t, "external", 50)}
	for i := range 8 {
		c.clients, servers = append(c.clients, c.addPod(t, "client", i)), append(servers, c.addPod(t, "server", i+1))
	}
	for _, host := range servers {
		endpoint := host.Handle(t, 8080, func(conn *net.TCPConn) {
			defer c.serving.Done()
			_ = conn.SetDeadline(time.Now().Add(stallLimit()))
			if err := playServer(conn); err != nil {
				t.Errorf("%s, serving %s: %v", host.Name(), conn.RemoteAddr(), err)
			}
		})
		c.services = append(c.services, c.Service(host.Name(), endpoint).WithLoadBalancer())
		c.Apply(t, c.services[len(c.services)-1])
	}
	// The first node switches while the first bytes are on their way, which is where the races are.
	c.Node1.StartSluice(t, "--dial-timeouts=1m", "--handoff-after=1ms")
	c.Node2.StartSluice(t, "--dial-timeouts=1m")
	for _, node := range c.Nodes {
		node.SpreadOverCPUs(t)
	}
	return c
}

func stallLimit() time.Duration { return 2 * lab.Patience }

func (c *chamber) connect(t *testing.T, seed uint64) error {
	random := rand.New(rand.NewPCG(seed, 1))
	from, service, family := c.clients[random.IntN(len(c.clients))], c.services[random.IntN(len(c.services))],
		lab.Families[random.IntN(2)]
	to := service.ClusterIP(family)
	if random.IntN(3) == 0 {
		to = service.LoadBalancerIP(family)
	}
	conn, err := from.DialWith(t.Context(), &net.Dialer{Timeout: stallLimit()}, "tcp", to.String())
	if err != nil {
		return fmt.Errorf("%s to %s: %w", from.Name(), service.Name, err)
	}
	defer conn.Close()
	c.serving.Add(1)
	_ = conn.SetDeadline(time.Now().Add(stallLimit()))
	if err := playClient(conn.(*net.TCPConn), seed); err != nil {
		return fmt.Errorf("%s %s to %s %s: %w", from.Name(), conn.LocalAddr(), service.Name, to, err)
	}
	return nil
}

func TestTorture(t *testing.T) {
	c := newChamber(t)
	group, failed := errgroup.WithContext(t.Context())
	group.SetLimit(100)
	for i := 0; i < *connections && failed.Err() == nil && !t.Failed(); i++ {
		group.Go(func() error { return c.connect(t, *firstSeed+uint64(i)) })
	}
	lab.Must(t, group.Wait())
	c.serving.Wait()

	var handoffs, drains, faults float64
	for _, node := range c.Nodes {
		metrics := node.Metrics(t)
		handoffs, drains = handoffs+metrics.Sum("sluice_handoffs_total"), drains+metrics.Sum("sluice_handoff_drains_total")
		t.Log(node.Name(), metrics.Series("sluice_handoff_stays_total"))
	}
	for _, cable := range c.cables {
		faults += float64(cable.Faults.Load())
	}
	t.Logf("%d connections, %.0f handed off, %.0f drains, %.0f frames lost, repeated or delayed", *connections,
		handoffs, drains, faults)
	if handoffs < float64(*connections)/5 || faults == 0 {
		t.Error("the run proves too little")
	}
}
