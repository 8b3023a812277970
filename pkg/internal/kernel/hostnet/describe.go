package hostnet

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
)

// describe derives the State from the inventory and the node's primary addresses.
func (v *inventory) describe(nodeIPs []netip.Addr) *State {
	state := &State{IPsec: v.ipsec}
	if link, peer := v.turn(); link != nil && peer != nil {
		state.Turn = Turn{Index: link.Index, PeerIndex: peer.Index, MAC: link.HardwareAddr}
	}
	for _, a := range v.addresses {
		if d := v.devices[a.link]; d != nil {
			state.Addresses = append(state.Addresses, Address{Addr: a.addr, Link: d.Name})
		}
	}
	uplinks := v.uplinks(nodeIPs)
	sources4, sources6 := v.sources(model.IPv4, nodeIPs), v.sources(model.IPv6, nodeIPs)
	for _, index := range slices.Sorted(maps.Keys(v.devices)) {
		d := v.devices[index]
		if !v.serves(d) {
			continue
		}
		link := v.describeLink(d)
		link.Pod = d.mayLeadToPod() && !d.isTurn() && !uplinks[index]
		routed := index
		if link.Bridge != nil {
			routed = link.Bridge.Index
		}
		link.Source4, link.Source6 = sources4.of(index, routed).addr, sources6.of(index, routed).addr
		state.Links = append(state.Links, link)
	}
	return state
}

func (v *inventory) describeLink(d *device) Link {
	link := Link{Index: d.Index, Name: d.Name, MTU: d.MTU, Peer: d.hasRemotePeer()}
	if d.isEthernet() {
		link.MAC = d.HardwareAddr
	}
	link.PlainIngress, link.PlainEgress = v.plain(d)
	if bridge := v.bridgeOf(d); bridge != nil {
		link.Bridge = &Bridge{Index: bridge.Index, Name: bridge.Name, MAC: bridge.HardwareAddr}
		in, out := v.plain(bridge)
		link.PlainIngress, link.PlainEgress = link.PlainIngress && in, link.PlainEgress && out
	}
	return link
}

// plain reports for each direction whether nothing but sluice sees d's packets in tc.
func (v *inventory) plain(d *device) (in, out bool) {
	return !d.hooks[ingress].shared(), !d.hooks[egress].shared() && !v.qdiscs[d.Index].shaped
}

// uplinks returns the links that lead away from the node, whatever their kind.
// Any address will not do as a sign: CNIs put gateway addresses on pods' links.
func (v *inventory) uplinks(nodeIPs []netip.Addr) map[int]bool {
	uplinks := map[int]bool{}
	for _, p := range v.defaults {
		uplinks[p.link] = uplinks[p.link] || p.gateway
	}
	for _, a := range v.addresses {
		uplinks[a.link] = uplinks[a.link] || slices.Contains(nodeIPs, a.addr)
	}
	return uplinks
}

// sources holds the addresses of one family that the node speaks from.
type sources struct {
	byLink map[int]address
	// fallback is for links that have none.
	fallback address
}

// of returns the source of the first of links that has one.
func (s sources) of(links ...int) address {
	for _, link := range links {
		if a, ok := s.byLink[link]; ok {
			return a
		}
	}
	return s.fallback
}

func (v *inventory) sources(family model.Family, nodeIPs []netip.Addr) sources {
	s := sources{byLink: map[int]address{}}
	best := 0
	for _, a := range v.addresses {
		if !a.source || model.FamilyOf(a.addr) != family {
			continue
		}
		// The kernel lists a link's newest IPv6 address first, and that may be a floating one.
		preferred := family == model.IPv6 && slices.Contains(nodeIPs, a.addr)
		if first, ok := s.byLink[a.link]; !ok || (first.fading || preferred) && !a.fading {
			s.byLink[a.link] = a
		}
		if merit := v.merit(a, nodeIPs); merit > best {
			s.fallback, best = a, merit
		}
	}
	return s
}

// merit ranks an address by how likely a reply to it is to find this node.
func (v *inventory) merit(a address, nodeIPs []netip.Addr) int {
	d := v.devices[a.link]
	switch {
	case slices.Contains(nodeIPs, a.addr):
		return 4
	case d == nil || a.addr.IsLinkLocalUnicast():
		return 0
	case a.fading || d.kind == "dummy" || d.Index == loopbackIndex: // often an address that every node holds
		return 1
	case slices.ContainsFunc(v.defaults, func(p path) bool { return p.link == a.link }):
		return 3
	}
	return 2
}
