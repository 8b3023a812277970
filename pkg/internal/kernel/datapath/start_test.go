package datapath

import (
	"net/netip"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

func TestConntrackTranslatesByTheTag(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for range 100 {
		way := g.route(n.rig, []model.Protocol{model.TCP, model.UDP}[g.IntN(2)], model.Direct)
		way.first.extension = g.IntN(3)
		n.establish(way)
	}
	if flows := n.stats().Flows[Direct]; flows != 100 {
		t.Errorf("eBPF started %d of the 100 flows", flows)
	}
}

func TestOnlyWholeFirstPacketsStartFlows(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for flows := range 100 {
		way := g.route(r, g.protocol(), model.Direct)
		way.first.extension, way.first.payload = g.IntN(3), g.bytes(32)
		whole, later := way.first.frame(), way.first
		// These fragments have no first one before them.
		others := way.first.fragments(flows, 24)[1:]
		for size := ethernetSize; size < len(whole); size++ {
			others = append(others, whole[:size])
		}
		for _, later.flags = range map[model.Protocol][]byte{
			model.TCP: {0, ack, syn | ack, syn | rst, syn | fin}, model.SCTP: {sctpData},
		}[later.protocol] {
			others = append(others, later.frame())
		}
		for _, frame := range others {
			if got, err := r.try(arriving, frame); err == nil && !got.isUntouched(frame) {
				t.Fatalf("% x became %+v", frame, got)
			}
		}
		r.expectRecords(flows)
		r.open(way)
		r.expectRecords(flows + 1)
	}
}

func (r *rig) expectRecords(want int) {
	r.t.Helper()
	if got := r.countFlows(); got != want {
		r.t.Fatalf("the table has %d flows, want %d", got, want)
	}
}

func TestOnlyTheProgramsSetATag(t *testing.T) {
	r, g := newRig(t), newGenerator()
	empty := g.route(r, model.UDP, model.Direct)
	r.serve(empty, model.Direct)
	elsewhere := empty.first.between(empty.client, empty.endpoint)
	for name, c := range map[string]struct {
		at            hook
		packet        packet
		brought, want uint32
	}{
		"a Service without endpoints": {arriving, empty.first, nftables.EndpointTag | 1, nftables.Refuse},
		"a sender's endpoint tag":     {arriving, elsewhere, nftables.EndpointTag | 1, 0},
		"a sender's drop tag":         {arriving, elsewhere, nftables.Drop, 0},
		"a tag on its way to a qdisc": {forwarded, elsewhere, nftables.EndpointTag | 1, 0},
		"an ordinary priority":        {arriving, elsewhere, 6, 6},
	} {
		c.at.skb.Priority = c.brought
		if got := r.expectVerdict(name, c.at, c.packet.frame(), next); got.priority != c.want {
			t.Errorf("%s: priority %#x, want %#x", name, got.priority, c.want)
		}
	}
}

func TestDatagramsFollowTheirServiceToAnotherEndpoint(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for range 10 {
		way := n.establish(g.route(n.rig, model.UDP, model.Direct))
		other := netip.AddrPortFrom(way.endpoint.Addr().Next(), way.endpoint.Port())
		n.serve(way.route, model.Direct, way.endpoint, other)
		n.request("while the endpoint serves", way, way.first)
		n.serve(way.route, model.Direct, other)
		n.send(n.clients, way.first.frame())
		n.expectFirst(way.route, other)
	}
}

func TestASYNWithANewNumberKeepsTheRecordOnlyWhileConntrackHasTheConnection(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	for range 4 {
		way := n.establish(g.route(n.rig, model.TCP, model.Direct))
		id, again := n.find(way.route).ID, way.first
		again.seq += 1 << 30
		n.expectVerdict("a forged SYN", arriving, again.frame(), next)
		// That one has not reached the endpoint, and a client would by now have sent its SYN again.
		time.Sleep(600 * time.Millisecond)
		n.expectVerdict("a second forged SYN", arriving, again.frame(), next)
		if n.find(way.route).ID != id {
			t.Fatal("forged SYNs ended the flow")
		}

		other := netip.AddrPortFrom(way.endpoint.Addr().Next(), way.endpoint.Port())
		n.serve(way.route, model.Direct, other)
		must(t, netlink.ConntrackTableFlush(netlink.ConntrackTable))
		n.send(n.clients, again.frame())
		way.first = again
		n.expectFirst(way.route, other)
	}
}

// conntrack would translate these, so they would reach an endpoint behind the relay's back.
func TestSegmentsThatCannotBeReadAreDroppedOnlyIfForAService(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for range 10 {
		way := g.route(r, model.TCP, model.Direct)
		for to, want := range map[netip.AddrPort]int32{way.frontend: drop, way.endpoint: next} {
			p := way.first.between(way.client, to)
			cut := ipPacket(byte(model.TCP), p.from.Addr(), to.Addr(), 0, &fragment{id: 1, more: true}, p.transport()[:8])
			r.expectVerdict("a first fragment with part of a TCP header", arriving, frameOf(cut), want)
			if to.Addr().Is6() {
				p.extension = 5
				r.expectVerdict("a long chain of extension headers", arriving, p.frame(), want)
			}
		}
		if way.client.Addr().Is4() {
			continue
		}
		for segmentsLeft, isForService := range []bool{true, false} {
			const routing = 43
			body := append([]byte{byte(model.TCP), 0, 4, byte(segmentsLeft), 0, 0, 0, 0}, way.first.transport()...)
			frame := frameOf(ipPacket(routing, way.client.Addr(), way.frontend.Addr(), 0, nil, body))
			if got := r.expectVerdict("a routing header", arriving, frame, next); (got.priority != 0) != isForService {
				t.Errorf("with %d segments left, the priority is %#x", segmentsLeft, got.priority)
			}
		}
	}
}

func TestLinksThatShareASummaryKeepTheirFlags(t *testing.T) {
	r, g := newRig(t), newGenerator()
	// Taken for a link without Ethernet headers, the loopback device's frames would be unreadable.
	r.setLinks(0, hostnet.Link{Index: loopbackIndex + len(r.summaries.entries)})
	r.open(g.route(r, model.UDP, model.Direct))
}
