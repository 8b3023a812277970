package netlab

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Route is an entry of a routing table. With neither Via nor Link it is a black
// hole, which discards packets in silence.
type Route struct {
	To netip.Prefix
	// Via is the gateway. With Link set, it is taken to be on that link.
	Via  netip.Addr
	Link string
	// Table is the main table when 0.
	Table int
}

// Everywhere returns the destination of the default route in addr's family.
func Everywhere(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, 0).Masked() }

// Only returns the prefix that holds addr alone.
func Only(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// SetRoutes adds routes, replacing any to the same destinations.
func (ns *Namespace) SetRoutes(routes ...Route) error {
	for _, route := range routes {
		if err := ns.changeRoute(route, ns.netlink.RouteReplace); err != nil {
			return fmt.Errorf("set the route to %s in %s: %w", route.To, ns.name, err)
		}
	}
	return nil
}

// DeleteRoute removes a route that SetRoutes added.
func (ns *Namespace) DeleteRoute(route Route) error {
	if err := ns.changeRoute(route, ns.netlink.RouteDel); err != nil {
		return fmt.Errorf("delete the route to %s in %s: %w", route.To, ns.name, err)
	}
	return nil
}

func (ns *Namespace) changeRoute(route Route, apply func(*netlink.Route) error) error {
	request := &netlink.Route{Dst: ipNet(route.To), Gw: route.Via.AsSlice(), Table: route.Table}
	if route.Link != "" {
		link, err := ns.Link(route.Link)
		if err != nil {
			return err
		}
		request.LinkIndex = link.Attrs().Index
	}
	switch hasLink, hasGateway := route.Link != "", route.Via.IsValid(); {
	case hasLink && hasGateway:
		request.Flags = unix.RTNH_F_ONLINK
	case hasLink:
		request.Scope = netlink.SCOPE_LINK
	case !hasGateway:
		request.Type = unix.RTN_BLACKHOLE
	}
	return apply(request)
}

// AddAddresses gives a link addresses, each with the length of its subnet.
func (ns *Namespace) AddAddresses(name string, addresses ...netip.Prefix) error {
	for _, address := range addresses {
		err := ns.change(name, "add "+address.String()+" to", func(link netlink.Link) error {
			return ns.netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(address), Flags: unix.IFA_F_NODAD})
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// DeleteAddress takes an address from a link.
func (ns *Namespace) DeleteAddress(name string, address netip.Prefix) error {
	return ns.change(name, "delete "+address.String()+" from", func(link netlink.Link) error {
		return ns.netlink.AddrDel(link, &netlink.Addr{IPNet: ipNet(address)})
	})
}

// SetNeighbour fixes the MAC of an address on a link.
func (ns *Namespace) SetNeighbour(name string, addr netip.Addr, mac net.HardwareAddr) error {
	return ns.change(name, "set neighbour "+addr.String()+" on", func(link netlink.Link) error {
		return ns.netlink.NeighSet(&netlink.Neigh{
			LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: addr.AsSlice(), HardwareAddr: mac,
		})
	})
}

// ForgetNeighbours deletes the MACs that the namespace has learnt.
func (ns *Namespace) ForgetNeighbours() error {
	neighbours, err := ns.netlink.NeighList(0, netlink.FAMILY_ALL)
	for _, neighbour := range neighbours {
		if err == nil && neighbour.State&(netlink.NUD_PERMANENT|netlink.NUD_NOARP) == 0 {
			err = ns.netlink.NeighDel(&neighbour)
		}
	}
	return err
}

// Forward makes the namespace a router for both families.
func (ns *Namespace) Forward() error {
	return ns.SetSysctls("net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1")
}

func ipNet(prefix netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}
