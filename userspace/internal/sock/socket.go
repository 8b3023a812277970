package sock

import (
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// FD is a descriptor.
type FD int

// None is no descriptor.
const None FD = -1

// Option is an integer socket option.
type Option struct {
	Level, Name, Value int
}

// Open makes a socket in the calling thread's network namespace.
func Open(family model.Family, kind, protocol int) (FD, error) {
	domain := unix.AF_INET
	if family == model.IPv6 {
		domain = unix.AF_INET6
	}
	kind |= unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	fd, _, errno := unix.RawSyscall(unix.SYS_SOCKET, uintptr(domain), uintptr(kind), uintptr(protocol))
	if errno != 0 {
		return None, fmt.Errorf("open a socket: %w", errno)
	}
	return FD(fd), nil
}

// Set applies the options in order.
func (fd FD) Set(options ...Option) error {
	for _, option := range options {
		value := uint32(option.Value)
		_, _, errno := unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), uintptr(option.Level), uintptr(option.Name),
			uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value), 0)
		if errno != 0 {
			return fmt.Errorf("set socket option %d/%d: %w", option.Level, option.Name, errno)
		}
	}
	return nil
}

// Tune applies options that the caller can do without, or that fail only on a
// connection whose end the next read reports anyway.
func (fd FD) Tune(options ...Option) { _ = fd.Set(options...) }

// sharedBuffer is the buffer size of a socket that many flows share. It must hold a burst from all clients together, or
// the sent packets that are queued for neighbours which do not answer ARP.
const sharedBuffer = 8 << 20

// EnlargeSendBuffer is for a socket that many flows share.
func (fd FD) EnlargeSendBuffer() { fd.enlarge(unix.SO_SNDBUFFORCE, unix.SO_SNDBUF) }

// EnlargeReceiveBuffer is for a socket that many flows share.
func (fd FD) EnlargeReceiveBuffer() { fd.enlarge(unix.SO_RCVBUFFORCE, unix.SO_RCVBUF) }

// enlarge tries the forced option, which ignores the system's limit but needs CAP_NET_ADMIN, and then the limited one.
func (fd FD) enlarge(forced, limited int) {
	if fd.Set(Option{unix.SOL_SOCKET, forced, sharedBuffer}) != nil {
		fd.Tune(Option{unix.SOL_SOCKET, limited, sharedBuffer})
	}
}

// Bind gives the socket its local address.
func (fd FD) Bind(addr netip.AddrPort) error { return fd.withAddr(unix.SYS_BIND, addr) }

// BindAnyPort binds the socket to a free port on the loopback address, even if lo does not have that address. eBPF can
// deliver only to a bound socket, but does not care where it is bound.
func (fd FD) BindAnyPort(family model.Family) error {
	anyAddress := Option{unix.SOL_IP, unix.IP_FREEBIND, 1}
	if family == model.IPv6 {
		anyAddress = Option{unix.SOL_IPV6, unix.IPV6_FREEBIND, 1}
	}
	if err := fd.Set(anyAddress); err != nil {
		return err
	}
	return fd.Bind(netip.AddrPortFrom(Loopback(family), 0))
}

// Connect starts a connection. The socket turns writable when the handshake has succeeded or failed.
func (fd FD) Connect(addr netip.AddrPort) error {
	if err := fd.withAddr(unix.SYS_CONNECT, addr); err != unix.EINPROGRESS { //nolint:errorlint // a bare errno
		return err
	}
	return nil
}

func (fd FD) withAddr(call uintptr, addr netip.AddrPort) error {
	raw := AddrOf(addr)
	_, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&raw)), uintptr(AddrSize))
	return errorOf(errno)
}

// Accept returns the next connection and its peer.
func (fd FD) Accept() (FD, netip.AddrPort, error) {
	var peer Addr
	size := AddrSize
	accepted, _, errno := unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(fd), uintptr(unsafe.Pointer(&peer)),
		uintptr(unsafe.Pointer(&size)), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0)
	if errno != 0 {
		return None, netip.AddrPort{}, errno
	}
	return FD(accepted), peer.AddrPort(), nil
}

// Local returns the socket's own address.
func (fd FD) Local() (netip.AddrPort, error) {
	var local Addr
	size := AddrSize
	_, _, errno := unix.RawSyscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&local)),
		uintptr(unsafe.Pointer(&size)))
	return local.AddrPort(), errorOf(errno)
}

// TakeError returns and clears the socket's pending error.
func (fd FD) TakeError() error {
	errno, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR)
	if err != nil {
		return err
	}
	return errorOf(unix.Errno(errno))
}

// Close closes the descriptor, unless it is None.
func (fd FD) Close() {
	if fd != None {
		// Linux releases the descriptor whatever close returns.
		_, _, _ = unix.RawSyscall(unix.SYS_CLOSE, uintptr(fd), 0, 0)
	}
}

func errorOf(errno unix.Errno) error {
	if errno == 0 {
		return nil
	}
	return errno
}
