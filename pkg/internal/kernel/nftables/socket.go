package nftables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// readSize holds the largest datagram that netlink sends.
const readSize = 64 << 10

var errUnsupported = errors.New("the kernel has no nf_tables (it needs CONFIG_NF_TABLES and CONFIG_NF_TABLES_INET)")

// socket makes requests of nf_tables. It is kept open, because closing one after a deletion waits for an RCU grace
// period. The kernel handles a request inside the system call that sends it, so no read has to wait.
type socket struct {
	// fd is -1 once the socket is closed.
	fd int
	// port is the netlink port id, which the events about this socket's transactions carry.
	port       uint32
	sendBuffer int
	reply      []byte
}

func openNetfilter() (fd int, port uint32, err error) {
	fd, err = unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_NETFILTER)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return -1, 0, errUnsupported
	}
	if err != nil {
		return -1, 0, err
	}
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return -1, 0, errors.Join(err, unix.Close(fd))
	}
	name, err := unix.Getsockname(fd)
	if err != nil {
		return -1, 0, errors.Join(err, unix.Close(fd))
	}
	return fd, name.(*unix.SockaddrNetlink).Pid, nil
}

func openSocket() (*socket, error) {
	fd, port, err := openNetfilter()
	if err != nil {
		return nil, err
	}
	s := &socket{fd: fd, port: port, reply: make([]byte, readSize)}
	// Without this option, an error comes with a copy of the whole message that caused it.
	err = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1)
	if err == nil {
		_, err = s.generation()
	}
	switch {
	case err == nil:
		return s, nil
	case errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP):
		err = errUnsupported
	case errors.Is(err, unix.EPERM):
		err = fmt.Errorf("%w (it takes CAP_NET_ADMIN)", err)
	}
	s.close()
	return nil, err
}

func (s *socket) close() {
	if s.fd >= 0 {
		_ = unix.Close(s.fd)
		s.fd = -1
	}
}

// setBuffer sizes a socket's buffer. Only root of the first user namespace may force it past the system's limit.
func setBuffer(fd, forced, limited, size int) error {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, size) == nil {
		return nil
	}
	return unix.SetsockoptInt(fd, unix.SOL_SOCKET, limited, size)
}

// commit ends a transaction and applies it.
func (s *socket) commit(b *batch) error {
	if b.err != nil {
		return b.err
	}
	b.header(unix.NFNL_MSG_BATCH_END, 0, unix.AF_UNSPEC, unix.NFNL_SUBSYS_NFTABLES)
	_, err := s.exchange(b)
	return err
}

// exchange sends a batch as one datagram, and returns the replies' attributes or the first error.
func (s *socket) exchange(b *batch) ([][]byte, error) {
	if s.fd < 0 {
		return nil, net.ErrClosed
	}
	b.endMessage()
	if len(b.bytes) > s.sendBuffer {
		size := len(b.bytes) + readSize
		if err := setBuffer(s.fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, size); err != nil {
			return nil, fmt.Errorf("enlarge the send buffer: %w", err)
		}
		s.sendBuffer = size
	}
	if _, err := unix.Write(s.fd, b.bytes); err != nil {
		return nil, fmt.Errorf("send %d bytes: %w", len(b.bytes), err)
	}
	return s.receive()
}

// receive reads on after an error, so that nothing is left over to be taken for the next request's reply.
func (s *socket) receive() (replies [][]byte, first error) {
	for {
		n, err := unix.Read(s.fd, s.reply)
		switch {
		case errors.Is(err, unix.EAGAIN):
			return replies, first
		case errors.Is(err, unix.ENOBUFS): // There were more errors than the socket holds.
			first = err
			continue
		case err != nil:
			return nil, err
		}
		messages, err := syscall.ParseNetlinkMessage(s.reply[:n])
		if err != nil {
			first = err
		}
		for _, message := range messages {
			switch {
			case len(message.Data) < 4:
			case message.Header.Type != unix.NLMSG_ERROR && message.Header.Type != unix.NLMSG_DONE:
				replies = append(replies, append([]byte(nil), message.Data[4:]...))
			case first == nil && binary.NativeEndian.Uint32(message.Data) != 0:
				first = unix.Errno(-int32(binary.NativeEndian.Uint32(message.Data)))
			}
		}
	}
}

// generation returns the number that each transaction in the network namespace raises by one.
func (s *socket) generation() (uint32, error) {
	var b batch
	b.header(unix.NFNL_SUBSYS_NFTABLES<<8|unix.NFT_MSG_GETGEN, 0, unix.AF_UNSPEC, 0)
	replies, err := s.exchange(&b)
	if err != nil {
		return 0, err
	}
	for _, reply := range replies {
		if id := findAttribute(reply, unix.NFTA_GEN_ID); len(id) == 4 {
			return binary.BigEndian.Uint32(id), nil
		}
	}
	return 0, unix.EBADMSG
}

// count returns how many objects a query about the table finds.
func (s *socket) count(operation, flags uint16) (int, error) {
	var b batch
	b.begin(operation, flags)
	replies, err := s.exchange(&b)
	if errors.Is(err, unix.ENOENT) {
		return 0, nil
	}
	return len(replies), err
}

// names lists the table's sets or chains.
func (s *socket) names(operation, nameAttribute uint16) (names []string, err error) {
	var b batch
	b.begin(operation, unix.NLM_F_DUMP)
	replies, err := s.exchange(&b)
	for _, reply := range replies {
		// A dump of chains has those of every table.
		if unix.ByteSliceToString(findAttribute(reply, unix.NFTA_TABLE_NAME)) == tableName {
			names = append(names, unix.ByteSliceToString(findAttribute(reply, nameAttribute)))
		}
	}
	return names, err
}

// findAttribute returns the value of the first attribute of a kind, or nil.
func findAttribute(attributes []byte, kind uint16) []byte {
	for len(attributes) >= unix.SizeofNlAttr {
		size := int(binary.NativeEndian.Uint16(attributes))
		if size < unix.SizeofNlAttr || size > len(attributes) {
			break
		}
		if binary.NativeEndian.Uint16(attributes[2:]) == kind {
			return attributes[unix.SizeofNlAttr:size]
		}
		padded := (size + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
		attributes = attributes[min(padded, len(attributes)):]
	}
	return nil
}
