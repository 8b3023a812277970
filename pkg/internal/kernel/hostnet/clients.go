package hostnet

import (
	"net/netip"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
)

const (
	// maxOnLinkRules bounds the rules for frontends on the node's own networks,
	// because every route lookup walks through them.
	maxOnLinkRules = 256
	// commonMTU is assumed for a source address that no real link holds.
	commonMTU = 1500
	// maxRouteMTU is the most that the kernel stores for a route.
	maxRouteMTU = 65520
)

// clientRoutes works out the routes that the node's own clients need.
//
// eBPF meets their packets at tc egress, which a packet reaches only if it has a
// route and its next hop answers. As a rule the default route sees to that, and
// nothing is added. The two exceptions are routed out of TurnLink, which asks
// for no neighbour:
//
//   - With no default route, a rule after all others leads to routes for the
//     Service ranges and the frontends outside them.
//   - A frontend on one of the node's own networks may have no owner to answer
//     ARP. An early rule picks out exactly its address, protocol and port.
type clientRoutes struct {
	seen    *inventory
	want    routing
	table   int
	turn    int
	sources map[model.Family]sources
	routed  map[model.Family]bool
	local   map[netip.Addr]bool
	onLink  []target
}

// addClientRoutes adds to want, and reports whether it knew every frontend.
func (k *keeper) addClientRoutes(want routing) (complete bool) {
	turn, _ := k.seen.turn()
	if turn == nil {
		return false
	}
	c := clientRoutes{
		seen: &k.seen, want: want, table: k.host.options.Table + 1, turn: turn.Index,
		sources: map[model.Family]sources{}, routed: map[model.Family]bool{}, local: map[netip.Addr]bool{},
	}
	for _, family := range k.seen.families() {
		c.sources[family] = k.seen.sources(family, k.host.demand.nodeIPs())
	}
	for _, p := range k.seen.defaults {
		c.routed[model.FamilyOf(p.to.Addr())] = true
	}
	for _, a := range k.seen.addresses {
		c.local[a.addr] = true
	}
	complete = k.host.demand.visit(c.consider)
	if left := c.addOnLink(); left != k.leftOnLink {
		if k.leftOnLink = left; left > 0 {
			k.host.options.Log.Warn("Too many frontends lie on the node's own networks: its own clients reach the rest only if a neighbour answers for the address",
				"limit", maxOnLinkRules, "rest", left)
		}
	}
	return complete
}

func (c *clientRoutes) consider(t target) {
	family := model.FamilyOf(t.to.Addr())
	sources, present := c.sources[family]
	switch {
	case !present, t.to.IsSingleIP() && c.local[t.to.Addr()]:
	case c.neighbourLink(t.to) != 0:
		c.onLink = append(c.onLink, t)
	case !c.routed[family]:
		c.want.rules[rule{family: family, priority: priorityLastResort, fromNode: true, table: c.table}] = true
		c.addRoute(t.to, sources.fallback)
	}
}

// addOnLink returns the number of targets that were over the limit.
func (c *clientRoutes) addOnLink() (left int) {
	slices.SortFunc(c.onLink, target.compare)
	targets := slices.Compact(c.onLink)
	for _, t := range targets[:min(len(targets), maxOnLinkRules)] {
		family := model.FamilyOf(t.to.Addr())
		c.want.rules[rule{family: family, priority: priorityOnLink, fromNode: true, target: t, table: c.table}] = true
		c.addRoute(t.to, c.sources[family].of(c.neighbourLink(t.to)))
	}
	return max(len(targets)-maxOnLinkRules, 0)
}

// neighbourLink returns the link on which the node would ask for the owner of an
// address in to, or 0.
func (c *clientRoutes) neighbourLink(to netip.Prefix) int {
	link, longest := 0, -1
	for _, p := range c.seen.connected {
		if p.to.Bits() > longest && p.to.Bits() <= to.Bits() && p.to.Contains(to.Addr()) {
			link, longest = p.link, p.to.Bits()
		}
	}
	if d := c.seen.devices[link]; d == nil || !d.resolvesNeighbours() {
		return 0
	}
	return link
}

// addRoute gives clients the source and MTU of a real link, not those of TurnLink.
func (c *clientRoutes) addRoute(to netip.Prefix, source address) {
	mtu := commonMTU
	if d := c.seen.devices[source.link]; d != nil && d.Index != loopbackIndex {
		mtu = min(d.MTU, maxRouteMTU)
	}
	c.want.routes[routeKey{c.table, to}] = route{link: c.turn, source: source.addr, mtu: mtu}
}
