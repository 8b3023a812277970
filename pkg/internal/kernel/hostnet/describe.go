package hostnet

import (
	"maps"
	"net"
	"net/netip"
	"slices"
)

// describe derives the State from the inventory and the node's primary addresses.
func (v *inventory) describe(nodeIPs []netip.Addr) *State {
	state := &State{IPsec: v.ipsec, BridgeNetfilter: v.bridgeNetfilter, EstablishedTimeout: v.establishedTimeout}
	for _, a := range v.addresses {
		if d := v.devices[a.link]; d != nil {
			state.Addresses = append(state.Addresses, Address{Addr: a.addr, Link: d.Name})
		}
	}
	uplinks := v.uplinks(nodeIPs)
	for _, index := range slices.Sorted(maps.Keys(v.devices)) {
		d := v.devices[index]
		if d.isRelay() {
			state.RelayIndex = index
		}
		if !v.serves(d) {
			continue
		}
		link := v.describeLink(d)
		link.Pod = d.mayLeadToPod() && !uplinks[index]
		state.Links = append(state.Links, link)
	}
	return state
}

func (v *inventory) describeLink(d *device) Link {
	link := Link{Index: d.Index, Name: d.Name, Loopback: d.isLoopback(), Peer: d.hasRemotePeer()}
	if d.isEthernet() {
		link.MAC = d.HardwareAddr
	}
	if d.isLoopback() {
		link.MAC = net.HardwareAddr{0, 0, 0, 0, 0, 0}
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
// Those are the links with a default gateway or a node IP. Other addresses prove nothing, since CNIs put gateway
// addresses on pods' links.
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
