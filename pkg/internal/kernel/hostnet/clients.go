package hostnet

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
)

// clientRoutes works out the routes that the node's own clients need, and reports
// whether it knew every frontend.
//
// connect() looks up a route before netfilter translates the address, and takes the source address from that route.
// Usually the default route serves, and nothing is added. Without one, each Service range and each frontend outside
// them gets a route, unless it has one already. The kernel routes the packet again after the DNAT, so the link that
// such a route names carries no Service traffic.
func (k *keeper) clientRoutes() (want map[netip.Prefix]route, complete bool) {
	ways := map[model.Family]route{}
	for _, family := range families(k.seen.ipv6) {
		way, found := k.seen.clientRoute(family, k.host.demand.nodeIPs())
		if found && !k.seen.hasDefaultRoute(family) {
			ways[family] = way
		}
	}
	want = map[netip.Prefix]route{}
	if len(ways) == 0 {
		return want, k.host.demand.isComplete()
	}
	routed := k.seen.routedPrefixes()
	complete = k.host.demand.visit(func(to netip.Prefix) {
		way, needed := ways[model.FamilyOf(to.Addr())]
		if needed && !covers(routed, to) {
			want[to] = way
		}
	})
	return want, complete
}

func (v *inventory) hasDefaultRoute(family model.Family) bool {
	return slices.ContainsFunc(v.defaults, func(p path) bool { return model.FamilyOf(p.to.Addr()) == family })
}

// routedPrefixes returns what the node can reach without sluice's routes.
func (v *inventory) routedPrefixes() map[netip.Prefix]bool {
	routed := map[netip.Prefix]bool{}
	for _, p := range v.networks {
		routed[p.to] = true
	}
	for _, a := range v.addresses {
		routed[netip.PrefixFrom(a.addr, a.addr.BitLen())] = true
	}
	return routed
}

// covers reports whether one of prefixes holds all of to.
func covers(prefixes map[netip.Prefix]bool, to netip.Prefix) bool {
	for bits := range to.Bits() + 1 {
		if prefixes[netip.PrefixFrom(to.Addr(), bits).Masked()] {
			return true
		}
	}
	return false
}

// clientRoute chooses the source address for a family's routes, and a link that can carry them.
func (v *inventory) clientRoute(family model.Family, nodeIPs []netip.Addr) (way route, found bool) {
	best := 0
	for _, a := range v.addresses {
		merit := v.merit(a, nodeIPs)
		if a.source && model.FamilyOf(a.addr) == family && merit > best {
			way, best = route{link: a.link, source: a.addr}, merit
		}
	}
	if best == 0 {
		return route{}, false
	}
	candidates := append([]int{way.link}, slices.Sorted(maps.Keys(v.devices))...)
	for _, index := range candidates {
		if v.devices[index].carriesRoutes() {
			return route{link: index, source: way.source}, true
		}
	}
	// Fall back to loopback for IPv4 only. The kernel turns an IPv6 route out of loopback into a reject route.
	return route{link: loopbackIndex, source: way.source}, family == model.IPv4
}

// merit ranks an address by how likely a reply to it is to find this node.
func (v *inventory) merit(a address, nodeIPs []netip.Addr) int {
	d := v.devices[a.link]
	switch {
	case slices.Contains(nodeIPs, a.addr):
		return 3
	case d == nil || a.addr.IsLinkLocalUnicast():
		return 0
	case a.fading || d.kind == "dummy" || d.isLoopback(): // often an address that every node holds
		return 1
	}
	return 2
}
