// Package checksum computes the checksum of IPv4, TCP, UDP and ICMPv6.
package checksum

import (
	"encoding/binary"
	"math/bits"
	"net/netip"
)

// Transport returns the checksum of a message whose own checksum field is zero.
// The result is never zero, which in UDP means "no checksum".
func Transport(protocol uint8, from, to netip.Addr, message []byte) uint16 {
	source, destination := from.As16(), to.As16()
	skip := 0
	if from.Is4() {
		skip = 12
	}
	sum := uint64(protocol) + uint64(len(message))
	return finish(add(add(add(sum, source[skip:]), destination[skip:]), message))
}

// Header returns the checksum of an IPv4 header whose own checksum field is zero.
func Header(header []byte) uint16 { return finish(add(0, header)) }

func finish(sum uint64) uint16 {
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	if sum == 0xffff {
		return 0xffff
	}
	return ^uint16(sum)
}

// add sums in one's complement, eight bytes at a time.
func add(sum uint64, data []byte) uint64 {
	var carry uint64
	for ; len(data) >= 8; data = data[8:] {
		sum, carry = bits.Add64(sum, binary.BigEndian.Uint64(data), carry)
	}
	var tail [8]byte
	copy(tail[:], data)
	sum, carry = bits.Add64(sum, binary.BigEndian.Uint64(tail[:]), carry)
	sum, carry = bits.Add64(sum, 0, carry)
	return sum + carry
}
