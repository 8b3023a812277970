package datapath

import (
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

func (r *rig) expectEvent(want contract.HandshakeKind) *contract.Handshake {
	r.t.Helper()
	event := new(contract.Handshake)
	for deadline := time.Now().Add(patience); !r.kernel.NextHandshake(event); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("no event of kind %d came", want)
		}
	}
	if event.Kind != want {
		r.t.Fatalf("an event of kind %d came, want %d", event.Kind, want)
	}
	return event
}

// handshake takes a connection through the stages of the relay lane, and plays the daemon's part.
type handshake struct {
	*network
	connection
	// path is where the latest attempt went.
	path        path
	syn, synAck contract.Header
}

// hold sends the client's SYN.
func (n *network) hold(g generator) *handshake {
	n.t.Helper()
	h := &handshake{network: n, connection: g.connection(n.rig)}
	n.send(n.clients, h.first.frame())
	event := n.expectEvent(contract.Opened)
	h.id, h.syn = event.Flow.ID, event.Header
	h.expectAnnouncement(event.Client, h.client)
	h.setDeadline(time.Hour)
	n.expectNothing("a held SYN")
	return h
}

func (h *handshake) expectAnnouncement(got contract.Announcement, of speaker) {
	h.t.Helper()
	want := contract.Announcement{
		ISN: of.isn, Window: 1000, MSS: 1280, Scale: 7, Scales: true, SACK: true, Timestamps: true,
	}
	if got != want {
		h.t.Fatalf("the peer announced %+v, want %+v", got, want)
	}
}

func (h *handshake) setDeadline(in time.Duration) {
	h.edit(h.id, func(flow *bpf.CFlow) { flow.Deadline = kernelMilliseconds() + uint32(in.Milliseconds()) })
}

func (h *handshake) dial(endpoint netip.AddrPort, last bool) {
	h.t.Helper()
	_, err := h.kernel.Dial(h.id, &h.syn, contract.Attempt{Endpoint: endpoint, Timeout: time.Hour, Last: last})
	must(h.t, err)
	h.expectSYN(endpoint)
}

func (h *handshake) expectSYN(endpoint netip.AddrPort) {
	h.t.Helper()
	h.path = path{h.connection.route, h.expectFirst(h.connection.route, endpoint)}
	h.path.endpoint = endpoint
}

// withhold sends a segment from the endpoint, which the client must not get.
func (h *handshake) withhold(step string, p packet) {
	h.t.Helper()
	h.send(h.endpoints, p.between(h.path.endpoint, h.path.source).frame())
	h.expectNothing(step)
}

func (h *handshake) answer() {
	h.t.Helper()
	h.withhold("a held SYN-ACK", h.endpoint.syn(syn|ack))
	event := h.expectEvent(contract.Accepted)
	h.synAck = event.Header
	h.expectAnnouncement(event.Endpoint, h.endpoint)
	h.setDeadline(time.Hour)
}

func (h *handshake) refusal() packet {
	return packet{protocol: model.TCP, flags: rst | ack, ack: h.client.isn + 1}
}

func (h *handshake) expectNoEvent(step string) {
	h.t.Helper()
	if event := new(contract.Handshake); h.kernel.NextHandshake(event) {
		h.t.Fatalf("%s: an event of kind %d came", step, event.Kind)
	}
}

func TestAHandshakeIsMadeOfThePeersOwnSegments(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for range 20 {
		h := n.hold(g)
		n.send(n.clients, h.first.frame())
		n.expectNothing("the SYN again, while it is held")
		// The copy is reported too, since a daemon that has restarted knows nothing of the first.
		if again := n.expectEvent(contract.Opened); again.Flow.ID != h.id {
			t.Fatalf("the copy is reported for the flow %d, want %d", again.Flow.ID, h.id)
		}

		h.dial(h.connection.route.endpoint, false)
		n.request("the SYN again, while the relay dials", h.path, h.first)

		h.answer()
		h.withhold("the SYN-ACK again, while it is held", h.endpoint.syn(syn|ack))
		h.expectNoEvent("the repeated segments")
		_, err := n.kernel.Dial(h.id, &h.syn, contract.Attempt{Endpoint: h.path.endpoint})
		if !errors.Is(err, contract.ErrAnswered) {
			t.Fatalf("a dial after the answer gave %v", err)
		}

		must(t, n.kernel.Splice(h.id, &h.synAck))
		n.expect("the SYN-ACK", n.clients, h.endpoint.syn(syn|ack).routed())
		n.request("the ACK", h.path, h.client.say(0, 0, ""))

		data := h.client.say(0, 0, "hello")
		n.send(n.clients, data.frame())
		n.expect("data into the relay", n.relay, data.frame())
		n.send(n.relay, data.frame())
		n.expect("data out of the relay", n.endpoints, data.between(h.path.source, h.path.endpoint).routed())

		n.expectOutcome(h.id, contract.Waiting)
		n.reply("data after the hand-off", h.path, h.endpoint.say(0, 5, "hello"))
		n.expectOutcome(h.id, contract.Taken)
	}
}

