package sock

import (
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/frame"
)

const (
	batchSize     = 32
	largestPacket = 1 << 16
)

// mmsghdr is the kernel's struct of that name.
type mmsghdr struct {
	header unix.Msghdr
	length uint32
}

// batch holds the arguments of recvmmsg or sendmmsg. It must not be copied.
type batch struct {
	messages [batchSize]mmsghdr
	vectors  [batchSize]unix.Iovec
	peers    [batchSize]Addr
	// The elements are uint64 so that the control messages are aligned.
	controls [batchSize][8]uint64
}

func (b *batch) control(i int) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&b.controls[i])), unsafe.Sizeof(b.controls[i]))
}

func (b *batch) describe(i int, data []byte, controlLength int) {
	b.vectors[i].Base = unsafe.SliceData(data)
	b.vectors[i].SetLen(len(data))
	header := &b.messages[i].header
	header.Name, header.Namelen = (*byte)(unsafe.Pointer(&b.peers[i])), AddrSize
	header.Iov, header.Control = &b.vectors[i], &b.control(i)[0]
	header.SetIovlen(1)
	header.SetControllen(controlLength)
}

func (b *batch) call(trap uintptr, fd FD, first, count int) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(trap, uintptr(fd), uintptr(unsafe.Pointer(&b.messages[first])), uintptr(count), 0, 0, 0)
	return int(n), errno
}

// Inbox receives datagrams, many with one system call.
type Inbox struct {
	batch
	// The buffers span 2 MiB, but only the pages that a datagram is written to become resident.
	buffers [batchSize][largestPacket]byte
	used    int
}

// NewInbox returns an Inbox.
func NewInbox() *Inbox { return &Inbox{used: batchSize} }

// Receive returns how many datagrams it has read from a socket that reports their
// original destination, and whether more may wait. They replace those read before.
func (in *Inbox) Receive(fd FD) (count int, more bool) {
	for i := range in.used {
		in.describe(i, in.buffers[i][:], len(in.control(i)))
	}
	n, errno := in.call(unix.SYS_RECVMMSG, fd, 0, batchSize)
	if errno != 0 {
		n = 0
	}
	in.used = n
	return n, n == batchSize
}

// Datagram returns one of the datagrams that were read.
func (in *Inbox) Datagram(i int) (from, to netip.AddrPort, payload []byte) {
	// The destination is the only control message that the socket asks for.
	destination := (*Addr)(unsafe.Pointer(&in.control(i)[unix.SizeofCmsghdr]))
	return in.peers[i].AddrPort(), destination.AddrPort(), in.buffers[i][:in.messages[i].length]
}

// Outbox sends datagrams from any address and port, many with one system call.
type Outbox struct {
	batch
	fd      FD
	count   int
	packets []byte
	lost    func(unix.Errno)
}

// NewOutbox returns an Outbox for a raw UDP socket of the node, or for a packet socket of the
// relay's namespace. It calls lost for each datagram that the kernel refuses.
func NewOutbox(fd FD, lost func(unix.Errno)) *Outbox {
	return &Outbox{fd: fd, packets: make([]byte, 0, 2*largestPacket), lost: lost}
}

// Add queues a copy of the payload. The route must be for the Outbox's kind of socket.
func (out *Outbox) Add(route *contract.Route, payload []byte) {
	size := frame.UDPSize + len(payload)
	packetSize := frame.IPSize(route.To.Addr()) + size
	switch {
	case route.OnNode:
		start := out.makeRoom(size)
		out.packets = frame.AppendUDP(out.packets, route, payload)
		// The port must be zero, because a raw IPv6 socket reads that field as a protocol number.
		out.peers[out.count] = AddrOf(netip.AddrPortFrom(route.To.Addr(), 0))
		control := appendSource(out.control(out.count)[:0], route.From.Addr())
		out.describe(out.count, out.packets[start:], len(control))
		out.count++
	case route.Transmits && packetSize > int(route.MTU):
		for _, fragment := range frame.Fragments(route, frame.AppendUDP(nil, route, payload)) {
			start := out.makeRoom(len(fragment))
			out.packets = append(out.packets, fragment...)
			out.queueFrame(start)
		}
	default:
		start := out.makeRoom(frame.EthernetSize + packetSize)
		out.packets = frame.AppendEthernet(out.packets, route)
		out.packets = frame.AppendIP(out.packets, route, unix.IPPROTO_UDP, size)
		out.packets = frame.AppendUDP(out.packets, route, payload)
		out.queueFrame(start)
	}
}

// makeRoom returns where the next packet will start.
func (out *Outbox) makeRoom(size int) int {
	if out.count == batchSize || len(out.packets)+size > cap(out.packets) {
		out.Flush()
	}
	return len(out.packets)
}

var linkToNode = unix.RawSockaddrLinklayer{Family: unix.AF_PACKET, Ifindex: contract.RelayLinkIndex}

func (out *Outbox) queueFrame(start int) {
	out.describe(out.count, out.packets[start:], 0)
	header := &out.messages[out.count].header
	header.Name, header.Namelen = (*byte)(unsafe.Pointer(&linkToNode)), unix.SizeofSockaddrLinklayer
	out.count++
}

func appendSource(control []byte, source netip.Addr) []byte {
	var info [unix.SizeofInet6Pktinfo]byte
	if source.Is4() {
		*(*[4]byte)(info[unsafe.Offsetof(unix.Inet4Pktinfo{}.Spec_dst):]) = source.As4()
		return appendControl(control, unix.SOL_IP, unix.IP_PKTINFO, info[:unix.SizeofInet4Pktinfo])
	}
	*(*[16]byte)(info[:]) = source.As16()
	return appendControl(control, unix.SOL_IPV6, unix.IPV6_PKTINFO, info[:])
}

// appendControl appends a control message in place, so control must have enough spare capacity.
func appendControl(control []byte, level, kind int32, data []byte) []byte {
	added := control[len(control) : len(control)+unix.CmsgSpace(len(data))]
	header := (*unix.Cmsghdr)(unsafe.Pointer(&added[0]))
	header.Level, header.Type = level, kind
	header.SetLen(unix.CmsgLen(len(data)))
	copy(added[unix.SizeofCmsghdr:], data)
	return control[:len(control)+len(added)]
}

// Flush sends what is queued. It never waits: what does not fit is lost.
func (out *Outbox) Flush() {
	for sent := 0; sent < out.count; {
		n, errno := out.call(unix.SYS_SENDMMSG, out.fd, sent, out.count-sent)
		if errno != 0 {
			n = 1
			out.lost(errno)
		}
		sent += n
	}
	out.count, out.packets = 0, out.packets[:0]
}
