package object

import (
	"net/netip"
	"strings"

	netutils "k8s.io/utils/net"
)

// ParseAddr reads an IP address as Kubernetes does: leading zeros are decimal,
// an IPv4-mapped address is IPv4, and a zone is an error.
func ParseAddr(text string) (netip.Addr, bool) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return addr.Unmap(), addr.Zone() == ""
	}
	addr, ok := netip.AddrFromSlice(netutils.ParseIPSloppy(text))
	return addr.Unmap(), ok
}

// ParsePrefix reads a CIDR as Kubernetes does, and clears its host bits.
func ParsePrefix(text string) (netip.Prefix, bool) {
	_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
	if err != nil {
		return netip.Prefix{}, false
	}
	addr, _ := netip.AddrFromSlice(network.IP)
	ones, bits := network.Mask.Size()
	addr = addr.Unmap()
	prefix := netip.PrefixFrom(addr, ones-(bits-addr.BitLen()))
	return prefix, prefix.IsValid()
}

// parseAll parses the texts that it can, and skips the others.
func parseAll[T netip.Addr | netip.Prefix](texts []string, parse func(string) (T, bool)) []T {
	var values []T
	for _, text := range texts {
		if value, ok := parse(text); ok {
			values = append(values, value)
		}
	}
	return values
}
