package datapath

import (
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const pastUDPIdle = contract.DefaultUDPIdle + time.Second

func TestExpiry(t *testing.T) {
	r, g := newRig(t), newGenerator()
	type segment struct {
		at       hook
		flags    byte
		seq, ack uint32
	}
	const short, long = 10 * time.Second, 24 * time.Hour
	client, endpoint := arriving, forwarded
	after := func(more ...segment) []segment {
		return append([]segment{{endpoint, syn | ack, 500, 101}, {client, ack, 101, 501}}, more...)
	}
	clientFIN, endpointFIN := segment{client, fin | ack, 101, 501}, segment{endpoint, fin | ack, 501, 102}
	for name, c := range map[string]struct {
		segments []segment
		limit    time.Duration
	}{
		"unanswered":              {nil, short},
		"half-open":               {after()[:1], short},
		"established":             {after(), long},
		"half-closed":             {after(clientFIN), long},
		"owed its last ACK":       {after(clientFIN, endpointFIN), 15 * time.Minute},
		"closed":                  {after(clientFIN, endpointFIN, segment{client, ack, 102, 502}), short},
		"reset by the endpoint":   {after(segment{endpoint, rst, 501, 0}), short},
		"reset by the client":     {after(segment{client, rst, 101, 0}), short},
		"sent a forged reset":     {after(segment{endpoint, rst, 9999, 0}, segment{client, rst, 9999, 0}), long},
		"sent a forged SYN":       {after(segment{client, syn, 9999, 0}), long},
		"talking on past a reset": {after(segment{client, rst, 101, 0}, clientFIN), long},
	} {
		way := g.route(r, model.TCP, model.Direct)
		way.first.seq = 100
		r.open(way)
		id := r.find(way).ID
		for _, s := range c.segments {
			p := packet{protocol: model.TCP, from: way.client, to: way.frontend, flags: s.flags, seq: s.seq, ack: s.ack}
			if s.at == endpoint {
				p = p.between(way.frontend, way.client)
			}
			r.expectVerdict(name, s.at, p.frame(), next)
		}
		for idle, want := range map[time.Duration]bool{c.limit - 5*time.Second: true, c.limit + time.Second: false} {
			if r.makeIdle(id, idle); r.isAlive(id) != want {
				t.Errorf("a flow that is %s and idle for %s: alive is %t", name, idle, !want)
			}
		}
	}
}

// flood opens and answers UDP flows from so many ports of the route's client, and returns those that got a record.
func (r *rig) flood(way route, firstPort, ports int) (recorded []contract.FlowID) {
	for port := firstPort; port < firstPort+ports; port++ {
		way := way.from(netip.AddrPortFrom(way.client.Addr(), uint16(port)))
		r.open(way)
		r.expectVerdict("an answer", forwarded, way.first.between(way.frontend, way.client).frame(), next)
		if flow, err := r.kernel.Find(model.UDP, way.client, way.frontend); err == nil {
			recorded = append(recorded, flow.ID)
		}
	}
	return recorded
}

func TestAFullTableEvictsOnlyTheDeadAndRefusesNoFlow(t *testing.T) {
	const slots, flows = 64, 200
	r, g := openRig(t, Options{PinDir: newPinDir(t), MaxFlows: slots}), newGenerator()
	greedy := g.route(r, model.UDP, model.Direct)
	first := r.flood(greedy, 1000, flows)
	if unrecorded := r.stats().Diverted["table-full"]; len(first) != slots/2 || unrecorded != flows-slots/2 {
		t.Fatalf("one client got %d of %d slots, and %d flows counted as having none", len(first), slots, unrecorded)
	}
	if len(r.flood(greedy.fromAnother(g), 1000, flows)) == 0 {
		t.Error("another client got no slot")
	}
	for _, id := range first {
		if !r.isAlive(id) {
			t.Fatalf("flow %#x was evicted while in use", id)
		}
		r.makeIdle(id, pastUDPIdle)
	}
	if second := r.flood(greedy, 2000, flows); len(second) != slots/2 {
		t.Errorf("with no sweep, %d new flows took the place of %d expired ones", len(second), len(first))
	}
	r.expectRecords(r.countKeys(r.maps[bpf.CMapFlowIndex]))
}

func TestTheSweepMeetsEveryFlow(t *testing.T) {
	r, g := newRig(t), newGenerator()
	s := sweeper{Datapath: r.Datapath, end: r.slots()}
	way, live := g.route(r, model.UDP, model.Direct), 0
	addAndSweep := func() {
		t.Helper()
		for range 200 {
			way = way.fromAnother(g)
			r.open(way)
			if g.IntN(2) == 0 {
				live++
			} else {
				r.makeIdle(r.find(way).ID, pastUDPIdle)
			}
		}
		must(t, s.sweep(t.Context()))
		r.expectRecords(live)
		if counted := int(r.liveFlows.Load()); counted != live {
			t.Fatalf("of %d live flows the sweep counted %d", live, counted)
		}
	}
	for range 3 {
		addAndSweep()
	}

	// As after a migration that brought the flows and not their bits.
	for word := range r.maps[bpf.CMapFlowSlotBits].MaxEntries() {
		must(t, r.maps[bpf.CMapFlowSlotBits].Put(word, uint64(0)))
	}
	s.sweeps = thoroughEvery
	addAndSweep()
	addAndSweep()
}
