// Package conntrack edits the entries that netfilter keeps for flows that sluice
// carries, and for those that kube-proxy left behind.
package conntrack

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Table is the connection tracking table of a network namespace. It is safe for
// concurrent use. On a kernel without one, every method succeeds and does nothing.
//
// Delete and Loosen are called for single connections, so they reuse one socket
// and its buffers, and allocate nothing.
type Table struct {
	absent bool

	mu sync.Mutex
	// fd is -1 once the table is closed.
	fd      int
	request message
	reply   [256]byte
}

// Open opens the table of the caller's network namespace.
func Open() (*Table, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return &Table{absent: true, fd: -1}, nil
	}
	if err != nil {
		return nil, fmt.Errorf("open conntrack: %w", err)
	}
	t := &Table{fd: fd}
	nowhere := netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
	switch err := t.Delete(model.UDP, nowhere, nowhere); {
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP): // netfilter has no such subsystem
		t.absent = true
	case err != nil:
		return nil, errors.Join(fmt.Errorf("open conntrack: %w", errors.Unwrap(err)), t.Close())
	}
	return t, nil
}

// Close releases the socket.
func (t *Table) Close() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fd < 0 {
		return nil
	}
	fd := t.fd
	t.fd = -1
	return unix.Close(fd)
}

// Delete removes the entry that packets from one address to the other belong to,
// in either of its directions. There need not be one.
func (t *Table) Delete(protocol model.Protocol, from, to netip.AddrPort) error {
	err := t.change(nl.IPCTNL_MSG_CT_DELETE, from.Addr(), func(m *message) { m.tuple(protocol, from, to) })
	if err != nil {
		return fmt.Errorf("delete conntrack entry %s %s to %s: %w", protocol, from, to, err)
	}
	return nil
}

// Loosen makes a TCP connection's entry accept segments outside the window that
// it has seen, in both directions. There need not be one.
func (t *Table) Loosen(from, to netip.AddrPort) error {
	const (
		update    = 0    // IPCTNL_MSG_CT_NEW, which without NLM_F_CREATE creates nothing
		beLiberal = 0x08 // IP_CT_TCP_FLAG_BE_LIBERAL
	)
	err := t.change(update, from.Addr(), func(m *message) {
		m.tuple(model.TCP, from, to)
		info := m.open(nl.CTA_PROTOINFO)
		tcp := m.open(nl.CTA_PROTOINFO_TCP)
		m.attribute(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, beLiberal, beLiberal) // the flags, and their mask
		m.attribute(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, beLiberal, beLiberal)
		m.close(tcp)
		m.close(info)
	})
	if err != nil {
		return fmt.Errorf("loosen conntrack entry %s to %s: %w", from, to, err)
	}
	return nil
}

// change sends one request about an entry of addr's family. A missing entry is no error.
func (t *Table) change(operation uint16, addr netip.Addr, fill func(*message)) error {
	if t.absent {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fd < 0 {
		return net.ErrClosed
	}
	t.request.begin(operation, addr)
	fill(&t.request)
	if _, err := unix.Write(t.fd, t.request.finish()); err != nil {
		return err
	}
	// The kernel has answered by the time that the write returns.
	n, err := unix.Read(t.fd, t.reply[:])
	if err != nil {
		return err
	}
	if n < unix.NLMSG_HDRLEN+4 {
		return unix.EBADMSG
	}
	if errno := unix.Errno(-int32(binary.NativeEndian.Uint32(t.reply[unix.NLMSG_HDRLEN:]))); errno != 0 && errno != unix.ENOENT {
		return errno
	}
	return nil
}
