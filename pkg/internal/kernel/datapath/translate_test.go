package datapath

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const (
	syn, ack           = 0x02, 0x10
	sctpInit, sctpData = 1, 0
)

type generator struct{ *rand.Rand }

func newGenerator() generator { return generator{rand.New(rand.NewPCG(1, 2))} }

func (g generator) bytes(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(g.Uint32())
	}
	return b
}

func (g generator) addrPort(family model.Family) netip.AddrPort {
	b := append([]byte{10}, g.bytes(3)...)
	if family == model.IPv6 {
		b = append([]byte{0xfd}, g.bytes(15)...)
	}
	addr, _ := netip.AddrFromSlice(b)
	return netip.AddrPortFrom(addr, uint16(1+g.IntN(65535)))
}

// route is one client's way to one endpoint.
type route struct {
	first                      packet
	client, frontend, endpoint netip.AddrPort
	masquerades                bool
}

func (g generator) route(r *rig, protocol model.Protocol, lane model.Lane) route {
	family := model.Families()[g.IntN(2)]
	way := route{client: g.addrPort(family), frontend: g.addrPort(family), endpoint: g.addrPort(family), masquerades: g.IntN(2) == 0}
	kind := map[bool]model.FrontendKind{false: model.ClusterIP, true: model.ExternalIP}[way.masquerades]
	r.serve(protocol, lane, model.Frontend{Kind: kind, Addr: way.frontend}, way.endpoint)
	way.first = packet{
		protocol: protocol, from: way.client, to: way.frontend, extension: g.IntN(3), payload: g.bytes(g.IntN(1400)),
		unsummed: protocol != model.TCP && g.IntN(4) == 0, seq: g.Uint32(), window: uint16(g.Uint32()),
		flags: map[model.Protocol]byte{model.TCP: syn, model.SCTP: sctpInit}[protocol],
	}
	return way
}

func (g generator) protocol() model.Protocol {
	return []model.Protocol{model.TCP, model.UDP, model.SCTP}[g.IntN(3)]
}

func (r *rig) expect(step string, at hook, in, want []byte) {
	r.t.Helper()
	if got := r.pass(at, in); !bytes.Equal(got, want) {
		r.t.Fatalf("%s:\n  in % x\n got % x\nwant % x", step, in[:min(len(in), 120)], got[:min(len(got), 120)], want[:min(len(want), 120)])
	}
}

// open sends the first packet, and returns the source that the endpoint sees.
func (r *rig) open(way route) netip.AddrPort {
	r.t.Helper()
	middle := way.first.between(way.client, way.endpoint)
	r.expect("the first packet in", arriving, way.first.frame(), middle.frame())
	source := way.client
	if out := r.pass(forwarded, middle.frame()); way.masquerades {
		source = netip.AddrPortFrom(nodeAddrs[model.FamilyOf(source.Addr())], be.Uint16(out[len(out)-len(middle.transport()):]))
	}
	r.expect("the first packet out", forwarded, middle.frame(), middle.between(source, way.endpoint).frame())
	return source
}

func TestDirectTranslation(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for range 1000 {
		way := g.route(r, g.protocol(), model.Direct)
		source := r.open(way)
		reply := way.first
		reply.payload, reply.flags = g.bytes(g.IntN(1400)), map[model.Protocol]byte{model.TCP: syn | ack, model.SCTP: sctpData}[reply.protocol]
		middle := reply.between(way.endpoint, way.client).frame()
		r.expect("a reply in", arriving, reply.between(way.endpoint, source).frame(), middle)
		r.expect("a reply out", forwarded, middle, reply.between(way.frontend, way.client).frame())
	}
}

func TestICMPErrorsAreTranslated(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for range 300 {
		way := g.route(r, g.protocol(), model.Direct)
		source, p := r.open(way), way.first
		router := g.addrPort(model.FamilyOf(source.Addr())).Addr()

		middle := p.between(way.client, way.endpoint).unreachable(router)
		r.expect("an error for the client, in", arriving, p.between(source, way.endpoint).unreachable(router), middle)
		r.expect("an error for the client, out", forwarded, middle, p.unreachable(way.frontend.Addr()))

		middle = p.between(way.endpoint, way.client).unreachable(way.client.Addr())
		r.expect("an error for the endpoint, in", arriving, p.between(way.frontend, way.client).unreachable(way.client.Addr()), middle)
		r.expect("an error for the endpoint, out", forwarded, middle, p.between(way.endpoint, source).unreachable(source.Addr()))
	}
}

func TestFragmentsAreTranslated(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for id := range 200 {
		way := g.route(r, model.UDP, model.Direct)
		source, p, size := r.open(way), way.first, 8*(1+g.IntN(100))
		p.payload = g.bytes(size + g.IntN(2000))
		in, middle, out := p.fragments(id, size), p.between(way.client, way.endpoint).fragments(id, size), p.between(source, way.endpoint).fragments(id, size)
		for i := range in {
			r.expect("a fragment in", arriving, in[i], middle[i])
			r.expect("a fragment out", forwarded, middle[i], out[i])
		}
	}
}

