// Package rootsock makes unix sockets that only root can use.
package rootsock

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

// Listener turns away every peer that is not root, whatever the mode of its file.
type Listener struct{ *net.UnixListener }

// Listen puts a socket at path, and atomically replaces any that is there. Closing the listener leaves the file, which
// may belong to a successor daemon by then.
func Listen(network, path string) (Listener, error) {
	fresh := path + ".new"
	if err := os.Remove(fresh); err != nil && !errors.Is(err, os.ErrNotExist) {
		return Listener{}, err
	}
	var listener *net.UnixListener
	err := withShortName(fresh, func(name string) (err error) {
		listener, err = net.ListenUnix(network, &net.UnixAddr{Name: name})
		return err
	})
	if err != nil {
		return Listener{}, fmt.Errorf("listen on %s: %w", path, err)
	}
	listener.SetUnlinkOnClose(false)
	if err = os.Chmod(fresh, 0o600); err == nil {
		err = os.Rename(fresh, path)
	}
	if err != nil {
		return Listener{}, errors.Join(err, listener.Close())
	}
	return Listener{listener}, nil
}

// AcceptUnix returns the next connection from root.
func (l Listener) AcceptUnix() (*net.UnixConn, error) {
	for {
		conn, err := l.UnixListener.AcceptUnix()
		if err != nil || PeerIsRoot(conn) {
			return conn, err
		}
		_ = conn.Close()
	}
}

// Accept implements net.Listener.
func (l Listener) Accept() (net.Conn, error) {
	conn, err := l.AcceptUnix()
	if err != nil {
		return nil, err
	}
	return conn, nil
}

// Dial connects to the socket at path, if it is root who listens there.
func Dial(ctx context.Context, network, path string) (*net.UnixConn, error) {
	var conn *net.UnixConn
	err := withShortName(path, func(name string) (err error) {
		conn, err = new(net.Dialer).DialUnix(ctx, network, nil, &net.UnixAddr{Name: name, Net: network})
		return err
	})
	if err == nil && !PeerIsRoot(conn) {
		err = errors.Join(errors.New("its listener is not root"), conn.Close())
	}
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", path, err)
	}
	return conn, nil
}

// PeerIsRoot asks the kernel who made the other end of conn.
func PeerIsRoot(conn *net.UnixConn) bool {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	root := false
	_ = raw.Control(func(fd uintptr) {
		peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
		root = err == nil && peer.Uid == 0
	})
	return root
}

// withShortName reaches path through a descriptor of its directory, because a
// socket's address holds only 107 bytes.
func withShortName(path string, use func(name string) error) error {
	dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(dir) }()
	err = use(filepath.Join("/proc/self/fd", strconv.Itoa(dir), filepath.Base(path)))
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err // without the short name, which means nothing to a reader
	}
	return err
}
