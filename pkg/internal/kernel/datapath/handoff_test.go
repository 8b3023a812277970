package datapath

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// speaker is one peer of a connection, with the addresses that it has on the client's link.
// The relay's socket that stands in for it says the same things.
type speaker struct {
	from, to     netip.AddrPort
	isn, peerISN uint32
	clock        uint32
}

func timestamps(value, echo uint32) []byte {
	return be.AppendUint32(be.AppendUint32([]byte{1, 1, 8, 10}, value), echo)
}

// syn announces an MSS of 1280, SACK, a scale of 7 and timestamps.
func (s speaker) syn(flags byte) packet {
	p := packet{protocol: model.TCP, from: s.from, to: s.to, flags: flags, seq: s.isn, window: 1000}
	p.options = slices.Concat([]byte{2, 4, 5, 0, 4, 2, 3, 3, 7}, timestamps(s.clock, 0))
	if flags&ack != 0 {
		p.ack = s.peerISN + 1
	}
	return p
}

// say is a segment that follows so many bytes sent and heard.
func (s speaker) say(sent, heard uint32, payload string) packet {
	return packet{
		protocol: model.TCP, from: s.from, to: s.to, flags: ack, seq: s.isn + 1 + sent, ack: s.peerISN + 1 + heard,
		window: 1000, payload: []byte(payload),
	}
}

func (p packet) with(flags byte) packet {
	p.flags = flags
	return p
}

type connection struct {
	route
	id               contract.FlowID
	client, endpoint speaker
}

// connection adds a Service in the relay lane, and sends nothing.
func (g generator) connection(r *rig) connection {
	// Half begin so close to the end of the numbers that they wrap at once.
	number := func() uint32 { return -(g.Uint32() >> (g.IntN(2) * 30)) }
	way, clientISN, endpointISN := g.route(r, model.TCP, model.Relay), number(), number()
	c := connection{
		route:    way,
		client:   speaker{way.client, way.frontend, clientISN, endpointISN, g.Uint32()},
		endpoint: speaker{way.frontend, way.client, endpointISN, clientISN, g.Uint32()},
	}
	c.first = c.client.syn(syn)
	return c
}

// splice plays a handshake, and leaves the connection in the relay.
func (r *rig) splice(g generator) connection {
	c := g.connection(r)
	r.expectHeld("the SYN", arriving, c.first.frame())
	opened := r.expectEvent(contract.Opened)
	c.id = opened.Flow.ID
	_, err := r.kernel.Dial(c.id, &opened.Header, contract.Attempt{Endpoint: c.route.endpoint, Timeout: time.Hour})
	must(r.t, err)
	r.expectHeld("the SYN-ACK", forwarded, c.endpoint.syn(syn|ack).frame())
	must(r.t, r.kernel.Splice(c.id, &r.expectEvent(contract.Accepted).Header))
	r.expectVerdict("the ACK", arriving, c.client.say(0, 0, "").frame(), next)
	return c
}

func (r *rig) expectOutcome(id contract.FlowID, want contract.Outcome) {
	r.t.Helper()
	if got, err := r.kernel.Offer(id, contract.Drain{}); got != want {
		r.t.Fatalf("the offer gave %q, %v; want %q", got, err, want)
	}
}

