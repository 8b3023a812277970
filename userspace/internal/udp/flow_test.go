package udp

import (
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/contract/fake"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/dns"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

var (
	web      = model.PortKey{Service: model.ServiceName{Name: "web"}, Protocol: model.UDP, Family: model.IPv4}
	frontend = netip.MustParseAddrPort("10.96.0.1:80")
	first    = netip.MustParseAddrPort("10.244.1.1:8080")
	second   = netip.MustParseAddrPort("10.244.1.2:8080")
)

// rig has a server whose loop never runs, and whose datagrams go nowhere.
type rig struct {
	*Server
	kernel *fake.Kernel
}

const cacheSize = 2

func newRig(t *testing.T) *rig {
	loop, err := poll.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(loop.Close)
	kernel, log, never := fake.New(), slog.New(slog.DiscardHandler), func() bool { return false }
	config := contract.Config{
		Kernel: kernel, Log: log, UDPFlows: cacheSize, UDPIdle: time.Minute, Handoff: true, HandoffDelay: time.Second,
	}
	r := &rig{
		NewServer(config, balance.NewRegistry(kernel, never, log), dns.NewResolver(config.DNS, nil, never, log)),
		kernel,
	}
	r.loop, r.outbox = loop, sock.NewOutbox(sock.None, func(unix.Errno) {})
	r.serve(model.Endpoint{Addr: first, Ready: true, InCluster: true})
	return r
}

func (r *rig) serve(endpoints ...model.Endpoint) {
	r.registry.Apply(&model.Service{Name: web.Service, Ports: []model.Port{{Key: web, Endpoints: endpoints}}})
}

// send delivers datagrams from a client, whose flow eBPF makes at the first.
func (r *rig) send(id contract.FlowID, datagrams int) {
	client := netip.AddrPortFrom(netip.MustParseAddr("10.244.0.2"), uint16(id))
	if _, known := r.kernel.Flows[id]; !known {
		r.kernel.Flows[id] = contract.Flow{
			ID: id, Client: client, Frontend: frontend, Port: web.ID(),
			ToClient:   contract.Route{From: frontend, To: client, MTU: 1500},
			ToEndpoint: contract.Route{From: client, To: frontend, MTU: 1500},
		}
	}
	for range datagrams {
		r.fromClient(client, frontend, []byte("hello"))
		r.finishTurn()
	}
}

func (r *rig) age(by time.Duration) {
	for _, f := range r.cache.byClient {
		f.started, f.used, f.checked = f.started.Add(-by), f.used.Add(-by), f.checked.Add(-by)
	}
}

func TestAFlowsLife(t *testing.T) {
	other := model.Endpoint{Addr: second, Ready: true, InCluster: true}
	for name, c := range map[string]struct {
		// then follows the first datagram of flow 1.
		then   func(*rig)
		calls  string
		cached int
	}{
		"a young flow stays":             {func(r *rig) { r.send(1, 50) }, "", 1},
		"a flow of few datagrams stays":  {func(r *rig) { r.age(time.Second); r.send(1, 3) }, "", 1},
		"a lasting flow is handed off":   {func(r *rig) { r.age(time.Second); r.send(1, 4) }, ", hand off", 0},
		"a removed endpoint is replaced": {func(r *rig) { r.serve(other); r.send(1, 1) }, ", connect B", 1},
		"a terminating endpoint keeps it": {
			func(r *rig) { r.serve(model.Endpoint{Addr: first, Serving: true}, other); r.send(1, 1) }, "", 1,
		},
		"an unready endpoint loses it": {
			func(r *rig) { r.serve(model.Endpoint{Addr: first}, other); r.send(1, 1) }, ", connect B", 1,
		},
		"with no endpoint the kernel acts": {func(r *rig) { r.serve(); r.send(1, 1) }, ", direct", 1},
		"an idle flow leaves the cache":    {func(r *rig) { r.age(time.Minute); r.expire() }, "", 0},
		"an evicted flow keeps its endpoint": {
			func(r *rig) { r.send(2, 1); r.send(3, 1); r.send(1, 1) }, ", connect A, connect A", cacheSize,
		},
		"a flow without a source port is reported": {
			func(r *rig) { r.kernel.AimErr = contract.ErrNoPort; r.send(2, 1) }, ", report", 1,
		},
		"a flow that the kernel has made anew is taken up": {
			func(r *rig) { delete(r.kernel.Flows, 1); r.age(trust); r.send(1<<32+1, 1) }, ", connect A", 1,
		},
	} {
		r := newRig(t)
		r.send(1, 1)
		c.then(r)
		if got := strings.Join(r.kernel.Calls, ", "); got != "connect A"+c.calls || len(r.cache.byClient) != c.cached {
			t.Errorf("%s: the calls are %q, and %d flows are cached", name, got, len(r.cache.byClient))
		}
	}
}
