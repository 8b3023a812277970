package hostnet

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

const (
	// RouteProtocol tells sluice's routes from all others, in every release.
	RouteProtocol = 115
	// routeMetric is so high that anyone else's route to the same prefix wins.
	routeMetric = 1 << 30
)

// route is a route of the main table without its destination, in a form that can be compared.
type route struct {
	link   int
	source netip.Addr
}

func (r route) toNetlink(to netip.Prefix) *netlink.Route {
	return &netlink.Route{
		Protocol: RouteProtocol, Table: unix.RT_TABLE_MAIN, Priority: routeMetric, Scope: netlink.SCOPE_LINK,
		Dst: toIPNet(to), LinkIndex: r.link, Src: r.source.AsSlice(),
	}
}

// keepRoutes looks after sluice's routes in the main table. Unless disturbed is set,
// it trusts the kernel to hold what the last pass left.
func (k *keeper) keepRoutes(disturbed bool) error {
	want, complete := k.clientRoutes()
	if !disturbed && complete == k.routesComplete && maps.Equal(want, k.routes) {
		return nil
	}
	var listed []netlink.Route
	for _, family := range families(k.seen.ipv6) {
		routes, err := k.kernel.ourRoutes(family)
		if err != nil {
			return err
		}
		listed = append(listed, routes...)
	}
	// Those of the local table are the markers of package nftables, and stay as they are.
	have, stale := map[netip.Prefix]route{}, []*netlink.Route{}
	for i, n := range listed {
		to := toPrefix(n.Dst)
		if isFormat1Route(n) && !k.format1Ended {
			// Add no route for a prefix that format 1 still routes. Its flows must keep leaving by its veth, and its
			// route lets new connections reach OUTPUT just as well.
			delete(want, to)
		}
		if n.Table == unix.RT_TABLE_MAIN {
			have[to] = route{link: n.LinkIndex, source: toAddr(n.Src)}
			stale = append(stale, &listed[i])
		}
	}
	errs := []error{k.setRoutes(want, have)}
	for _, n := range stale {
		// An earlier daemon's routes stay until all frontends are known.
		if _, wanted := want[toPrefix(n.Dst)]; !wanted && complete {
			errs = append(errs, k.kernel.deleteRoute(n))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	k.routes, k.routesComplete = want, complete
	return nil
}

func (k *keeper) setRoutes(want, have map[netip.Prefix]route) error {
	for to, r := range want {
		if have[to] == r {
			continue
		}
		if err := k.kernel.RouteReplace(r.toNetlink(to)); err != nil {
			return fmt.Errorf("add the route to %s: %w", to, err)
		}
		if k.routes[to] == r {
			k.corrected(PartRoute, "route to "+to.String())
		}
	}
	return nil
}

// routesUse reports whether one of sluice's routes leads out of one of links.
func (k *keeper) routesUse(links map[int]bool) bool {
	for _, r := range k.routes {
		if links[r.link] {
			return true
		}
	}
	return false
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

// deleteRoutes deletes those of sluice's routes that are chosen. It carries on past a failure.
func (k *kernel) deleteRoutes(family model.Family, chosen func(netlink.Route) bool) error {
	routes, err := k.ourRoutes(family)
	errs := []error{err}
	for i := range routes {
		if chosen(routes[i]) {
			errs = append(errs, k.deleteRoute(&routes[i]))
		}
	}
	return errors.Join(errs...)
}

func (k *kernel) deleteRoute(n *netlink.Route) error {
	n.Flags = 0 // a dump sets flags such as RTNH_F_LINKDOWN, which the kernel rejects in a request
	err := k.RouteDel(n)
	if err != nil && !errors.Is(err, unix.ESRCH) && !nlquery.IsGone(err) {
		return fmt.Errorf("delete the route to %s in table %d: %w", n.Dst, n.Table, err)
	}
	return nil
}
