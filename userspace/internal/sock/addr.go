// Package sock makes the system calls of the data plane. Every socket is
// non-blocking, so the calls bypass the Go scheduler, and none allocates.
package sock

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Addr has the layout of a sockaddr_in or a sockaddr_in6.
type Addr struct {
	family uint16
	port   [2]byte
	v4     [4]byte // the flow label in IPv6
	v6     [16]byte
	_      uint32 // scope
}

// AddrSize is the room that the kernel needs to write an Addr.
const AddrSize = uint32(unsafe.Sizeof(Addr{}))

// AddrOf converts addr to the kernel's form.
func AddrOf(addr netip.AddrPort) Addr {
	var a Addr
	binary.BigEndian.PutUint16(a.port[:], addr.Port())
	if addr.Addr().Is4() {
		a.family, a.v4 = unix.AF_INET, addr.Addr().As4()
	} else {
		a.family, a.v6 = unix.AF_INET6, addr.Addr().As16()
	}
	return a
}

// AddrPort converts a from the kernel's form.
func (a *Addr) AddrPort() netip.AddrPort {
	port := binary.BigEndian.Uint16(a.port[:])
	if a.family == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4(a.v4), port)
	}
	return netip.AddrPortFrom(netip.AddrFrom16(a.v6), port)
}

// Loopback returns 127.0.0.1 or ::1.
func Loopback(family model.Family) netip.Addr {
	if family == model.IPv4 {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}
