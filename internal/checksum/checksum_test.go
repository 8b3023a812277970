package checksum

import (
	"net/netip"
	"slices"
	"testing"
)

// A receiver adds up the pseudo-header, the message and its checksum, and must get all ones.
func FuzzTransport(f *testing.F) {
	for size := range 40 {
		f.Add(slices.Repeat([]byte{0xff}, size), size%2 == 0)
		f.Add([]byte("The quick brown fox jumps over the lazy dog")[:size], size%3 == 0)
	}
	f.Fuzz(func(t *testing.T, message []byte, ipv6 bool) {
		from, to := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("255.255.255.255")
		if ipv6 {
			from, to = netip.MustParseAddr("2001:db8::1"), netip.MustParseAddr("ffff:ffff::ffff")
		}
		checksum := Transport(17, from, to, message)
		sum := uint64(checksum) + 17 + uint64(len(message))
		for i, b := range slices.Concat(from.AsSlice(), to.AsSlice(), message) {
			sum += uint64(b) << (8 * (1 - i%2))
		}
		if checksum == 0 || sum%0xffff != 0 {
			t.Errorf("the checksum of % x is %#x", message, checksum)
		}
	})
}