func TestTheClientHearsOnlyTheLastRefusal(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for range 20 {
		h := n.hold(g)
		first := h.connection.route.endpoint
		second := netip.AddrPortFrom(first.Addr().Next(), first.Port())
		n.serve(h.connection.route, model.Relay, first, second)

		h.dial(first, false)
		forged := h.refusal().between(h.frontend, h.client.from)
		forged.ack++
		n.expectVerdict("a forged refusal", forwarded, forged.frame(), next)
		h.expectNoEvent("a forged refusal")
		if g.IntN(2) == 0 {
			h.withhold("the first refusal", h.refusal())
		} else {
			n.send(n.endpoints, h.first.between(h.path.source, first).unreachable(first.Addr()))
		}
		n.expectEvent(contract.Refused)

		h.dial(second, true)
		n.reply("the last refusal", h.path, h.refusal())
		if attempt := n.expectEvent(contract.Refused).Flow.Attempt; attempt != 2 {
			t.Fatalf("the second refusal is of attempt %d", attempt)
		}
	}
}

func TestAHandshakeEndsWithoutTheDaemon(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	const held, dialling, answered = "held", "dialling", "answered"
	for how, leave := range map[string]func(*handshake){
		"misses its deadline": func(h *handshake) { h.setDeadline(-time.Second) },
		"closes the lane":     func(h *handshake) { h.kernel.Beat(0) },
		"lets go":             func(h *handshake) { must(t, h.kernel.SendDirect(h.id, nil, contract.Undiverted)) },
	} {
		for _, stage := range []string{held, dialling, answered} {
			t.Logf("the daemon %s, and the handshake is %s", how, stage)
			n.kernel.Beat(time.Hour)
			h := n.hold(g)
			if stage != held {
				h.dial(h.connection.route.endpoint, false)
			}
			if stage == answered {
				h.answer()
			}
			leave(h)
			// Each peer repeats its last segment.
			if stage != answered {
				n.send(n.clients, h.first.frame())
				h.expectSYN(h.connection.route.endpoint)
			}
			n.reply("the SYN-ACK", h.path, h.endpoint.syn(syn|ack))
			n.request("data", h.path, h.client.say(0, 0, "hello"))
			if err := n.kernel.Splice(h.id, &h.synAck); !errors.Is(err, contract.ErrNoFlow) {
				t.Fatalf("a late splice gave %v", err)
			}
		}
	}
}

func TestAFlowLastsForAsLongAsGoWaitsForItsEndpoint(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	h := n.hold(g)
	h.dial(h.connection.route.endpoint, false)
	n.makeIdle(h.id, time.Minute)
	if !n.isAlive(h.id) {
		t.Error("the flow expired within its attempt")
	}
	h.setDeadline(-time.Second)
	if n.isAlive(h.id) {
		t.Error("the flow outlived its attempt")
	}
}

func TestASYNThatNoRelayCanStandBehindGoesDirect(t *testing.T) {
	r, g := newRig(t), newGenerator()
	r.openRelay()
	cases := map[string]func(*packet){
		"data":       func(p *packet) { p.payload = []byte("fast open") },
		"IP options": func(p *packet) { p.extension = 1 },
		"MD5":        func(p *packet) { p.options = append([]byte{19, 18}, g.bytes(16)...) },
		"multipath":  func(p *packet) { p.options = append(p.options, 30, 4, 1, 1) },
	}
	for name, change := range cases {
		t.Log("a SYN with", name)
		way := g.connection(r).route
		change(&way.first)
		r.open(way)
	}
	if diverted := r.stats().Diverted["end-to-end"]; int(diverted) != len(cases) {
		t.Errorf("%d of %d flows were counted", diverted, len(cases))
	}
}
