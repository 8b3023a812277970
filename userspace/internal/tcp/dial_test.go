package tcp

import (
	"encoding/json"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/contract/fake"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/gate"
	"github.com/sluice-proxy/sluice/userspace/internal/meter"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

var (
	web       = model.PortKey{Service: model.ServiceName{Name: "web"}, Protocol: model.TCP, Family: model.IPv4}
	frontend  = netip.MustParseAddrPort("10.96.0.1:80")
	clientSYN = contract.Header{Size: 24, Bytes: [60]byte{4: 1, 2, 3, 4, 13: 0x02, 23: 0xb4}}
)

func endpoint(i int) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, 1, byte(i)}), 8080)
}

// dialRig has a server whose loop never runs. The test delivers the events and rings the timers.
type dialRig struct {
	*Server
	t      *testing.T
	kernel *fake.Kernel
}

// theFlow is the one that a test follows.
const theFlow = 1

func newDialRig(t *testing.T, kernel *fake.Kernel, endpoints int) *dialRig {
	loop, err := poll.New()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(loop.Close)
	log := slog.New(slog.DiscardHandler)
	config := contract.Config{Kernel: kernel, Log: log, Loops: 1, DialTimeouts: []time.Duration{
		250 * time.Millisecond, 500 * time.Millisecond, time.Second, 5 * time.Second,
	}}
	lane := gate.New(kernel, contract.DefaultMaxDelay, log)
	server := NewServer(config, balance.NewRegistry(kernel, lane.Behind, log), lane, nil, 1024)
	r := &dialRig{server, t, kernel}
	r.Attach([]*poll.Loop{loop})
	r.serve(endpoints, 0)
	return r
}

func newFakeKernel() *fake.Kernel {
	kernel := fake.New()
	kernel.SYN, kernel.Pins[greedy] = clientSYN, endpoint(0)
	return kernel
}

func (r *dialRig) serve(endpoints int, affinity time.Duration) {
	port := model.Port{Key: web, Affinity: affinity}
	for i := range endpoints {
		port.Endpoints = append(port.Endpoints, model.Endpoint{Addr: endpoint(i), Ready: true, InCluster: true})
	}
	r.registry.Apply(&model.Service{Name: web.Service, Ports: []model.Port{port}})
}

func (r *dialRig) report(kind contract.HandshakeKind, id contract.FlowID) {
	r.dialer.handle(&contract.Handshake{Kind: kind, Flow: r.kernel.Flows[id], Header: clientSYN})
}

func (r *dialRig) connect(id contract.FlowID, client netip.Addr) {
	r.kernel.Flows[id] = contract.Flow{
		ID: id, Port: web.ID(), Client: netip.AddrPortFrom(client, 4000), Frontend: frontend,
	}
	r.report(contract.Opened, id)
}

func (r *dialRig) port() *balance.Port { return r.registry.Port(web.ID()) }

// steps are what can happen to theFlow.
var steps = map[string]func(*dialRig){
	"SYN":       func(r *dialRig) { r.connect(theFlow, greedy) },
	"SYN again": func(r *dialRig) { r.report(contract.Opened, theFlow) },
	// netfilter has sent such a SYN to an endpoint already.
	"node's SYN": func(r *dialRig) {
		r.kernel.NameOf(endpoint(0))
		r.kernel.Flows[theFlow] = contract.Flow{
			ID: theFlow, Port: web.ID(), Client: netip.AddrPortFrom(greedy, 4000), Frontend: frontend,
			Endpoint: endpoint(0), FromNode: true,
		}
		r.report(contract.Opened, theFlow)
	},
	"direct SYN": func(r *dialRig) {
		r.kernel.NameOf(endpoint(0))
		r.kernel.Flows[theFlow] = contract.Flow{
			ID: theFlow, Port: web.ID(), Client: netip.AddrPortFrom(greedy, 4000), Frontend: frontend,
			Endpoint: endpoint(0), Attempt: 1, Rescued: true,
		}
		r.report(contract.Rescued, theFlow)
	},
	"answer in the queue": func(r *dialRig) { r.kernel.Fate = contract.Settled },
	"refusal":             func(r *dialRig) { r.report(contract.Refused, theFlow) },
	"late refusal": func(r *dialRig) {
		earlier := r.kernel.Flows[theFlow]
		earlier.Attempt--
		r.dialer.handle(&contract.Handshake{Kind: contract.Refused, Flow: earlier})
	},
	"silence": func(r *dialRig) {
		d := r.dialer.dials[theFlow]
		if d == nil || !d.timer.IsSet() {
			r.t.Fatal("no attempt has a timer")
		}
		r.dialer.loop.Cancel(&d.timer)
		d.Due()
	},
	"answer": func(r *dialRig) { r.report(contract.AcceptedInKernel, theFlow) },
	"answer to a greedy client": func(r *dialRig) {
		for range r.quota.capacity / 2 {
			r.quota.take(greedy)
		}
		r.report(contract.Accepted, theFlow)
	},
	"answer to a full relay": func(r *dialRig) {
		r.quota.capacity = 0
		r.report(contract.Accepted, theFlow)
	},
	"affinity":          func(r *dialRig) { r.serve(len(r.port().Spec().Endpoints), time.Hour) },
	"slow endpoints":    func(r *dialRig) { r.port().NoteHandshake(400 * time.Millisecond) },
	"endpoints leave":   func(r *dialRig) { r.serve(0, 0) },
	"maps lag":          func(r *dialRig) { r.kernel.AimErr = contract.ErrNoEndpoint },
	"answer on its way": func(r *dialRig) { r.kernel.AimErr = contract.ErrAnswered },
	"flow expires":      func(r *dialRig) { r.kernel.AimErr = contract.ErrNoFlow },
	"first one skipped": func(r *dialRig) {
		for range 3 {
			r.port().Failed(endpoint(0), greedy, balance.Refusal, r.dialer.loop.Now())
		}
	},
	"takeover": (*dialRig).takeOver,
}

