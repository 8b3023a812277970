package sock

import (
	"errors"
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// /proc/self/net and /proc/self/ns/net follow the main thread. Keeping that thread for the main
// goroutine means that no other can take it into the relay's namespace, even for a moment.
func init() { runtime.LockOSThread() }

const ownNamespace = "/proc/thread-self/ns/net"

// Namespace is the relay's network namespace, in which every address is local. It has no
// firewall and no ports but the relay's. It lives for as long as any process holds it or one
// of its sockets. Its methods are safe for concurrent use, except for Close.
type Namespace struct {
	relay, node FD
}

// NewNamespace makes an empty namespace.
func NewNamespace() (*Namespace, error) {
	n, err := AdoptNamespace(None)
	if err != nil {
		return nil, err
	}
	enter := func() error { return unix.Unshare(unix.CLONE_NEWNET) }
	err = offMainThread(func() error {
		return n.visit(enter, func() (err error) {
			n.relay, err = openOwnNamespace()
			return err
		})
	})
	if err != nil {
		n.Close()
		return nil, fmt.Errorf("make the relay's network namespace (needs CAP_SYS_ADMIN): %w", err)
	}
	return n, nil
}

// AdoptNamespace returns the Namespace for a predecessor's descriptor. It owns that descriptor, and closes it on error.
func AdoptNamespace(relay FD) (*Namespace, error) {
	node, err := openOwnNamespace()
	if err != nil {
		relay.Close()
		return nil, fmt.Errorf("open the node's network namespace: %w", err)
	}
	return &Namespace{relay: relay, node: node}, nil
}

func openOwnNamespace() (FD, error) {
	fd, err := unix.Open(ownNamespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return FD(fd), err
}

// FD returns the namespace's descriptor.
func (n *Namespace) FD() FD { return n.relay }

// Close lets go of the namespace.
func (n *Namespace) Close() {
	n.relay.Close()
	n.node.Close()
}

// Within runs a function that opens sockets, which then belong to the namespace.
// The main goroutine must use WithinFromMain.
func (n *Namespace) Within(open func() error) error {
	return n.visit(func() error { return setNamespace(n.relay) }, open)
}

// WithinFromMain is Within for any goroutine, at the cost of starting another.
func (n *Namespace) WithinFromMain(open func() error) error {
	return offMainThread(func() error { return n.Within(open) })
}

func offMainThread(run func() error) error {
	done := make(chan error)
	go func() { done <- run() }()
	return <-done
}

func (n *Namespace) visit(enter, run func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := enter(); err != nil {
		return err
	}
	err := run()
	// A thread left in the relay's namespace would go on to run other goroutines on the wrong network. Returning can
	// fail only with ENOMEM, so retry until memory is free or the process is killed.
	for {
		back := setNamespace(n.node)
		if back == nil {
			return err
		}
		if !errors.Is(back, unix.ENOMEM) {
			panic(fmt.Errorf("return to the node's network namespace: %w", back))
		}
	}
}

func setNamespace(fd FD) error {
	_, _, errno := unix.RawSyscall(unix.SYS_SETNS, uintptr(fd), unix.CLONE_NEWNET, 0)
	return errorOf(errno)
}

// OpenTransparent makes a socket that may use any address as its own. Call it from Within.
func OpenTransparent(family model.Family, kind, protocol int) (FD, error) {
	fd, err := Open(family, kind, protocol)
	if err != nil {
		return None, err
	}
	transparent := Option{unix.SOL_IP, unix.IP_TRANSPARENT, 1}
	if family == model.IPv6 {
		transparent = Option{unix.SOL_IPV6, unix.IPV6_TRANSPARENT, 1}
	}
	if err := fd.Set(transparent); err != nil {
		fd.Close()
		return None, fmt.Errorf("make a socket transparent (needs CAP_NET_ADMIN): %w", err)
	}
	return fd, nil
}

// OpenFrames makes a packet socket that only sends. It is not bound, because a bound socket would stay dead after the
// link to the node was recreated. So each send must name that link.
func (n *Namespace) OpenFrames() (FD, error) {
	fd := None
	err := n.WithinFromMain(func() error {
		raw, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
		fd = FD(raw)
		return err
	})
	if err != nil {
		return None, fmt.Errorf("open a packet socket in the relay's namespace (needs CAP_NET_RAW): %w", err)
	}
	fd.EnlargeSendBuffer()
	return fd, nil
}
