package hostnet

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

type routeKey struct {
	table int
	to    netip.Prefix
}

func (key routeKey) String() string { return fmt.Sprintf("route to %s in table %d", key.to, key.table) }

// route is the rest of a route, in a form that can be compared.
type route struct {
	local  bool
	link   int
	source netip.Addr
	mtu    int
}

func (r route) toNetlink(key routeKey) *netlink.Route {
	n := &netlink.Route{
		Protocol: RouteProtocol, Table: key.table, Dst: toIPNet(key.to),
		Type: unix.RTN_UNICAST, Scope: netlink.SCOPE_LINK, LinkIndex: r.link, Src: r.source.AsSlice(), MTU: r.mtu,
	}
	if r.local {
		n.Type, n.Scope = unix.RTN_LOCAL, netlink.SCOPE_HOST
	}
	return n
}

func routeOf(n *netlink.Route) (routeKey, route) {
	return routeKey{n.Table, toPrefix(n.Dst)},
		route{local: n.Type == unix.RTN_LOCAL, link: n.LinkIndex, source: toAddr(n.Src), mtu: n.MTU}
}

func (k *kernel) routes(family model.Family, filter *netlink.Route, fields uint64) ([]netlink.Route, error) {
	routes, err := nlquery.Dump("routes", func() ([]netlink.Route, error) {
		return k.strict.RouteListFiltered(nlquery.AddressFamily(family), filter, fields)
	})
	if errors.Is(err, unix.ENOENT) { // the table has never held a route
		return nil, nil
	}
	return routes, err
}

// ourRoutes lists the routes of any release of sluice, in any table.
func (k *kernel) ourRoutes(family model.Family) ([]netlink.Route, error) {
	return k.routes(family, &netlink.Route{Protocol: RouteProtocol}, netlink.RT_FILTER_PROTOCOL|netlink.RT_FILTER_TABLE)
}

func (k *kernel) deleteRoute(n *netlink.Route) error {
	n.Flags = 0 // a listed route's flags describe its link, and a request may not have them
	if err := k.RouteDel(n); err != nil && !errors.Is(err, unix.ESRCH) && !nlquery.IsGone(err) {
		key, _ := routeOf(n)
		return fmt.Errorf("delete %s: %w", key, err)
	}
	return nil
}

// keepRoutes sets the routes of a family, then deletes those that are not wanted
// and not in the table spared.
func (k *keeper) keepRoutes(family model.Family, want map[routeKey]route, spared int) error {
	listed, err := k.kernel.ourRoutes(family)
	if err != nil {
		return err
	}
	have := make(map[routeKey]route, len(listed))
	for i := range listed {
		key, r := routeOf(&listed[i])
		have[key] = r
	}
	for key, r := range want {
		current, present := have[key]
		if model.FamilyOf(key.to.Addr()) != family || current == r {
			continue
		}
		// Only what is or was sluice's own may be overwritten.
		previous, known := k.routing.routes[key]
		if err := k.kernel.setRoute(key, r, present || known); err != nil {
			return err
		}
		if previous == r {
			k.corrected(PartRoute, key.String())
		}
	}
	for i := range listed {
		key, _ := routeOf(&listed[i])
		if _, wanted := want[key]; wanted || key.table == spared {
			continue
		}
		if err := k.kernel.deleteRoute(&listed[i]); err != nil {
			return err
		}
	}
	return nil
}

func (k *kernel) setRoute(key routeKey, r route, replace bool) error {
	set := k.RouteAdd
	if replace {
		set = k.RouteReplace
	}
	switch err := set(r.toNetlink(key)); {
	case errors.Is(err, unix.EEXIST):
		return fmt.Errorf("add %s: %w (something else uses the table: choose another with --route-table)", key, err)
	case errors.Is(err, unix.ENETDOWN) && r.local:
		return fmt.Errorf("add %s: %w (run `ip link set lo up`)", key, err)
	case err != nil:
		return fmt.Errorf("add %s: %w", key, err)
	}
	return nil
}