func (r *dialRig) play(script string) {
	for step := range strings.SplitSeq(script, ", ") {
		steps[step](r)
	}
}

// takeOver replaces the server by a successor that has only its snapshot.
func (r *dialRig) takeOver() {
	var bundle sock.Bundle
	var imported State
	exported, err := r.Export(&bundle)
	if err != nil {
		r.t.Fatal(err)
	}
	encoded, err := json.Marshal(exported)
	if err != nil {
		r.t.Fatal(err)
	}
	*r = *newDialRig(r.t, r.kernel, len(r.port().Spec().Endpoints))
	if err := errors.Join(json.Unmarshal(encoded, &imported), r.Import(imported, &bundle)); err != nil {
		r.t.Fatal(err)
	}
	r.dialer.loop.RunPosted()
}

func TestDialling(t *testing.T) {
	const four = "A for 250ms, B for 500ms, C for 1s, last D for 5s"
	for _, c := range []struct {
		endpoints     int
		script, calls string
		failures      uint64
	}{
		{3, "SYN, SYN again, answer", "A for 250ms", 0},
		{3, "SYN, refusal, late refusal, answer", "A for 250ms, B for 500ms", 0},
		{3, "SYN, answer to a full relay", "A for 250ms, full with its segment", 0},
		{3, "SYN, answer to a greedy client", "A for 250ms, full with its segment", 0},

		// The client hears the refusal of a last attempt.
		{1, "SYN, refusal", "last A for 5s", 1},
		{2, "SYN, silence, refusal", "A for 250ms, last B for 5s", 1},
		{9, "SYN, refusal, refusal, refusal, refusal", four, 1},
		{3, "SYN, endpoints leave, refusal, refusal", "A for 250ms, last A for 5s", 1},

		// After silence the client goes on waiting, and eBPF serves its retransmissions.
		{9, "SYN, silence, silence, silence, silence", four + ", direct", 0},
		{3, "SYN, endpoints leave, silence", "A for 250ms, direct", 0},
		{0, "SYN", "direct with its segment", 0},

		{3, "slow endpoints, SYN, silence, answer", "A for 800ms, B for 800ms", 0},
		{3, "affinity, SYN, silence, answer", "A for 1s, B for 500ms", 0},

		{3, "maps lag, SYN", "direct with its segment", 0},
		{3, "SYN, answer on its way, silence, answer", "A for 250ms", 0},
		{3, "SYN, answer on its way, silence, silence", "A for 250ms, direct", 0},
		{3, "SYN, flow expires, refusal", "A for 250ms", 0},

		{3, "node's SYN, answer", "", 0},
		{3, "node's SYN, silence, answer", "B for 500ms", 0},
		{1, "node's SYN, refusal, refusal", "last A for 5s", 1},
		{3, "first one skipped, node's SYN, answer", "B for 500ms", 0},

		{3, "direct SYN, answer", "", 0},
		{3, "direct SYN, refusal, silence, answer", "B for 500ms, last C for 5s", 0},
		{3, "first one skipped, direct SYN, answer", "", 0},
		{3, "SYN, answer in the queue, silence", "A for 250ms", 0},

		{4, "SYN, takeover, refusal, takeover, late refusal, silence, refusal, takeover, refusal", four, 1},
		{2, "node's SYN, takeover, refusal, takeover, silence", "last B for 5s, direct", 0},
	} {
		t.Run(c.script, func(t *testing.T) {
			r := newDialRig(t, newFakeKernel(), c.endpoints)
			r.play(c.script)
			if calls := strings.Join(r.kernel.Calls, ", "); calls != c.calls {
				t.Errorf("the calls were %q, want %q", calls, c.calls)
			}
			if failures := meter.Sum(r.Meters()...).Failures[contract.FailedDial]; failures != c.failures {
				t.Errorf("%d failures were counted, want %d", failures, c.failures)
			}
			if len(r.dialer.dials)+len(r.dialer.ofClient) > 0 {
				t.Errorf("the dialer still holds %v of %v", r.dialer.dials, r.dialer.ofClient)
			}
		})
	}
}

