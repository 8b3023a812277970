package hostnet

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/nlquery"
)

// deliveryTable is the routing table that makes the relay's namespace deliver every packet from InnerLink locally,
// whatever its destination. It is also the priority of the rule that selects that table.
const deliveryTable = 100

type setting struct{ name, value string }

var insideSettings = []setting{
	// The relay must accept packets with any source and destination. A new namespace inherits the node's IPv4 settings,
	// which may filter them.
	{"ipv4/conf/all/rp_filter", "0"},
	{"ipv4/conf/" + InnerLink + "/rp_filter", "0"},
	{"ipv4/conf/" + InnerLink + "/accept_local", "1"},
	{"ipv4/conf/" + InnerLink + "/route_localnet", "1"},
	{"ipv4/conf/all/log_martians", "0"},
	{"ipv4/conf/" + InnerLink + "/log_martians", "0"},
	// A socket in TIME_WAIT would keep a client's next connection from using its tuple.
	{"ipv4/tcp_max_tw_buckets", "0"},
	// Cache no TCP metrics by peer address: what one connection measures need not hold for the next.
	{"ipv4/tcp_no_metrics_save", "1"},
	{"ipv4/tcp_ecn", "0"},
	// A connection whose reader has stalled holds under half a MiB. What is in flight to a distant peer is not limited.
	{"ipv4/tcp_rmem", "4096\t131072\t327680"},
	{"ipv4/tcp_notsent_lowat", "65536"},
}

var insideSettings6 = []setting{
	{"ipv6/conf/all/forwarding", "0"},
	{"ipv6/conf/" + InnerLink + "/accept_dad", "0"},
	{"ipv6/conf/" + InnerLink + "/accept_ra", "0"},
	{"ipv6/conf/" + InnerLink + "/disable_ipv6", "0"},
	{"ipv6/conf/lo/disable_ipv6", "0"},
}

// copiedSettings are copied from the node, so that the relay's sockets follow the administrator's TCP tuning.
var copiedSettings = []string{"ipv4/tcp_wmem", "ipv4/tcp_congestion_control"}

// gateways belong to no host, and are never resolved because ARP is off. A route with
// no gateway would make a neighbour entry for each peer, in a table that has a small
// limit and that all namespaces share.
var gateways = map[model.Family]netip.Addr{
	model.IPv4: netip.MustParseAddr("169.254.0.1"),
	model.IPv6: netip.MustParseAddr("fe80::1"),
}

// inside is the relay's network namespace.
type inside struct {
	*namespace
	kernel *kernel
}

func openInside(fd int) (*inside, error) {
	ns, err := copyNamespace(fd)
	if err != nil {
		return nil, err
	}
	in := &inside{namespace: ns}
	err = ns.do(func() (err error) {
		in.kernel, err = openKernel()
		return err
	})
	if err != nil {
		return nil, errors.Join(err, ns.Close())
	}
	return in, nil
}

func (in *inside) close() {
	in.kernel.close()
	_ = in.Close()
}

// configure makes the namespace deliver all that arrives on inner, and send all else out of it.
func (in *inside) configure(inner netlink.Link) (changed bool, err error) {
	for _, step := range []func(netlink.Link) (bool, error){
		in.keepSettings, in.raiseLoopback, in.keepMAC, in.kernel.raise, in.keepRouting,
	} {
		corrected, err := step(inner)
		if err != nil {
			return false, err
		}
		changed = changed || corrected
	}
	return changed, nil
}

// keepSettings writes the namespace's sysctls. A change to copiedSettings is no repair, and so does not count as
// changed.
func (in *inside) keepSettings(netlink.Link) (changed bool, err error) {
	fixed := insideSettings
	if KernelHasIPv6() {
		fixed = slices.Concat(fixed, insideSettings6)
	}
	var copied []setting
	for _, name := range copiedSettings {
		value, err := Sysctl(name)
		if err != nil {
			return false, err
		}
		copied = append(copied, setting{name, value})
	}
	err = in.do(func() (err error) {
		if _, err = setSysctls(copied); err != nil {
			return err
		}
		changed, err = setSysctls(fixed)
		return err
	})
	return changed, err
}

func (in *inside) raiseLoopback(netlink.Link) (changed bool, err error) {
	lo, err := in.kernel.LinkByIndex(loopbackIndex)
	if err != nil || lo.Attrs().RawFlags&unix.IFF_UP != 0 {
		return false, err
	}
	return true, in.kernel.LinkSetUp(lo)
}

func (in *inside) keepMAC(inner netlink.Link) (changed bool, err error) {
	if bytes.Equal(inner.Attrs().HardwareAddr, innerMAC) {
		return false, nil
	}
	return true, in.kernel.LinkSetHardwareAddr(inner, innerMAC)
}

// keepRouting adds each rule and route, and takes EEXIST to mean that it was in place.
func (in *inside) keepRouting(inner netlink.Link) (changed bool, err error) {
	for _, family := range families(KernelHasIPv6()) {
		everywhere := toIPNet(netip.PrefixFrom(family.Unspecified(), 0))
		deliver := &netlink.Route{
			Table: deliveryTable, Dst: everywhere, Type: unix.RTN_LOCAL, Scope: netlink.SCOPE_HOST,
			LinkIndex: loopbackIndex,
		}
		send := &netlink.Route{
			Dst: everywhere, Gw: gateways[family].AsSlice(), Flags: unix.RTNH_F_ONLINK, LinkIndex: inner.Attrs().Index,
		}
		rule := netlink.NewRule()
		rule.Family, rule.IifName = nlquery.AddressFamily(family), InnerLink
		rule.Priority, rule.Table = deliveryTable, deliveryTable

		outcomes := []error{in.kernel.RouteAdd(deliver), in.kernel.RouteAdd(send), in.kernel.RuleAdd(rule)}
		for _, err := range outcomes {
			if err != nil && !errors.Is(err, unix.EEXIST) {
				return false, fmt.Errorf("add the %s rule and routes: %w", family, err)
			}
			changed = changed || err == nil
		}
	}
	return changed, nil
}
