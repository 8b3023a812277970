package frame

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// The tests read each frame as its receiver would, and share no code with the product.

// isSummed reports whether the bytes hold a right Internet checksum, which makes their words a multiple of 0xffff.
func isSummed(parts ...[]byte) bool {
	sum := 0
	for i, b := range slices.Concat(parts...) {
		sum += int(b) << (8 * (1 - i%2))
	}
	return sum%0xffff == 0
}

type ipPacket struct {
	protocol           byte
	id                 uint32
	offset             int
	more, dontFragment bool
	body               []byte
}

// readFrame checks the link and IP headers against the route.
func readFrame(t *testing.T, route *contract.Route, frame []byte) ipPacket {
	t.Helper()
	label, kind, ip := frame[:12], be.Uint16(frame[12:]), frame[14:]
	addresses := slices.Concat(route.From.Addr().AsSlice(), route.To.Addr().AsSlice())
	var p ipPacket
	var right bool
	if route.To.Addr().Is4() {
		right = kind == 0x0800 && ip[0] == 0x45 && int(be.Uint16(ip[2:])) == len(ip) && ip[8] == 64 &&
			isSummed(ip[:20]) && bytes.Equal(ip[12:20], addresses)
		id, word := uint32(be.Uint16(ip[4:])), be.Uint16(ip[6:])
		p = ipPacket{ip[9], id, 8 * int(word&0x1fff), word&0x2000 != 0, word&0x4000 != 0, ip[20:]}
	} else {
		right = kind == 0x86dd && be.Uint32(ip) == 6<<28 && int(be.Uint16(ip[4:])) == len(ip)-40 && ip[7] == 64 &&
			bytes.Equal(ip[8:40], addresses)
		p = ipPacket{protocol: ip[6], body: ip[40:]}
		if p.protocol == unix.IPPROTO_FRAGMENT {
			word := be.Uint16(ip[42:])
			p = ipPacket{ip[40], be.Uint32(ip[44:]), int(word &^ 7), word&1 != 0, false, ip[48:]}
		}
	}
	if !right || !bytes.Equal(label, route.Label[:]) {
		t.Fatalf("the headers of % x are wrong for %+v", frame[:min(len(frame), 80)], route)
	}
	return p
}

// expectTransport checks the ports and the checksum.
func expectTransport(t *testing.T, route *contract.Route, protocol byte, body []byte) {
	t.Helper()
	pseudo := slices.Concat(route.From.Addr().AsSlice(), route.To.Addr().AsSlice(), []byte{0, protocol})
	pseudo = be.AppendUint16(pseudo, uint16(len(body)))
	if be.Uint16(body) != route.From.Port() || be.Uint16(body[2:]) != route.To.Port() || !isSummed(pseudo, body) {
		t.Fatalf("the ports or the checksum of % x are wrong for %+v", body[:min(len(body), 60)], route)
	}
}

type generator struct{ *rand.Rand }

func newGenerator() generator { return generator{rand.New(rand.NewPCG(1, 2))} }

func (g generator) bytes(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(g.Uint32())
	}
	return b
}

func (g generator) route() *contract.Route {
	size := []int{4, 16}[g.IntN(2)]
	end := func() netip.AddrPort {
		addr, _ := netip.AddrFromSlice(g.bytes(size))
		return netip.AddrPortFrom(addr, uint16(g.Uint32()))
	}
	return &contract.Route{From: end(), To: end(), MTU: uint16(576 + g.IntN(9000)), Label: contract.Label(g.bytes(12))}
}

func TestASegmentChangesOnlyInItsPortsAndChecksum(t *testing.T) {
	g := newGenerator()
	for range 1000 {
		route, header := g.route(), g.bytes(TCPSize+4*g.IntN(11))
		original := bytes.Clone(header)
		frame := AppendIP(AppendEthernet(nil, route), route, unix.IPPROTO_TCP, len(header))
		p := readFrame(t, route, AppendTCP(frame, route, header))
		expectTransport(t, route, unix.IPPROTO_TCP, p.body)
		if p.protocol != unix.IPPROTO_TCP || p.more || p.offset != 0 || p.dontFragment != route.To.Addr().Is4() ||
			!bytes.Equal(p.body[4:16], header[4:16]) || !bytes.Equal(p.body[18:], header[18:]) {
			t.Fatalf("% x became %+v", header, p)
		}
		if !bytes.Equal(header, original) {
			t.Fatal("the caller's header was changed")
		}
	}
}

func TestADatagramCarriesItsPayloadAndMayBeFragmented(t *testing.T) {
	g := newGenerator()
	for range 1000 {
		route, payload := g.route(), g.bytes(g.IntN(1500))
		frame := AppendIP(AppendEthernet(nil, route), route, unix.IPPROTO_UDP, UDPSize+len(payload))
		p := readFrame(t, route, AppendUDP(frame, route, payload))
		expectTransport(t, route, unix.IPPROTO_UDP, p.body)
		if p.protocol != unix.IPPROTO_UDP || p.more || p.offset != 0 || p.dontFragment ||
			int(be.Uint16(p.body[4:])) != len(p.body) || !bytes.Equal(p.body[8:], payload) {
			t.Fatalf("% x became %+v", payload, p)
		}
	}
}

// A checksum of zero would mean that there is none, and IPv6 would drop the datagram.
func TestADatagramThatSumsToZeroSaysFFFF(t *testing.T) {
	route := newGenerator().route()
	ownChecksum := AppendUDP(nil, route, make([]byte, 2))[6:8]
	if sum := be.Uint16(AppendUDP(nil, route, ownChecksum)[6:]); sum != 0xffff {
		t.Errorf("the checksum is %#x", sum)
	}
}

func TestFragmentsFitTheLinkAndReassemble(t *testing.T) {
	g := newGenerator()
	for range 300 {
		route := g.route()
		datagram := g.bytes(int(route.MTU) + g.IntN(50000))
		if g.IntN(2) == 0 {
			// The datagram then ends just where a fragment does.
			datagram = g.bytes(3 * len(readFrame(t, route, Fragments(route, datagram)[0]).body))
		}
		frames := Fragments(route, datagram)
		var whole []byte
		for i, frame := range frames {
			p, spare := readFrame(t, route, frame), int(route.MTU)-(len(frame)-EthernetSize)
			if p.id != readFrame(t, route, frames[0]).id || p.protocol != unix.IPPROTO_UDP || p.dontFragment ||
				p.offset != len(whole) || p.more != (i < len(frames)-1) || spare < 0 || p.more && spare >= 8 {
				t.Fatalf("fragment %d of %d, for an MTU of %d, is % .64x", i, len(frames), route.MTU, frame)
			}
			whole = append(whole, p.body...)
		}
		if !bytes.Equal(whole, datagram) {
			t.Fatalf("a datagram of %d bytes came back changed, with %d", len(datagram), len(whole))
		}
	}
}
