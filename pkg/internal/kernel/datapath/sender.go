package datapath

import (
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/frame"
	"github.com/sluice-proxy/sluice/internal/model"
)

// largestFrame has room for a segment without data.
const largestFrame = 128

// sender sends TCP segments in a peer's name. It is safe for concurrent use.
type sender struct {
	// frames is a packet socket in the relay's namespace, once hasFrames is set.
	framesMu  sync.RWMutex
	frames    int
	hasFrames bool

	// raw holds a raw socket of the node for each family. Their options change with each packet.
	rawMu sync.Mutex
	raw   map[model.Family]int
}

func (s *sender) open() error {
	s.raw = map[model.Family]int{}
	for family, domain := range map[model.Family]int{model.IPv4: unix.AF_INET, model.IPv6: unix.AF_INET6} {
		fd, err := unix.Socket(domain, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, unix.IPPROTO_RAW)
		if errors.Is(err, unix.EAFNOSUPPORT) {
			continue
		}
		if err != nil {
			return fmt.Errorf("open a raw %s socket: %w", family, err)
		}
		s.raw[family] = fd
	}
	return nil
}

func (s *sender) useFrames(fd int) {
	s.framesMu.Lock()
	defer s.framesMu.Unlock()
	if s.hasFrames {
		_ = unix.Close(s.frames)
	}
	s.frames, s.hasFrames = fd, fd >= 0
}

func (s *sender) close() {
	s.useFrames(-1)
	for _, fd := range s.raw {
		_ = unix.Close(fd)
	}
}

var errNoHeader = errors.New("the segment's header is missing")

// sendFrame sends the segment from the relay's namespace. eBPF reinjects it at the tc hook that captures the packets of
// the peer in whose name it is sent.
func (s *sender) sendFrame(route *contract.Route, header []byte) error {
	if len(header) < frame.TCPSize {
		return errNoHeader
	}
	var buffer [largestFrame]byte
	b := frame.AppendEthernet(buffer[:0], route)
	b = frame.AppendIP(b, route, unix.IPPROTO_TCP, len(header))
	b = frame.AppendTCP(b, route, header)
	s.framesMu.RLock()
	defer s.framesMu.RUnlock()
	if !s.hasFrames {
		return errors.New("the relay has not started")
	}
	return unix.Sendto(s.frames, b, 0, &unix.SockaddrLinklayer{Ifindex: contract.RelayLinkIndex})
}

// sendFromNode sends the segment through the node's OUTPUT hook and routes.
func (s *sender) sendFromNode(route *contract.Route, header []byte, priority, mark uint32) error {
	if len(header) < frame.TCPSize {
		return errNoHeader
	}
	to := route.To.Addr()
	packet := frame.AppendTCP(frame.AppendIP(nil, route, unix.IPPROTO_TCP, len(header)), route, header)
	var address unix.Sockaddr = &unix.SockaddrInet6{Addr: to.As16()}
	if to.Is4() {
		address = &unix.SockaddrInet4{Addr: to.As4()}
	}
	s.rawMu.Lock()
	defer s.rawMu.Unlock()
	fd, open := s.raw[model.FamilyOf(to)]
	if !open {
		return unix.EAFNOSUPPORT
	}
	if err := errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PRIORITY, int(int32(priority))),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_MARK, int(int32(mark))),
	); err != nil {
		return err
	}
	return unix.Sendto(fd, packet, 0, address)
}
