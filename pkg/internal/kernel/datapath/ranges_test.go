package datapath

import (
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/nftables"
)

func applyGuarded(r *rig, way route, ranges ...netip.Prefix) {
	name := model.ServiceName{Namespace: "test", Name: way.frontend.String()}
	r.apply(&model.Service{Name: name, Ports: []model.Port{{
		Key:  model.PortKey{Service: name, Protocol: way.first.protocol, Family: model.FamilyOf(way.client.Addr())},
		Lane: model.Direct, SourceRanges: ranges, Frontends: []model.Frontend{{Kind: model.LoadBalancer, Addr: way.frontend}},
		Endpoints: []model.Endpoint{{Addr: way.endpoint, Ready: true, InCluster: true}},
	}}})
}

func TestTheTableDrawsOnlyForANodeThatSourceRangesAdmit(t *testing.T) {
	r := newRig(t)
	way := route{
		first: packet{protocol: model.SCTP}, client: netip.MustParseAddrPort("32.0.0.1:1"),
		frontend: netip.MustParseAddrPort("34.0.0.1:80"), endpoint: netip.MustParseAddrPort("33.0.0.1:80"),
	}
	giveNode := func(addr string) {
		must(t, r.SetHost(&hostnet.State{Addresses: []hostnet.Address{{Addr: netip.MustParseAddr(addr)}}}))
	}
	expect := func(step string, want bool) {
		t.Helper()
		if _, draws := r.readSet("pools-v4")[tableKey(model.SCTP, way.frontend)]; draws != want {
			t.Errorf("%s, the table draws: %t", step, draws)
		}
	}
	giveNode("192.0.2.1")
	applyGuarded(r, way, netip.MustParsePrefix("198.51.100.0/24"))
	expect("for a node outside the ranges", false)
	giveNode("198.51.100.7")
	expect("once the node has an address in them", true)
	applyGuarded(r, way, netip.MustParsePrefix("198.51.100.128/25"))
	expect("once they have shrunk", false)
	applyGuarded(r, way)
	expect("without ranges", true)

	applyGuarded(r, way, netip.MustParsePrefix("198.51.100.0/24"))
	must(t, r.Reload())
	applyGuarded(r, way, netip.MustParsePrefix("203.0.113.0/24"))
	must(t, r.Prune())
	expect("once a successor has found them changed", false)
}

func TestAUDPFlowEndsWhenSourceRangesExcludeItsClient(t *testing.T) {
	r, g := newRig(t), newGenerator()
	for range 4 {
		way := g.route(r, model.UDP, model.Direct)
		only := func(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }
		applyGuarded(r, way, only(way.client.Addr()))
		r.open(way)
		applyGuarded(r, way, only(way.client.Addr()), only(way.client.Addr().Next()))
		if r.expectVerdict("a datagram", arriving, way.first.frame(), next).priority == nftables.Drop {
			t.Error("a client that is still admitted was dropped")
		}
		applyGuarded(r, way, only(way.client.Addr().Next()))
		if r.expectVerdict("a datagram", arriving, way.first.frame(), next).priority != nftables.Drop {
			t.Error("an excluded client was not dropped")
		}
	}
}

func TestAnExcludedUDPClientLosesAConntrackEntryThatOutlivedItsRecord(t *testing.T) {
	n, g := newNetwork(t), newGenerator()
	way := n.establish(g.route(n.rig, model.UDP, model.Direct))
	n.makeIdle(n.find(way.route).ID, time.Hour)
	applyGuarded(n.rig, way.route, netip.PrefixFrom(way.client.Addr().Next(), way.client.Addr().BitLen()))
	n.send(n.clients, way.first.frame())
	n.expectNothing("a datagram of the excluded client")
}
