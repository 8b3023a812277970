package hostnet

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// inventory is the node's network as last read.
type inventory struct {
	devices map[int]*device
	// addresses are sorted by link, and within a link as the kernel lists them.
	addresses []address
	// defaults holds the main table's default routes, and networks its other routes except host and link-local routes.
	// sluice's own are in neither.
	defaults, networks []path
	qdiscs             map[int]queueing
	ipsec, ipv6        bool
	bridgeNetfilter    [2]bool
	establishedTimeout time.Duration
}

type address struct {
	addr netip.Addr
	link int
	// source is true when the address may be the source of a connection.
	source bool
	// fading is true for a deprecated or temporary address.
	fading bool
}

// path is one next hop of a route.
type path struct {
	to      netip.Prefix
	link    int
	gateway bool
}

// queueing sums up a link's qdiscs.
type queueing struct {
	// classifier is "clsact", "ingress" or empty.
	classifier string
	shaped     bool
}

// touchesRelay reports whether c names RelayLink.
func (v *inventory) touchesRelay(c changes) bool {
	for index := range c.links {
		if d := v.devices[index]; d != nil && d.isRelay() {
			return true
		}
	}
	return false
}

// widen adds the changes that c implies but that netlink does not report: the kernel deletes IPv4 routes without an
// event when their link goes down or loses its address.
func (v *inventory) widen(c changes) changes {
	onChangedLink := func(p path) bool { return c.links[p.link] }
	c.routes = c.routes || slices.ContainsFunc(v.defaults, onChangedLink) || slices.ContainsFunc(v.networks, onChangedLink)
	c.routing = c.routing || c.routes
	return c
}

func (v *inventory) refresh(k *kernel, c changes) error {
	for _, part := range []struct {
		stale bool
		read  func(*kernel) error
	}{
		{c.all, v.readLinks},
		{!c.all, func(k *kernel) error { return v.rereadLinks(k, c.links) }},
		{c.all || c.addresses, v.readAddresses},
		{c.all || c.routes, v.readRoutes},
		{c.all || c.qdiscs, v.readQdiscs},
		{c.all || c.ipsec, v.readIPsec},
	} {
		if !part.stale {
			continue
		}
		if err := part.read(k); err != nil {
			return err
		}
	}
	return nil
}

func (v *inventory) readLinks(k *kernel) error {
	links, err := nlquery.Dump("links", k.LinkList)
	if err != nil {
		return err
	}
	v.devices = make(map[int]*device, len(links))
	for _, link := range links {
		v.devices[link.Attrs().Index] = newDevice(link)
	}
	return nil
}

func (v *inventory) rereadLinks(k *kernel, indexes map[int]bool) error {
	for index := range indexes {
		if index <= 0 || index > maxLinkIndex { // the event was for a shared tc block, which has no ifindex
			continue
		}
		switch link, err := k.LinkByIndex(index); {
		case nlquery.IsGone(err):
			delete(v.devices, index)
			delete(v.qdiscs, index)
		case err != nil:
			return fmt.Errorf("read link %d: %w", index, err)
		default:
			v.devices[index] = newDevice(link)
		}
	}
	return nil
}

func (v *inventory) readAddresses(k *kernel) error {
	listed, err := nlquery.Dump("addresses", func() ([]netlink.Addr, error) { return k.AddrList(nil, netlink.FAMILY_ALL) })
	if err != nil {
		return err
	}
	v.addresses = v.addresses[:0]
	for _, a := range listed {
		addr := toAddr(a.IP)
		if addr == format1Address || addr.Is6() && addr.IsLinkLocalUnicast() {
			continue
		}
		v.addresses = append(v.addresses, address{
			addr: addr, link: a.LinkIndex,
			source: a.Scope < unix.RT_SCOPE_LINK && a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == 0,
			// IPv4's secondary flag is the same bit as IPv6's temporary flag.
			fading: a.Flags&(unix.IFA_F_DEPRECATED|unix.IFA_F_TEMPORARY) != 0,
		})
	}
	slices.SortStableFunc(v.addresses, func(a, b address) int { return cmp.Compare(a.link, b.link) })
	return nil
}

func (v *inventory) readRoutes(k *kernel) error {
	v.defaults, v.networks = nil, nil
	for _, family := range families(v.ipv6) {
		routes, err := k.routes(family, &netlink.Route{Table: unix.RT_TABLE_MAIN}, netlink.RT_FILTER_TABLE)
		if err != nil {
			return err
		}
		for i := range routes {
			for _, p := range pathsOf(&routes[i]) {
				if p.to.Bits() == 0 {
					v.defaults = append(v.defaults, p)
				} else if !p.to.IsSingleIP() && !p.to.Addr().IsLinkLocalUnicast() {
					v.networks = append(v.networks, p)
				}
			}
		}
	}
	return nil
}

func pathsOf(route *netlink.Route) []path {
	if route.Type != unix.RTN_UNICAST || route.Protocol == RouteProtocol {
		return nil
	}
	to := toPrefix(route.Dst)
	if len(route.MultiPath) == 0 {
		return []path{{to: to, link: route.LinkIndex, gateway: route.Gw != nil || route.Via != nil}}
	}
	var paths []path
	for _, hop := range route.MultiPath {
		paths = append(paths, path{to: to, link: hop.LinkIndex, gateway: hop.Gw != nil || hop.Via != nil})
	}
	return paths
}

func (v *inventory) readQdiscs(k *kernel) error {
	qdiscs, err := nlquery.Dump("qdiscs", func() ([]netlink.Qdisc, error) { return k.QdiscList(nil) })
	if err != nil {
		return err
	}
	v.qdiscs = map[int]queueing{}
	for _, qdisc := range qdiscs {
		index := qdisc.Attrs().LinkIndex
		q := v.qdiscs[index]
		switch kind := qdisc.Type(); kind {
		case "clsact", "ingress":
			q.classifier = kind
		case "noqueue", "noop", "mq", "pfifo_fast", "pfifo", "bfifo", "fq_codel": // these limit no rate
		default:
			q.shaped = true
		}
		v.qdiscs[index] = q
	}
	return nil
}

func (v *inventory) readIPsec(*kernel) (err error) {
	v.ipsec, err = IPsecCoversFlows()
	return err
}

// readSettings reads the sysctls, whose changes netlink does not report.
func (v *inventory) readSettings() {
	v.ipv6 = hasIPv6()
	for i, name := range [...]string{"bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"} {
		value, err := Sysctl(name) // the file exists only while br_netfilter is loaded
		v.bridgeNetfilter[i] = err == nil && value != "0"
	}
	// If it cannot be read, the last value stands.
	value, _ := Sysctl("netfilter/nf_conntrack_tcp_timeout_established")
	if seconds, err := strconv.Atoi(value); err == nil {
		v.establishedTimeout = time.Duration(seconds) * time.Second
	}
}

func families(withIPv6 bool) []model.Family {
	if withIPv6 {
		return []model.Family{model.IPv4, model.IPv6}
	}
	return []model.Family{model.IPv4}
}