func TestTheSwitchWaitsUntilTheRelayIsEmpty(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	for range 20 {
		c := r.splice(g)
		sender, receiver, senderHook, receiverHook := c.client, c.endpoint, arriving, forwarded
		if g.IntN(2) == 0 {
			sender, receiver, senderHook, receiverHook = receiver, sender, receiverHook, senderHook
		}
		for _, step := range []struct {
			name    string
			at      hook
			segment packet
			verdict int32
			outcome contract.Outcome
		}{
			{"data", senderHook, sender.say(0, 0, "hello"), redirect, contract.Waiting},
			{"the relay acknowledges it", fromRelay, receiver.say(0, 5, ""), redirect, contract.Waiting},
			{"the relay sends it on", fromRelay, sender.say(0, 0, "hello"), redirect, contract.Waiting},
			{"all but a byte has arrived", receiverHook, receiver.say(0, 4, ""), redirect, contract.Waiting},
			{"more data gets in first", senderHook, sender.say(5, 0, "again"), redirect, contract.Waiting},
			{"the ACK that would have done", receiverHook, receiver.say(0, 5, ""), redirect, contract.Waiting},
			{"the relay sends the rest", fromRelay, sender.say(5, 0, "again"), redirect, contract.Waiting},
			{"the segment that empties the relay", receiverHook, receiver.say(0, 10, "reply"), next, contract.Taken},
			{"the relay's reset", fromRelay, sender.say(10, 0, "").with(rst | ack), drop, contract.Taken},
			{"the relay's FIN", fromRelay, sender.say(10, 0, "").with(fin | ack), drop, contract.Taken},
			{"the sender's next data", senderHook, sender.say(10, 5, "more"), next, contract.Taken},
		} {
			r.expectVerdict(step.name, step.at, step.segment.frame(), step.verdict)
			r.expectOutcome(c.id, step.outcome)
		}
	}
}

func TestTheRelayAdvertisesNoWiderAWindowThanThePeerHas(t *testing.T) {
	r := newRig(t)
	r.openRelay()
	c := r.splice(newGenerator())
	withWindow := func(window uint16) []byte {
		p := c.endpoint.say(0, 0, "")
		p.window = window
		return p.frame()
	}
	for _, step := range []struct{ peer, socket, want uint16 }{
		{peer: 100, socket: 5000, want: 100},
		{peer: 300, socket: 5000, want: 300},
		{peer: 0, socket: 5000, want: 300},
		{peer: 300, socket: 20, want: 20},
	} {
		r.expectVerdict("the endpoint's ACK", forwarded, withWindow(step.peer), redirect)
		got := r.expectVerdict("the relay's ACK", fromRelay, withWindow(step.socket), redirect).frame
		if want := withWindow(step.want); !bytes.Equal(got[12:], want[12:]) {
			t.Errorf("%+v:\n got % x\nwant % x", step, got, want)
		}
	}
}

func TestAForgedResetDoesNotStopAHandOff(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	for sent, want := range map[uint32]contract.Outcome{
		5: contract.StaysClosing, 6: contract.Waiting, 1 << 20: contract.Waiting, 1<<32 - 1000: contract.Waiting,
	} {
		c := r.splice(g)
		r.expectVerdict("data", arriving, c.client.say(0, 0, "hello").frame(), redirect)
		r.expectVerdict("a reset", arriving, c.client.say(sent, 0, "").with(rst).frame(), redirect)
		r.expectOutcome(c.id, want)
	}
}

func TestOnlyASegmentThatTheRelayCouldAcceptCounts(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	for ahead, want := range map[uint32]contract.Outcome{100: contract.StaysClosing, 1 << 20: contract.Taken,
		1<<30 - 100: contract.Taken} {
		c := r.splice(g)
		r.expectVerdict("data", arriving, c.client.say(ahead, 0, "x").frame(), redirect)
		r.expectVerdict("a reset", arriving, c.client.say(ahead+1, 0, "").with(rst).frame(), redirect)
		r.expectOutcome(c.id, want)
	}
}

// A peer discards a segment whose timestamp is older than one that it has seen.
func TestTheRelaySpeaksWithThePeersClocks(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	for range 50 {
		c, padding := r.splice(g), slices.Repeat([]byte{1}, g.IntN(4))
		stamped := func(value, echo uint32) []byte {
			p := c.client.say(0, 0, "hello")
			p.options = slices.Concat(padding, timestamps(value, echo))
			return p.frame()
		}
		now := c.client.clock + 1 + g.Uint32N(1000)
		in := r.expectVerdict("into the relay", arriving, stamped(now, c.endpoint.clock), redirect).frame
		if want := stamped(now, 0); !bytes.Equal(in[12:], want[12:]) {
			t.Fatalf("into the relay:\n got % x\nwant % x", in, want)
		}
		out := r.expectVerdict("out of the relay", fromRelay, stamped(g.Uint32(), 0), redirect).frame
		if want := stamped(now, c.endpoint.clock); !bytes.Equal(out, want) {
			t.Fatalf("out of the relay:\n got % x\nwant % x", out, want)
		}
	}
}
