package lab

import (
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Family is the API's own type.
type Family = corev1.IPFamily

// Protocol is the API's own type.
type Protocol = corev1.Protocol

// The families and protocols.
const (
	IPv4 = corev1.IPv4Protocol
	IPv6 = corev1.IPv6Protocol
	TCP  = corev1.ProtocolTCP
	UDP  = corev1.ProtocolUDP
)

// Families and Protocols are for ranging over.
var (
	Families  = []Family{IPv4, IPv6}
	Protocols = []Protocol{TCP, UDP}
)

// The lab's networks.
var (
	PodNetwork      = network("10.244.0.0/16", "fd00:244::/56")
	ServiceNetwork  = network("10.96.0.0/16", "fd00:96::/112")
	NodeNetwork     = network("192.0.2.0/24", "2001:db8:a::/64")
	OutsideNetwork  = network("198.51.100.0/24", "2001:db8:b::/64")
	ExternalNetwork = network("100.64.0.0/15", "2001:db8:e::/64") // external and load-balancer IPs
)

// Loopback holds 127.0.0.1 and ::1.
var Loopback = Addresses{netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()}

// Addresses holds one address of each family.
type Addresses struct{ IPv4, IPv6 netip.Addr }

// IP returns the address of one family.
func (a Addresses) IP(family Family) netip.Addr {
	if family == IPv4 {
		return a.IPv4
	}
	return a.IPv6
}

// At returns the address of one family with a port.
func (a Addresses) At(family Family, port int) netip.AddrPort {
	return netip.AddrPortFrom(a.IP(family), uint16(port))
}

// Strings returns both addresses as the API takes them.
func (a Addresses) Strings() []string { return []string{a.IPv4.String(), a.IPv6.String()} }

// alone returns the addresses as a /32 and a /128.
func (a Addresses) alone() []netip.Prefix {
	return []netip.Prefix{netip.PrefixFrom(a.IPv4, 32), netip.PrefixFrom(a.IPv6, 128)}
}

// Network holds one prefix of each family.
type Network struct{ IPv4, IPv6 netip.Prefix }

func network(ipv4, ipv6 string) Network {
	return Network{netip.MustParsePrefix(ipv4), netip.MustParsePrefix(ipv6)}
}

// Prefix returns the prefix of one family.
func (n Network) Prefix(family Family) netip.Prefix {
	if family == IPv4 {
		return n.IPv4
	}
	return n.IPv6
}

// Nth returns the addresses that lie i above the network's first.
func (n Network) Nth(i int) Addresses { return Addresses{add(n.IPv4.Addr(), i), add(n.IPv6.Addr(), i)} }

// Strings returns both prefixes as the API takes them.
func (n Network) Strings() []string { return []string{n.IPv4.String(), n.IPv6.String()} }

// String returns both prefixes as flags take them.
func (n Network) String() string { return strings.Join(n.Strings(), ",") }

// member returns the addresses as a link on the network holds them.
func (n Network) member(a Addresses) []netip.Prefix {
	return []netip.Prefix{netip.PrefixFrom(a.IPv4, n.IPv4.Bits()), netip.PrefixFrom(a.IPv6, n.IPv6.Bits())}
}

// FamilyOf returns an address's family.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

func add(addr netip.Addr, n int) netip.Addr {
	bytes := addr.AsSlice()
	for i := len(bytes) - 1; i >= 0; i-- {
		n += int(bytes[i])
		bytes[i] = byte(n)
		n >>= 8
	}
	sum, _ := netip.AddrFromSlice(bytes)
	return sum
}
