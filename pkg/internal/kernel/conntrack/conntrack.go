// Package conntrack edits the entries in which netfilter remembers how it translates the flows of Services.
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

// Table is the connection tracking table of a network namespace. It is safe for concurrent use.
//
// Loosen and Delete work in conntrack's default zone. The kernel finds an entry by either of its tuples, so they also
// reach an entry whose replies go from the client to the frontend.
type Table struct {
	// dumps is a socket of its own, so that a request about one connection never waits for a walk of the table.
	dumps *nl.SocketHandle

	mu sync.Mutex
	// fd is -1 once the table is closed.
	fd    int
	reply [256]byte
}

// Open connects to the table of the caller's network namespace.
func Open() (*Table, error) {
	t, err := open()
	switch {
	case errors.Is(err, unix.EPROTONOSUPPORT), errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP):
		return nil, fmt.Errorf("open conntrack: %w (the kernel needs the module nf_conntrack_netlink)", err)
	case errors.Is(err, unix.EPERM):
		return nil, fmt.Errorf("open conntrack: %w (it takes CAP_NET_ADMIN)", err)
	case err != nil:
		return nil, fmt.Errorf("open conntrack: %w", err)
	}
	return t, nil
}

func open() (*Table, error) {
	dumps, err := nl.Subscribe(unix.NETLINK_NETFILTER)
	if err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_NETFILTER)
	if err != nil {
		dumps.Close()
		return nil, err
	}
	t := &Table{dumps: &nl.SocketHandle{Socket: dumps}, fd: fd}

	// Only a request shows whether the kernel has the subsystem, and loads its module. No entry has this tuple.
	nowhere := netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
	err = t.change(nl.IPCTNL_MSG_CT_DELETE, tuple{model.TCP, nowhere, nowhere})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		t.Close()
		return nil, err
	}
	return t, nil
}

// Close releases the sockets. Later calls of the other methods fail.
func (t *Table) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fd < 0 {
		return
	}
	t.dumps.Socket.Close()
	_ = unix.Close(t.fd)
	t.fd = -1
}

// Delete removes a flow's entry. There need not be one.
func (t *Table) Delete(protocol model.Protocol, client, frontend netip.AddrPort) error {
	err := t.change(nl.IPCTNL_MSG_CT_DELETE, tuple{protocol, client, frontend})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("delete conntrack entry %s %s to %s: %w", protocol, client, frontend, err)
	}
	return nil
}

// Loosen makes conntrack accept a TCP connection's segments and resets although it has missed some of its packets. If
// there is no entry, the error wraps os.ErrNotExist.
//
// The next acknowledgement that conntrack finds inside its window turns the check of resets back on. So a connection
// must be loosened again before another 2 GiB go past conntrack in one direction.
func (t *Table) Loosen(client, frontend netip.AddrPort) error {
	const (
		// IP_CT_TCP_FLAG_BE_LIBERAL accepts segments outside the window that conntrack has seen.
		beLiberal = 0x08
		// IP_CT_TCP_FLAG_MAXACK_SET makes a reset invalid, even in a liberal entry, if its sequence number seems to
		// come before the highest acknowledgement that conntrack has seen.
		maxAckSet = 0x20
	)
	flagsAndMask := []byte{beLiberal, beLiberal | maxAckSet}
	info := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO, nil)
	tcp := info.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO_TCP, nil)
	tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, flagsAndMask)
	tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_FLAGS_REPLY, flagsAndMask)

	// Without NLM_F_CREATE, this operation only updates.
	err := t.change(nl.IPCTNL_MSG_CT_NEW, tuple{model.TCP, client, frontend}, info)
	if err != nil {
		return fmt.Errorf("loosen conntrack entry %s to %s: %w", client, frontend, err)
	}
	return nil
}

// KeepUntranslated gives a flow an entry without NAT, unless it has an entry already. NAT rules see only packets that
// have no entry, so none will translate the flow. A UDP flow's entry, new or not, lasts another minute.
func (t *Table) KeepUntranslated(protocol model.Protocol, client, frontend netip.AddrPort) error {
	const udpSeconds, tcpSeconds = 60, 24 * 60 * 60
	flags, seconds := unix.NLM_F_CREATE, uint32(udpSeconds)
	if protocol != model.UDP {
		flags, seconds = flags|unix.NLM_F_EXCL, tcpSeconds
	}
	reply := tuple{protocol, frontend, client}.attribute()
	reply.Type = unix.NLA_F_NESTED | nl.CTA_TUPLE_REPLY
	request := newRequest(nl.IPCTNL_MSG_CT_NEW, unix.NLM_F_ACK|flags, model.FamilyOf(client.Addr()))
	request.AddData(tuple{protocol, client, frontend}.attribute())
	request.AddData(reply)
	request.AddData(nl.NewRtAttr(nl.CTA_TIMEOUT, nl.BEUint32Attr(seconds)))
	if err := t.execute(request); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add conntrack entry %s %s to %s: %w", protocol, client, frontend, err)
	}
	return nil
}

// change sends a request about the entry that has a tuple.
func (t *Table) change(operation int, original tuple, others ...*nl.RtAttr) error {
	if !original.isValid() {
		return errors.New("want two addresses of one family")
	}
	request := newRequest(operation, unix.NLM_F_ACK, model.FamilyOf(original.from.Addr()))
	request.AddData(original.attribute())
	for _, attribute := range others {
		request.AddData(attribute)
	}
	return t.execute(request)
}

func newRequest(operation, flags int, family model.Family) *nl.NetlinkRequest {
	header := &nl.Nfgenmsg{NfgenFamily: unix.AF_INET6}
	if family == model.IPv4 {
		header.NfgenFamily = unix.AF_INET
	}
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|operation, flags)
	request.AddData(header)
	return request
}

// execute sends a request that the kernel only acknowledges. The library's Execute allocates 64 KiB for each reply,
// which is too much for something that happens to every lasting connection.
func (t *Table) execute(request *nl.NetlinkRequest) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.fd < 0 {
		return net.ErrClosed
	}
	_, err := unix.Write(t.fd, request.Serialize())
	if err != nil {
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
	status := int32(binary.NativeEndian.Uint32(t.reply[unix.NLMSG_HDRLEN:]))
	if status != 0 {
		return unix.Errno(-status)
	}
	return nil
}
