// Package frame builds the packets that sluice sends in a peer's name, and which no socket of its own could.
package frame

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/checksum"
	"github.com/sluice-proxy/sluice/internal/contract"
)

// The sizes of headers.
const (
	EthernetSize = 14
	UDPSize      = 8
	TCPSize      = 20
	ipv4Size     = 20
	ipv6Size     = 40
	fragmentSize = 8
)

const (
	// hopLimit takes effect only in packets sent from the node. In those sent from the relay's namespace, eBPF replaces
	// it with the peer's own TTL.
	hopLimit      = 64
	dontFragment  = 0x4000
	moreFragments = 0x2000
)

var be = binary.BigEndian

// IPSize returns the size of the IP header of a packet to the address.
func IPSize(to netip.Addr) int {
	if to.Is4() {
		return ipv4Size
	}
	return ipv6Size
}

// AppendEthernet appends the link header of a frame for the route.
func AppendEthernet(b []byte, route *contract.Route) []byte {
	b = append(b, route.Label[:]...)
	if route.To.Addr().Is4() {
		return be.AppendUint16(b, unix.ETH_P_IP)
	}
	return be.AppendUint16(b, unix.ETH_P_IPV6)
}

// AppendIP appends the IP header of an unfragmented packet that carries size bytes of TCP or UDP. It sets the DF bit
// only for TCP: a datagram that a router dropped as too large would not be sent again.
func AppendIP(b []byte, route *contract.Route, protocol uint8, size int) []byte {
	switch {
	case route.To.Addr().Is6():
		return appendIPv6(b, route, protocol, size)
	case protocol == unix.IPPROTO_TCP:
		return appendIPv4(b, route, protocol, size, uint16(rand.Uint32()), dontFragment)
	}
	return appendIPv4(b, route, protocol, size, uint16(rand.Uint32()), 0)
}

func appendIPv4(b []byte, route *contract.Route, protocol uint8, size int, id, fragment uint16) []byte {
	const checksumAt = 10
	start, from, to := len(b), route.From.Addr().As4(), route.To.Addr().As4()
	b = be.AppendUint16(append(b, 0x45, 0), uint16(ipv4Size+size))
	b = be.AppendUint16(be.AppendUint16(b, id), fragment)
	b = append(b, hopLimit, protocol, 0, 0)
	b = append(append(b, from[:]...), to[:]...)
	be.PutUint16(b[start+checksumAt:], checksum.Header(b[start:]))
	return b
}

func appendIPv6(b []byte, route *contract.Route, protocol uint8, size int) []byte {
	from, to := route.From.Addr().As16(), route.To.Addr().As16()
	b = be.AppendUint16(append(b, 0x60, 0, 0, 0), uint16(size))
	b = append(b, protocol, hopLimit)
	return append(append(b, from[:]...), to[:]...)
}

// AppendUDP appends a datagram with its header.
func AppendUDP(b []byte, route *contract.Route, payload []byte) []byte {
	const checksumAt = 6
	start := len(b)
	for _, field := range [...]uint16{route.From.Port(), route.To.Port(), uint16(UDPSize + len(payload)), 0} {
		b = be.AppendUint16(b, field)
	}
	b = append(b, payload...)
	sum := checksum.Transport(unix.IPPROTO_UDP, route.From.Addr(), route.To.Addr(), b[start:])
	be.PutUint16(b[start+checksumAt:], sum)
	return b
}

// AppendTCP appends a copy of a segment that has no data, with the route's ports and a checksum to match.
func AppendTCP(b []byte, route *contract.Route, header []byte) []byte {
	const checksumAt = 16
	start := len(b)
	b = append(b, header...)
	segment := b[start:]
	be.PutUint16(segment, route.From.Port())
	be.PutUint16(segment[2:], route.To.Port())
	be.PutUint16(segment[checksumAt:], 0)
	be.PutUint16(segment[checksumAt:], checksum.Transport(unix.IPPROTO_TCP, route.From.Addr(), route.To.Addr(), segment))
	return b
}

// Fragments cuts a datagram, which has its UDP header, into frames that fit the route's MTU.
func Fragments(route *contract.Route, datagram []byte) [][]byte {
	ipv4, id := route.To.Addr().Is4(), rand.Uint32()
	headers := ipv4Size
	if !ipv4 {
		headers = ipv6Size + fragmentSize
	}
	// Offsets count in units of eight bytes.
	room := max((int(route.MTU)-headers)&^7, 8)
	var frames [][]byte
	for offset := 0; offset < len(datagram); offset += room {
		piece := datagram[offset:min(offset+room, len(datagram))]
		var more uint16
		if offset+room < len(datagram) {
			more = 1
		}
		b := AppendEthernet(nil, route)
		if ipv4 {
			b = appendIPv4(b, route, unix.IPPROTO_UDP, len(piece), uint16(id), more*moreFragments|uint16(offset/8))
		} else {
			b = appendIPv6(b, route, unix.IPPROTO_FRAGMENT, fragmentSize+len(piece))
			b = be.AppendUint16(append(b, unix.IPPROTO_UDP, 0), uint16(offset)|more)
			b = be.AppendUint32(b, id)
		}
		frames = append(frames, append(b, piece...))
	}
	return frames
}