func TestAnEndpointIsBlamedOnlyForItsOwnSilence(t *testing.T) {
	for _, progress := range []contract.Progress{contract.Settled, contract.Blocked, contract.Lost, contract.Unanswered} {
		r := newDialRig(t, newFakeKernel(), 1)
		r.kernel.Fate = progress
		r.play("SYN, silence, SYN, silence, SYN, silence")
		if skipped := r.port().IsSkipped(endpoint(0), greedy,
			r.dialer.loop.Now()); skipped != (progress == contract.Unanswered) {
			t.Errorf("the progress is %d, and skipped is %t", progress, skipped)
		}
	}
}

func TestSYNsPastEitherBoundGoDirect(t *testing.T) {
	const held, diverted = "last A for 5s", "too many with its segment"
	r := newDialRig(t, newFakeKernel(), 1)
	var id contract.FlowID
	expect := func(client, syns int, want string) {
		t.Helper()
		for range syns {
			id++
			r.kernel.Calls = nil
			r.connect(id, netip.AddrFrom4([4]byte{10, 244, 0, byte(client)}))
			if !slices.Equal(r.kernel.Calls, []string{want}) {
				t.Fatalf("SYN %d, of client %d: the calls were %q, want %q", id, client, r.kernel.Calls, want)
			}
		}
	}
	const clients = mostHeld / mostHeldOfClient
	for client := range clients {
		expect(client, mostHeldOfClient, held)
		expect(client, 1, diverted)
	}
	expect(clients, 1, diverted)

	r.play("answer")
	expect(1, 1, diverted)
	expect(0, 1, held)
	expect(clients, 1, diverted)
}

func TestADamagedSnapshotOfHandshakesIsRefused(t *testing.T) {
	for name, dials := range map[string][]Dial{
		"an unknown set":     {{Set: model.LocalSet + 1}},
		"too long a SYN":     {{SYN: make([]byte, 61)}},
		"one flow twice":     {{Flow: theFlow}, {Flow: theFlow}},
		"a socket not given": {{Frontend: netip.MustParseAddrPort("127.0.0.1:30080")}},
	} {
		r := newDialRig(t, newFakeKernel(), 1)
		if r.Import(State{Dials: dials}, new(sock.Bundle)) == nil {
			t.Errorf("a snapshot with %s was imported", name)
		}
		r.Close()
		if r.Active() != 0 {
			t.Errorf("after a snapshot with %s, %d connections are counted", name, r.Active())
		}
	}
}

func TestHeldConnectionsPastTheirBoundAreRefusedAndCrowdOutNoOthers(t *testing.T) {
	r := newDialRig(t, newFakeKernel(), 1)
	sleepy := model.Port{Key: web, Balancing: model.Balancing{Hold: time.Minute}}
	sleepy.Key.Service.Name = "sleepy"
	r.registry.Apply(&model.Service{Name: sleepy.Key.Service, Ports: []model.Port{sleepy}})
	var id contract.FlowID
	expect := func(port model.PortKey, syns int, want string) {
		t.Helper()
		for range syns {
			id++
			r.kernel.Calls = nil
			r.kernel.Flows[id] = contract.Flow{ID: id, Port: port.ID(), Client: netip.AddrPortFrom(greedy, 4000), Frontend: frontend}
			r.report(contract.Opened, id)
			if len(r.kernel.Calls) != 1 || !strings.HasPrefix(r.kernel.Calls[0], want) {
				t.Fatalf("SYN %d, for %s: the calls were %q, want %q", id, port.Service, r.kernel.Calls, want)
			}
		}
	}
	expect(sleepy.Key, mostParkedOfClient, "hold")
	expect(sleepy.Key, 1, "give up")
	expect(web, mostHeldOfClient, "last A")
	expect(sleepy.Key, 1, "give up")
}
