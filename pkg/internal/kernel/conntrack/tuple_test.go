package conntrack

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Any bytes parse without a panic, and a tuple that is valid survives being encoded again.
func FuzzTuple(f *testing.F) {
	for _, ends := range [][2]string{{"10.0.0.1:1", "10.96.0.1:53"}, {"[fd00::1]:65535", "[fd00::2]:0"}} {
		encoded := tuple{model.UDP, netip.MustParseAddrPort(ends[0]),
			netip.MustParseAddrPort(ends[1])}.attribute().Serialize()
		f.Add(encoded[unix.SizeofNlAttr:])
		f.Add(encoded[unix.SizeofNlAttr : len(encoded)-2])
	}
	f.Fuzz(func(t *testing.T, encoded []byte) {
		parsed := parseTuple(encoded)
		if !parsed.isValid() || parsed.from.Addr().Is4In6() || parsed.to.Addr().Is4In6() {
			return
		}
		if again := parseTuple(parsed.attribute().Serialize()[unix.SizeofNlAttr:]); again != parsed {
			t.Errorf("%v came back as %v", parsed, again)
		}
	})
}