func (r *rig) flowCount() int {
	flows, err := r.read().Flows()
	must(r.t, err)
	return len(flows)
}

func TestOnlyWholeFirstPacketsStartFlows(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for range 100 {
		way := g.route(r, g.protocol(), model.Direct)
		way.first.payload = g.bytes(8)
		frame := way.first.frame()
		for size := ethernetSize; size < len(frame); size++ {
			// The kernel itself refuses to test some of the shortest.
			if verdict, out, err := r.run(arriving, frame[:size]); err == nil && (verdict != next || !bytes.Equal(out, frame[:size])) {
				t.Fatalf("%d bytes of % x: verdict %d, and % x", size, frame, verdict, out)
			}
		}
		if later := way.first; later.protocol != model.UDP {
			later.flags = map[model.Protocol]byte{model.TCP: ack, model.SCTP: sctpData}[later.protocol]
			r.expect("a packet from the middle of a connection", arriving, later.frame(), later.frame())
		}
	}
	if flows := r.flowCount(); flows > 0 {
		t.Errorf("%d flows were started", flows)
	}
}

// Whatever arrives, it keeps its size unless it is refused, and is left alone unless it concerns the Service.
func FuzzIngress(f *testing.F) {
	r, g := newRig(f), newGenerator()
	var addresses [][]byte
	for range 12 {
		way := g.route(r, g.protocol(), model.Direct)
		way.first.payload = g.bytes(16)
		addresses = append(addresses, way.frontend.Addr().AsSlice(), way.endpoint.Addr().AsSlice())
		for _, frame := range append(way.first.fragments(1, 24), way.first.frame(), way.first.unreachable(way.endpoint.Addr())) {
			for range 20 {
				f.Add(bytes.Clone(frame))
				frame[ethernetSize+g.IntN(len(frame)-ethernetSize)] = byte(g.Uint32())
			}
		}
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		verdict, out, err := r.run(arriving, frame)
		if err != nil {
			return
		}
		concerned := false
		for _, address := range addresses {
			concerned = concerned || bytes.Contains(frame, address)
		}
		if !concerned && (verdict != next || !bytes.Equal(out, frame)) || verdict == next && len(out) != len(frame) {
			t.Errorf("verdict %d, and % x", verdict, out)
		}
	})
}

func TestExpiry(t *testing.T) {
	r, g := newRig(t), newGenerator()
	const fin, rst = 0x01, 0x04
	type segment struct {
		fromClient bool
		flags      byte
		seq, ack   uint32
	}
	handshake := []segment{{false, syn | ack, 500, 101}, {true, ack, 101, 501}}
	for name, c := range map[string]struct {
		segments []segment
		limit    time.Duration
	}{
		"unanswered":    {nil, 10 * time.Second},
		"half-open":     {handshake[:1], 10 * time.Second},
		"established":   {handshake, 24 * time.Hour},
		"half-closed":   {append(handshake, segment{true, fin | ack, 101, 501}), 24 * time.Hour},
		"closed":        {append(handshake, segment{true, fin | ack, 101, 501}, segment{false, fin | ack, 501, 102}, segment{true, ack, 102, 502}), 10 * time.Second},
		"reset":         {append(handshake, segment{false, rst, 501, 0}), 10 * time.Second},
		"guessed reset": {append(handshake, segment{false, rst, 9999, 0}), 24 * time.Hour},
	} {
		way := g.route(r, model.TCP, model.Direct)
		way.first.seq, way.first.payload = 100, nil
		r.open(way)
		for _, s := range c.segments {
			p := packet{protocol: model.TCP, flags: s.flags, seq: s.seq, ack: s.ack}
			if s.fromClient {
				r.pass(arriving, p.between(way.client, way.frontend).frame())
			} else {
				r.pass(forwarded, p.between(way.endpoint, way.client).frame())
			}
		}
		for idle, want := range map[time.Duration]bool{c.limit - 5*time.Second: true, c.limit + time.Second: false} {
			if got := r.outlasts(way, idle); got != want {
				t.Errorf("a flow that is %s and idle for %s: alive is %t", name, idle, got)
			}
		}
	}
}

// outlasts makes the flow look idle for so long, and reports whether it still counts.
func (r *rig) outlasts(way route, idle time.Duration) bool {
	found, err := r.kernel.Find(way.first.protocol, way.client, way.frontend)
	must(r.t, err)
	var entry bpf.CFlowEntry
	must(r.t, r.maps[bpf.CMapFlows].Lookup(found.ID.Slot(), &entry))
	then := kernelTime() - uint64(idle)
	entry.Flow.Sides[0].Seen, entry.Flow.Sides[1].Seen = then, then
	must(r.t, r.maps[bpf.CMapFlows].Put(found.ID.Slot(), &entry))
	return r.kernel.on(found.ID, bpf.COperationOP_DESCRIBE, new(bpf.CMessage)) == nil
}
