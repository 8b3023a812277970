package hostnet

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// kernel holds the route netlink sockets.
type kernel struct {
	*netlink.Handle
	// strict has NETLINK_GET_STRICT_CHK set, so that the kernel filters a dump of routes, of which a node may hold very
	// many. It is a second socket because the library's other requests fail strict checking.
	strict *netlink.Handle
}

func openKernel() (*kernel, error) {
	plain, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	strict, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		plain.Close()
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	k := &kernel{Handle: plain, strict: strict}
	if err := strict.SetStrictCheck(true); err != nil {
		k.close()
		return nil, fmt.Errorf("turn on strict netlink checking: %w", err)
	}
	return k, nil
}

func (k *kernel) close() {
	k.Close()
	k.strict.Close()
}

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// toPrefix returns the invalid prefix for nil.
func toPrefix(network *net.IPNet) netip.Prefix {
	if network == nil {
		return netip.Prefix{}
	}
	ones, _ := network.Mask.Size()
	return netip.PrefixFrom(toAddr(network.IP), ones)
}

// toIPNet returns nil for the invalid prefix.
func toIPNet(prefix netip.Prefix) *net.IPNet {
	if !prefix.IsValid() {
		return nil
	}
	return &net.IPNet{IP: prefix.Addr().AsSlice(), Mask: net.CIDRMask(prefix.Bits(), prefix.Addr().BitLen())}
}
