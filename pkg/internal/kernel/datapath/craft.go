package datapath

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/checksum"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

const (
	flagReset = 0x04
	flagAck   = 0x10
)

// segment is a TCP segment without data, which no socket would send.
type segment struct {
	from, to netip.AddrPort
	seq, ack uint32
	flags    uint8
	window   uint16
	// timestamps holds a value and an echo, or is empty.
	timestamps []uint32
}

// towards addresses a segment to one of a flow's peers.
func towards(flow *bpf.CFlow, side bpf.CSide) (s segment) {
	if side == clientSide {
		s.to, s.from = legEnds(flow, outerLeg)
	} else {
		s.from, s.to = legEnds(flow, middleLeg)
	}
	return s
}

// windowUpdate repeats the relay's last word to a peer, whose window a drain had closed.
func windowUpdate(flow *bpf.CFlow, side bpf.CSide) segment {
	socket, peer := &flow.Sides[side].Relay, &flow.Sides[side].Peer
	s := towards(flow, side)
	s.seq, s.ack, s.flags, s.window = socket.End, socket.Acked, flagAck, socket.Window
	if bpf.CStreamFlag(socket.Flags&peer.Flags)&bpf.CStreamFlagSTREAM_TIMESTAMPS != 0 {
		s.timestamps = []uint32{socket.Timestamp, peer.Timestamp}
	}
	return s
}

// keepalive lies just before the endpoint's window, so a live one must answer it.
func keepalive(flow *bpf.CFlow) segment {
	peer := &flow.Sides[endpointSide].Peer
	s := towards(flow, endpointSide)
	s.seq, s.ack, s.flags, s.window = peer.Acked-1, peer.End, flagAck, flow.Sides[clientSide].Peer.Window
	return s
}

func reset(flow *bpf.CFlow, side bpf.CSide) segment {
	s := towards(flow, side)
	s.seq, s.flags = flow.Sides[side].Peer.Acked, flagReset
	return s
}

func (s segment) transport() []byte {
	const checksumAt, lengthAt = 16, 12
	be := binary.BigEndian
	tcp := be.AppendUint16(be.AppendUint16(nil, s.from.Port()), s.to.Port())
	tcp = append(be.AppendUint32(be.AppendUint32(tcp, s.seq), s.ack), 0, s.flags)
	tcp = be.AppendUint32(be.AppendUint16(tcp, s.window), 0)
	if len(s.timestamps) > 0 {
		tcp = be.AppendUint32(be.AppendUint32(append(tcp, 1, 1, 8, 10), s.timestamps[0]), s.timestamps[1])
	}
	tcp[lengthAt] = byte(len(tcp) / 4 << 4)
	be.PutUint16(tcp[checksumAt:], checksum.Transport(unix.IPPROTO_TCP, s.from.Addr(), s.to.Addr(), tcp))
	return tcp
}

// packet leaves the length and checksum of an IPv4 header to the kernel.
func (s segment) packet() []byte {
	const hopLimit = 64
	tcp := s.transport()
	ip := []byte{0x45, 0, 0, 0, 0, 0, 0x40, 0, hopLimit, unix.IPPROTO_TCP, 0, 0}
	if s.to.Addr().Is6() {
		ip = []byte{0x60, 0, 0, 0, 0, byte(len(tcp)), unix.IPPROTO_TCP, hopLimit}
	}
	return append(append(append(ip, s.from.Addr().AsSlice()...), s.to.Addr().AsSlice()...), tcp...)
}

// crafter sends segments with the relay's mark, on a raw socket of each family.
type crafter map[model.Family]int

func newCrafter(mark uint32) (crafter, error) {
	c := crafter{}
	for family, domain := range map[model.Family]int{model.IPv4: unix.AF_INET, model.IPv6: unix.AF_INET6} {
		fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		if errors.Is(err, unix.EAFNOSUPPORT) {
			continue
		}
		if err == nil {
			c[family] = fd
			err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, int(mark))
		}
		if err != nil {
			c.close()
			return nil, fmt.Errorf("open a raw %s socket: %w", family, err)
		}
	}
	return c, nil
}

func (c crafter) send(s segment) error {
	to := s.to.Addr()
	fd, open := c[model.FamilyOf(to)]
	switch {
	case !open || !to.IsValid():
		return unix.EAFNOSUPPORT
	case to.Is4():
		return unix.Sendto(fd, s.packet(), 0, &unix.SockaddrInet4{Addr: to.As4()})
	}
	return unix.Sendto(fd, s.packet(), 0, &unix.SockaddrInet6{Addr: to.As16()})
}

func (c crafter) close() {
	for _, fd := range c {
		_ = unix.Close(fd)
	}
}
