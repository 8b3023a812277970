package datapath

import (
	"bytes"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
)

// podLink is a veth with a route to the addresses of podAddrPort, and to no others.
type podLink struct {
	netlink.Link
	far net.HardwareAddr
}

var gateways = map[string]string{"172.16.0.0/16": "172.17.0.1", "2001:db8:ff::/48": "2001:db8:fe::1"}

func (g generator) podAddrPort(family model.Family) netip.AddrPort {
	b := append([]byte{172, 16}, g.bytes(2)...)
	if family == model.IPv6 {
		b = append([]byte{0x20, 0x01, 0x0d, 0xb8, 0, 0xff}, g.bytes(10)...)
	}
	addr, _ := netip.AddrFromSlice(b)
	return netip.AddrPortFrom(addr, uint16(1024+g.IntN(60000)))
}

func (r *rig) addPodLink() *podLink {
	for _, setting := range []string{"ipv4/ip_forward", "ipv6/conf/all/forwarding"} {
		must(r.t, os.WriteFile("/proc/sys/net/"+setting, []byte("1"), 0))
	}
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr = "pod", net.HardwareAddr{2, 0, 0, 0, 0, 1}
	veth := netlink.NewVeth(attrs)
	veth.PeerName = "peer"
	must(r.t, netlink.LinkAdd(veth))
	r.t.Cleanup(func() { must(r.t, netlink.LinkDel(veth)) })
	must(r.t, netlink.LinkSetUp(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "peer"}}))
	must(r.t, netlink.LinkSetUp(veth))
	for network, gateway := range gateways {
		_, to, _ := net.ParseCIDR(network)
		must(r.t, netlink.RouteAdd(&netlink.Route{LinkIndex: veth.Index, Dst: to, Gw: net.ParseIP(gateway), Flags: int(netlink.FLAG_ONLINK)}))
	}
	link := &podLink{Link: veth}
	link.setNeighbour(r.t, net.HardwareAddr{2, 0, 0, 0, 0, 2})
	r.setLinks(hostnet.Link{Index: veth.Index, MAC: attrs.HardwareAddr, Peer: true, PlainEgress: true})
	return link
}

func (l *podLink) setNeighbour(t testing.TB, mac net.HardwareAddr) {
	l.far = mac
	for _, gateway := range gateways {
		must(t, netlink.NeighSet(&netlink.Neigh{LinkIndex: l.Attrs().Index, IP: net.ParseIP(gateway), HardwareAddr: mac, State: netlink.NUD_PERMANENT}))
	}
}

// routed is the packet's frame as a router would send it out of the link.
func (l *podLink) routed(p packet) []byte {
	frame := slices.Concat(l.far, l.Attrs().HardwareAddr, p.frame()[12:])
	ip := frame[ethernetSize:]
	if p.from.Addr().Is6() {
		ip[7]--
		return frame
	}
	ip[8], ip[10], ip[11] = ip[8]-1, 0, 0
	be.PutUint16(ip[10:], internetChecksum(ip[:4*(ip[0]&0xf)]))
	return frame
}

func (g generator) podRoute(r *rig, protocol model.Protocol) route {
	family := model.Families()[g.IntN(2)]
	way := route{client: g.podAddrPort(family), frontend: g.addrPort(family), endpoint: g.podAddrPort(family)}
	r.serve(protocol, model.Relay, model.Frontend{Kind: model.ClusterIP, Addr: way.frontend}, way.endpoint)
	return way
}

func TestSegmentsTakeTheShortCut(t *testing.T) {
	r, g := newRig(t), newGenerator()
	link := r.addPodLink()
	r.openRelay()
	for range 200 {
		c := r.shakeHandsAt(g, g.podRoute(r, model.TCP), arriving)
		r.expectOutcome(c, contract.Taken)
		for range 10 {
			in, out := g.crossing(c.client, c.front, c.dialer, c.backend)
			r.expect("the client's segment", arriving, in.frame(), link.routed(out))
			in, out = g.crossing(c.backend, c.dialer, c.front, c.client)
			r.expect("the endpoint's segment", arriving, in.frame(), link.routed(out))
		}
	}
}

// handOffDatagrams returns a handed-off flow's way, and the source that its endpoint sees.
func (r *rig) handOffDatagrams(g generator) (route, netip.AddrPort) {
	way := g.podRoute(r, model.UDP)
	way.first = packet{protocol: model.UDP, from: way.client, to: way.frontend}
	r.pass(arriving, way.first.frame())
	found, err := r.kernel.Find(model.UDP, way.client, way.frontend)
	must(r.t, err)
	source, err := r.kernel.Connect(found.ID, way.endpoint)
	must(r.t, err)
	r.pass(arriving, way.first.between(way.endpoint, source).frame())
	r.expectOutcome(relayed{id: found.ID}, contract.Taken)
	return way, source
}

func TestDatagramsTakeTheShortCutIfTheyFit(t *testing.T) {
	r, g := newRig(t), newGenerator()
	link := r.addPodLink()
	r.openRelay()
	for range 200 {
		way, source := r.handOffDatagrams(g)
		p := way.first
		for range 5 {
			p.payload, p.unsummed, p.extension = g.bytes(g.IntN(1400)), g.IntN(4) == 0, g.IntN(3)/2
			r.expect("the client's datagram", arriving, p.frame(), link.routed(p.between(source, way.endpoint)))
			r.expect("the endpoint's datagram", arriving, p.between(way.endpoint, source).frame(), link.routed(p.between(way.frontend, way.client)))
		}
		p.payload = g.bytes(1500)
		r.expect("a datagram that the stack must fragment", arriving, p.frame(), p.between(source, way.endpoint).frame())
	}
}

func TestTheShortCutFollowsItsNeighbour(t *testing.T) {
	r, g := newRig(t), newGenerator()
	link := r.addPodLink()
	r.openRelay()
	way, source := r.handOffDatagrams(g)
	r.expect("before", arriving, way.first.frame(), link.routed(way.first.between(source, way.endpoint)))
	link.setNeighbour(t, net.HardwareAddr{2, 0, 0, 0, 0, 3})
	want := link.routed(way.first.between(source, way.endpoint))
	for deadline := time.Now().Add(10 * time.Second); !bytes.Equal(r.pass(arriving, way.first.frame()), want); {
		if time.Now().After(deadline) {
			t.Fatal("the flow keeps to the old neighbour")
		}
	}
}

func TestLinksThatShareASummaryKeepTheirFlags(t *testing.T) {
	r, g := newRig(t), newGenerator()
	// Taken for a link without Ethernet headers, the loopback device's frames would be unreadable.
	r.setLinks(hostnet.Link{Index: loopbackIndex + len(r.summaries.entries)})
	r.open(g.route(r, model.UDP, model.Direct))
}
