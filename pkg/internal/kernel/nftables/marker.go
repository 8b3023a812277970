package nftables

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

const (
	// routeProtocol tells sluice's routes from all others, in every release.
	routeProtocol = 115
	loopbackIndex = 1
)

// marker is the route that lets the table act on the packets of one family.
//
// The first release of sluice knows nothing of the table, but deletes any route with routeProtocol that it did not
// make. So a rollback to it switches the table off, even after a crash. The route is for an address that no real packet
// has, and gives that address a route type, broadcast or prohibit, that the rules test with the fib expression. It is
// in the local table, which the kernel consults before any other routing rule.
type marker struct {
	addr netip.Addr
	kind int
}

func markerOf(family model.Family) marker {
	if family == model.IPv4 {
		return marker{netip.MustParseAddr("127.255.255.253"), unix.RTN_BROADCAST}
	}
	return marker{netip.MustParseAddr("100::51ce"), unix.RTN_PROHIBIT} // RFC 6666 reserves 100::/64 for discarding.
}

func (m marker) route() *netlink.Route {
	bits := m.addr.BitLen()
	route := &netlink.Route{
		Protocol: routeProtocol, Table: unix.RT_TABLE_LOCAL, Type: m.kind, LinkIndex: loopbackIndex,
		Dst: &net.IPNet{IP: m.addr.AsSlice(), Mask: net.CIDRMask(bits, bits)},
	}
	if m.addr.Is4() {
		route.Scope = netlink.SCOPE_LINK
	}
	return route
}

// present looks up the route to the marker's address, as the table's rules do. Unlike a dump, that is cheap however
// many routes there are. A lookup that hits a prohibit route fails with EACCES.
func (m marker) present(routes *netlink.Handle) bool {
	found, err := routes.RouteGet(m.addr.AsSlice())
	if m.kind == unix.RTN_PROHIBIT {
		return errors.Is(err, unix.EACCES)
	}
	return err == nil && len(found) > 0 && found[0].Type == m.kind
}

// lacksFamily reports whether err comes from a kernel without IPv6.
func lacksFamily(err error) bool {
	return errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT)
}

// addMarkers adds the markers that are missing, and reports whether there were any.
func addMarkers(routes *netlink.Handle) (added bool, err error) {
	for _, family := range model.Families() {
		m := markerOf(family)
		if m.present(routes) {
			continue
		}
		switch failure := routes.RouteReplace(m.route()); {
		case failure == nil:
			added = true
		case errors.Is(failure, unix.ENETDOWN):
			failure = fmt.Errorf("add the marker route to %s: %w (run `ip link set lo up`)", m.addr, failure)
			err = errors.Join(err, failure)
		case family == model.IPv4 || !lacksFamily(failure):
			err = errors.Join(err, fmt.Errorf("add the marker route to %s: %w", m.addr, failure))
		}
	}
	return added, err
}

func removeMarkers(routes *netlink.Handle) (err error) {
	for _, family := range model.Families() {
		m := markerOf(family)
		failure := routes.RouteDel(m.route())
		if failure != nil && !errors.Is(failure, unix.ESRCH) && !lacksFamily(failure) {
			err = errors.Join(err, fmt.Errorf("delete the marker route to %s: %w", m.addr, failure))
		}
	}
	return err
}

func anyMarker(routes *netlink.Handle) bool {
	return markerOf(model.IPv4).present(routes) || markerOf(model.IPv6).present(routes)
}
