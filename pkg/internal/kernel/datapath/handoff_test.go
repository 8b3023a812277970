package datapath

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// speaker is one of the four TCPs of a relayed connection.
type speaker struct {
	from, to       netip.AddrPort
	isn, timestamp uint32
	scale          byte
}

func (g generator) speaker(from, to netip.AddrPort) speaker {
	// Half begin so close to the end of the numbers that they wrap at once.
	near := func() uint32 { return -(g.Uint32() >> (g.IntN(2) * 22)) }
	return speaker{from, to, near(), near(), byte(g.IntN(15))}
}

func timestamps(value, echo uint32) []byte {
	return be.AppendUint32(be.AppendUint32([]byte{8, 10}, value), echo)
}

func (s speaker) syn(flags byte, acknowledges uint32) []byte {
	options := slices.Concat([]byte{2, 4, 5, 0, 4, 2, 3, 3, s.scale}, timestamps(s.timestamp, 0))
	return packet{protocol: model.TCP, from: s.from, to: s.to, flags: flags, seq: s.isn, ack: acknowledges, window: 1000, options: options}.frame()
}

// say is a segment with the numbers relative to the speaker's own and its listener's.
func (s speaker) say(to speaker, sent, heard uint32, payload []byte) packet {
	return packet{protocol: model.TCP, from: s.from, to: s.to, flags: ack, seq: s.isn + 1 + sent, ack: to.isn + 1 + heard, window: 1000, payload: payload}
}

type relayed struct {
	id                             contract.FlowID
	client, front, dialer, backend speaker
}

// openRelay lets the relay lane be taken, by sockets that nothing reads.
func (r *rig) openRelay() {
	socket := func(kind int) int {
		fd, err := unix.Socket(unix.AF_INET, kind, 0)
		must(r.t, err)
		r.t.Cleanup(func() { _ = unix.Close(fd) })
		must(r.t, unix.Bind(fd, &unix.SockaddrInet4{}))
		if kind == unix.SOCK_STREAM {
			must(r.t, unix.Listen(fd, 1))
		}
		return fd
	}
	for _, family := range model.Families() {
		must(r.t, r.kernel.Steer(family, contract.Sockets{Listener: socket(unix.SOCK_STREAM), Clients: socket(unix.SOCK_DGRAM), Endpoints: socket(unix.SOCK_DGRAM)}))
	}
	r.kernel.Beat(time.Hour)
}

// shakeHands plays both handshakes of a connection from the node.
func (r *rig) shakeHands(g generator) relayed {
	way := g.route(r, model.TCP, model.Relay)
	for way.masquerades {
		way = g.route(r, model.TCP, model.Relay)
	}
	return r.shakeHandsAt(g, way, fromNode)
}

// shakeHandsAt has the client's packets appear at the given hook.
func (r *rig) shakeHandsAt(g generator, way route, at hook) relayed {
	c := relayed{client: g.speaker(way.client, way.frontend), front: g.speaker(way.frontend, way.client)}
	r.pass(at, c.client.syn(syn, 0))
	r.pass(fromRelay, c.front.syn(syn|ack, c.client.isn+1))
	r.pass(at, c.client.say(c.front, 0, 0, nil).frame())
	found, err := r.kernel.Find(model.TCP, way.client, way.frontend)
	must(r.t, err)
	source, err := r.kernel.Connect(found.ID, way.endpoint)
	must(r.t, err)
	c.id, c.dialer, c.backend = found.ID, g.speaker(source, way.endpoint), g.speaker(way.endpoint, source)
	r.pass(fromRelay, c.dialer.syn(syn, 0))
	r.pass(arriving, c.backend.syn(syn|ack, c.dialer.isn+1))
	r.pass(fromRelay, c.dialer.say(c.backend, 0, 0, nil).frame())
	return c
}

func (r *rig) expectOutcome(c relayed, want contract.Outcome) {
	r.t.Helper()
	if got, err := r.kernel.Offer(c.id, contract.Drain{}); got != want {
		r.t.Fatalf("the offer gave %q, %v; want %q", got, err, want)
	}
}

