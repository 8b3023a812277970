package hostnet

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// kernel holds the route netlink sockets.
type kernel struct {
	*netlink.Handle
	// strict has the kernel filter dumps of routes, of which a node may hold very
	// many. The library's other requests do not pass strict checking.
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

// dump repeats a listing that a concurrent change has interrupted.
func dump[T any](what string, list func() ([]T, error)) (items []T, err error) {
	const attempts = 10
	for range attempts {
		if items, err = list(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", what, err)
	}
	return items, nil
}

// isGone reports whether err says that a link does not exist.
func isGone(err error) bool {
	var notFound netlink.LinkNotFoundError
	return errors.As(err, &notFound) || errors.Is(err, unix.ENODEV)
}

func addressFamily(family model.Family) int {
	if family == model.IPv4 {
		return unix.AF_INET
	}
	return unix.AF_INET6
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
