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
		"unanswered":            {nil, short},
		"half-open":             {after()[:1], short},
		"established":           {after(), long},
		"half-closed":           {after(clientFIN), long},
		"owed its last ACK":     {after(clientFIN, endpointFIN), 15 * time.Minute},
		"closed":                {after(clientFIN, endpointFIN, segment{client, ack, 102, 502}), short},
		"reset by the endpoint": {after(segment{endpoint, rst, 501, 0}), short},
		"reset by the client":   {after(segment{client, rst, 101, 0}), short},
		"sent a forged reset":   {after(segment{endpoint, rst, 9999, 0}, segment{client, rst, 9999, 0}), long},
		"sent a segment beyond the window, and a reset after it": {
			after(segment{client, fin | ack, 1 << 20, 501}, segment{client, rst, 1 << 20, 0}), long,
		},
		"sent a segment that acknowledges too much, and a reset after it": {
			after(segment{client, fin | ack, 60000, 1 << 20}, segment{client, rst, 60000, 0}), long,
		},
		"reset after packets that no hook saw": {
			after(segment{client, ack, 1 << 20, 501}, segment{endpoint, fin | ack, 501, 1 << 20},
				segment{client, fin | ack, 1 << 20, 502}, segment{client, rst, 1<<20 + 1, 0}), short,
		},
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
			r.makeIdle(id, idle)
			if r.isAlive(id) != want {
				t.Errorf("a flow that is %s and idle for %s: alive is %t", name, idle, !want)
			}
		}
	}
}

func TestOnlyAnSCTPAbortWithAVerificationTagEndsAFlow(t *testing.T) {
	const clientTag, endpointTag, initAck, abort = 111, 222, 2, 6
	r, g := newRig(t), newGenerator()
	for tag, ends := range map[uint32]bool{clientTag: true, endpointTag: true, 333: false, 0: false} {
		way := g.route(r, model.SCTP, model.Direct)
		way.first.seq = 0
		r.open(way)
		p := way.first
		p.flags, p.seq = initAck, clientTag
		r.expectVerdict("the INIT ACK", forwarded, p.between(way.frontend, way.client).frame(), next)
		p.flags, p.seq = sctpData, endpointTag
		r.expectVerdict("data", arriving, p.frame(), next)
		p.flags, p.seq = abort, tag
		r.expectVerdict("the ABORT", arriving, p.frame(), next)
		id := r.find(way).ID
		r.makeIdle(id, time.Minute)
		if r.isAlive(id) == ends {
			t.Errorf("after an ABORT with tag %d, alive is %t", tag, ends)
		}
	}
}

func TestADNSFlowExpiresSoon(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for port, alive := range map[uint16]bool{53: false, 54: true} {
		way := g.route(r, model.UDP, model.Direct)
		way.frontend = netip.AddrPortFrom(way.frontend.Addr(), port)
		way.first.to, way.port = way.frontend, r.serve(way, model.Direct, way.endpoint)
		r.open(way)
		id := r.find(way).ID
		r.makeIdle(id, 6*time.Second)
		if r.isAlive(id) != alive {
			t.Errorf("on port %d, alive is %t", port, !alive)
		}
	}
}

func TestShortConnectionsDoNotFillTheTable(t *testing.T) {
	// A table this small has no homes.
	r, g := openRig(t, Options{PinDir: newPinDir(t), MaxFlows: 60_000}), newGenerator()
	way := g.route(r, model.TCP, model.Direct)
	r.open(way)
	lasting, ringsHold := r.find(way).ID, int(r.maps[bpf.CMapRecents].MaxEntries())
	r.expectVerdict("the SYN-ACK", forwarded, way.answer(syn|ack).frame(), next)
	for range 2*ringsHold + 100 {
		way = way.fromAnother(g)
		r.open(way)
		r.expectVerdict("the reset", forwarded, way.answer(rst|ack).frame(), next)
	}
	if records := r.countKeys(r.maps[bpf.CMapFlowRecords]); records > ringsHold+1 || !r.isAlive(lasting) {
		t.Errorf("%d records remain, want %d at most, and the open connection's among them", records, ringsHold+1)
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

// Flows come and go between sweeps, which clear the filter before the index. Some connections share a home.
func TestEveryLiveFlowIsFoundFromBothEnds(t *testing.T) {
	r, g := newRig(t), newGenerator()
	s := sweeper{Datapath: r.Datapath, end: r.slots()}
	services := []route{
		g.route(r, model.UDP, model.Direct), g.route(r, model.TCP, model.Direct), g.route(r, model.TCP, model.Direct),
	}
	var ways []route
	ids := map[netip.AddrPort]contract.FlowID{}
	for range 5 {
		for range 600 {
			way := services[g.IntN(len(services))].fromAnother(g)
			r.open(way)
			ways, ids[way.client] = append(ways, way), r.find(way).ID
		}
		for _, way := range ways {
			id, live := ids[way.client]
			if live && g.IntN(4) == 0 {
				r.makeIdle(id, pastUDPIdle)
				delete(ids, way.client)
			} else if live {
				r.makeIdle(id, -time.Hour)
			}
		}
		for range 1 + g.IntN(3) {
			must(t, s.sweep(t.Context()))
		}
		for _, way := range ways {
			out, _ := r.kernel.Find(way.first.protocol, way.client, way.frontend)
			back, _ := r.kernel.Find(way.first.protocol, way.frontend, way.client)
			if want := ids[way.client]; out.ID != want || back.ID != want {
				t.Fatalf("flow %#x is found as %#x and %#x", want, out.ID, back.ID)
			}
		}
	}
	for _, id := range ids {
		r.makeIdle(id, pastUDPIdle)
	}
	for range 3 {
		must(t, s.sweep(t.Context()))
	}
	must(t, each(r.maps, bpf.CMapFlowFilter, func(index uint32, cell bpf.CCell) {
		if cell.Bits != 0 {
			t.Fatalf("with no flow left, cell %d of the filter is %#x", index, cell.Bits)
		}
	}))
}