// crossing returns a random segment of a peer, and the same as the relay's other socket would have sent it.
func (g generator) crossing(peer, heardBy, saidBy, other speaker) (in, out packet) {
	sent, heard, ticks, payload := g.Uint32N(1<<20), g.Uint32N(1<<20), g.Uint32N(1000), g.bytes(g.IntN(100))
	edges := []uint32{g.Uint32N(1 << 20), g.Uint32N(1 << 20), g.Uint32N(1 << 20), g.Uint32N(1 << 20)}[:2*g.IntN(3)]
	padding, sackFirst := slices.Repeat([]byte{1}, g.IntN(4)), g.IntN(2) == 0
	// An echo of zero means none, and is left alone.
	for heardBy.timestamp+ticks == 0 {
		ticks++
	}
	if usual := g.IntN(2) == 0; usual {
		edges, padding, sackFirst = nil, []byte{1}, true
	}
	build := func(from, to speaker) packet {
		p := from.say(to, sent, heard, payload)
		var sack []byte
		if len(edges) > 0 {
			sack = []byte{5, byte(2 + 4*len(edges))}
		}
		for _, edge := range edges {
			sack = be.AppendUint32(sack, to.isn+edge)
		}
		parts := [][]byte{timestamps(from.timestamp+ticks, to.timestamp+ticks), padding, sack}
		if sackFirst {
			slices.Reverse(parts)
		}
		p.options = slices.Concat(append([][]byte{padding}, parts...)...)
		return p
	}
	in, out = build(peer, heardBy), build(saidBy, other)
	in.window = uint16(g.Uint32() >> (16 + g.IntN(17)))
	out.window = uint16(min(max(uint64(in.window)<<peer.scale>>saidBy.scale, min(uint64(in.window), 1)), 0xffff))
	return in, out
}

func TestHandedOffSegmentsAreRenumbered(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	for range 200 {
		c := r.shakeHands(g)
		r.expectOutcome(c, contract.Taken)
		for range 10 {
			in, out := g.crossing(c.client, c.front, c.dialer, c.backend)
			r.expect("the client's segment", fromNode, in.frame(), out.frame())
			in, out = g.crossing(c.backend, c.dialer, c.front, c.client)
			r.expect("the endpoint's segment", arriving, in.frame(), out.frame())
		}
	}
}

func TestTheSwitchWaitsUntilTheRelayIsEmpty(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	c, data := r.shakeHands(g), g.bytes(100)

	r.pass(fromNode, c.client.say(c.front, 0, 0, data).frame())
	r.expectOutcome(c, contract.Waiting)
	r.pass(fromRelay, c.front.say(c.client, 0, 100, nil).frame())
	r.pass(fromRelay, c.dialer.say(c.backend, 0, 0, data).frame())
	r.pass(arriving, c.backend.say(c.dialer, 0, 99, nil).frame())
	r.expectOutcome(c, contract.Waiting)

	// The race: more of the client's data gets in just before the acknowledgement that would have done.
	r.pass(fromNode, c.client.say(c.front, 100, 0, data).frame())
	r.pass(arriving, c.backend.say(c.dialer, 0, 100, nil).frame())
	r.expectOutcome(c, contract.Waiting)

	r.pass(fromRelay, c.dialer.say(c.backend, 100, 0, data).frame())
	last, crossed := c.backend.say(c.dialer, 0, 200, data), c.front.say(c.client, 0, 200, data)
	last.window, crossed.window = 0xffff, uint16(min(0xffff<<c.backend.scale>>c.front.scale, 0xffff))
	r.expect("the segment that empties the relay", arriving, last.frame(), crossed.frame())
	r.expectOutcome(c, contract.Taken)

	for _, flags := range []byte{0x04, ack | 0x01} {
		farewell := c.front.say(c.client, 0, 200, nil)
		farewell.flags = flags
		if verdict, _, err := r.run(fromRelay, farewell.frame()); verdict != drop {
			t.Errorf("after the switch the relay's segment with flags %#x got verdict %d, %v", flags, verdict, err)
		}
	}
}

func TestAHandOffKeepsADatagramsFragmentsTogether(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	for range 20 {
		way := g.route(r, model.UDP, model.Relay)
		way.first.payload = g.bytes(2000)
		r.pass(fromNode, way.first.frame())
		found, err := r.kernel.Find(model.UDP, way.client, way.frontend)
		must(t, err)
		source, err := r.kernel.Connect(found.ID, way.endpoint)
		must(t, err)

		reply, crossed := way.first.between(way.endpoint, source), way.first.between(way.frontend, way.client)
		early := reply.fragments(1, 1200)
		r.expect("the fragment before the hand-off", arriving, early[0], early[0])
		r.expectOutcome(relayed{id: found.ID}, contract.Taken)
		for i, fragment := range reply.fragments(2, 1200) {
			r.expect("a fragment of the next datagram", arriving, fragment, crossed.fragments(2, 1200)[i])
		}
		r.expect("the fragment after the hand-off", arriving, early[1], early[1])
	}
}
