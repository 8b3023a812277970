package datapath

import (
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

// answer is the endpoint's reply to the first packet, as the client's link has it.
func (way route) answer(flags byte) packet {
	p := way.first.between(way.frontend, way.client).with(flags)
	p.ack = way.first.seq + 1
	return p
}

func neighbourOf(endpoint netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(endpoint.Addr().Next(), endpoint.Port())
}

// dialDirect sends the SYN of a direct flow, whose Service then gains a second endpoint.
func (n *network) dialDirect(g generator) (h *handshake, second netip.AddrPort) {
	n.t.Helper()
	h = &handshake{network: n, connection: g.connection(n.rig)}
	way := h.connection.route
	n.serve(way, model.Direct, way.endpoint)
	n.send(n.clients, h.first.frame())
	h.expectSYN(way.endpoint)
	h.id = n.find(way).ID
	n.serve(way, model.Direct, way.endpoint, neighbourOf(way.endpoint))
	return h, neighbourOf(way.endpoint)
}

// rescueAll makes every recent SYN overdue, and has the daemon's look for them.
func (r *rig) rescueAll() {
	must(r.t, each(r.maps, bpf.CMapRecents, func(index uint32, recent bpf.CRecent) {
		recent.Time = kernelMilliseconds() - 1000
		must(r.t, r.maps[bpf.CMapRecents].Put(index, &recent))
	}))
	r.kernel.RescueOverdue()
}

func TestGoSeesADirectHandshakeThroughAndNoMore(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	const connections = 10
	for i := range connections {
		h, second := n.dialDirect(g)
		if i%2 == 0 {
			h.withhold("the refusal", h.refusal())
			h.syn = n.expectEvent(contract.Rescued).Header
			n.expectEvent(contract.Refused)
		} else {
			n.rescueAll()
			h.syn = n.expectEvent(contract.Rescued).Header
			if progress := n.kernel.Progress(h.id); progress != contract.Unanswered {
				t.Fatalf("the progress is %d", progress)
			}
		}
		h.dial(second, false)
		n.reply("the SYN-ACK", h.path, h.endpoint.syn(syn|ack))
		if flow := n.expectEvent(contract.AcceptedInKernel).Flow; !flow.Rescued || !flow.InKernel {
			t.Fatalf("the flow ends up as %+v", flow)
		}
		n.request("data", h.path, h.client.say(0, 0, "hello"))
		if progress := n.kernel.Progress(h.id); progress != contract.Settled {
			t.Fatalf("the progress is %d", progress)
		}
	}
	if stats := n.stats(); stats.Flows[Direct] != connections || stats.Flows[InGo]+stats.Flows[HandedOff] > 0 ||
		stats.Retries != connections {
		t.Errorf("the counts are %v, with %d retries", stats.Flows, stats.Retries)
	}
}

func TestADirectFlowIsLeftAlone(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for name, prepare := range map[string]func(*handshake){
		"once it is answered":      func(h *handshake) { n.reply("the SYN-ACK", h.path, h.endpoint.syn(syn|ack)) },
		"with no other endpoint":   func(h *handshake) { n.serve(h.connection.route, model.Direct, h.path.endpoint) },
		"by a relay that's behind": func(*handshake) { n.kernel.SetBehind(true) },
	} {
		n.kernel.SetBehind(false)
		h, _ := n.dialDirect(g)
		prepare(h)
		n.rescueAll()
		h.expectNoEvent(name)
	}
}

// share returns how many of the client's new flows, of 40, are tagged for the route's endpoint.
func (r *rig) share(way route, firstPort uint16) (flows int) {
	tag := nftables.EndpointTag | r.members.entries[memberKey(way.port, model.Endpoint{Addr: way.endpoint})].Number
	for i := range uint16(40) {
		first := way.from(netip.AddrPortFrom(way.client.Addr(), firstPort+i)).first
		flows += count(r.expectVerdict("a SYN", arriving, first.frame(), next).priority == tag)
	}
	return flows
}

func TestARefusalMakesOnlyItsClientAvoidTheEndpoint(t *testing.T) {
	r, g := newRig(t), newGenerator()
	way := g.route(r, model.TCP, model.Direct)
	r.open(way)
	r.serve(way, model.Direct, way.endpoint, neighbourOf(way.endpoint))
	r.expectVerdict("the refusal", forwarded, way.answer(rst|ack).frame(), drop)
	if own, others := r.share(way, 100), r.share(way.fromAnother(g), 100); own > 0 || others == 0 {
		t.Errorf("the endpoint gets %d of that client's flows, and %d of another's", own, others)
	}
}

func TestAnAvoidedEndpointGetsOneTrialAndIsTrustedOnceItAnswers(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for _, everyone := range []bool{false, true} {
		way := g.route(r, model.TCP, model.Direct)
		r.open(way)
		r.serve(way, model.Direct, way.endpoint, neighbourOf(way.endpoint))
		avoider := way.client.Addr()
		if everyone {
			avoider = netip.Addr{}
		}
		r.kernel.Avoid(way.port, way.endpoint, avoider, time.Hour)
		if own, others := r.share(way, 100), r.share(way.fromAnother(g), 100); own > 0 || (others == 0) != everyone {
			t.Errorf("avoided by %s, the endpoint gets %d of the client's flows and %d of another's", avoider, own, others)
		}
		r.kernel.Avoid(way.port, way.endpoint, avoider, 0)
		began := time.Now()
		if trials, most := r.share(way, 200), 1+int(time.Since(began)/time.Second); trials < 1 || trials > most {
			t.Errorf("it then gets %d trials", trials)
		}
		r.kernel.Avoid(way.port, way.endpoint, avoider, time.Hour)
		r.expectVerdict("a SYN-ACK", forwarded, way.answer(syn|ack).frame(), next)
		if flows := r.share(way, 300); flows < 2 {
			t.Errorf("after an answer it gets %d flows", flows)
		}
	}
}
