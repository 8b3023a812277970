package udp

import (
	"errors"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// socketBuffer holds a burst from all clients together, or what waits for neighbours that are down.
const socketBuffer = 8 << 20

const smallestIPv6MTU = 1280

// sockets are one family's. eBPF delivers to the first two whatever the address.
type sockets struct {
	clients, endpoints, raw sock.FD
	outbox                  *sock.Outbox
}

func newSockets() *sockets { return &sockets{clients: sock.None, endpoints: sock.None, raw: sock.None} }

// open makes the sockets that were not imported.
func (s *sockets) open(family model.Family, config contract.Config, lost func(unix.Errno)) (err error) {
	for _, fd := range []*sock.FD{&s.clients, &s.endpoints} {
		if *fd == sock.None {
			if *fd, err = sock.Open(family, unix.SOCK_DGRAM, unix.IPPROTO_UDP, config.Mark); err == nil {
				err = prepareReceiver(*fd, family, config.Port)
			}
		}
		if err != nil {
			return err
		}
	}
	if s.raw, err = sock.Open(family, unix.SOCK_RAW, unix.IPPROTO_UDP, config.Mark); err != nil {
		return err
	}
	s.outbox = sock.NewOutbox(s.raw, lost)
	return prepareSender(s.raw, family)
}

func prepareReceiver(fd sock.FD, family model.Family, port uint16) error {
	destination := sock.Option{Level: unix.SOL_IP, Name: unix.IP_RECVORIGDSTADDR, Value: 1}
	if family == model.IPv6 {
		destination = sock.Option{Level: unix.SOL_IPV6, Name: unix.IPV6_RECVORIGDSTADDR, Value: 1}
	}
	enlarge(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF)
	if err := fd.Set(destination, sock.Option{Level: unix.SOL_SOCKET, Name: unix.SO_REUSEADDR, Value: 1}); err != nil {
		return err
	}
	addr := netip.AddrPortFrom(sock.Loopback(family), port)
	if err := fd.Bind(addr); err != nil {
		return fmt.Errorf("bind to %s (--relay-port chooses another port): %w", addr, err)
	}
	return nil
}

func prepareSender(fd sock.FD, family model.Family) error {
	enlarge(fd, unix.SO_SNDBUFFORCE, unix.SO_SNDBUF)
	// A datagram that was whole when it came in may not fit the way out.
	if family == model.IPv4 {
		fd.Tune(sock.Option{Level: unix.SOL_IP, Name: unix.IP_MTU_DISCOVER, Value: unix.IP_PMTUDISC_DONT})
	} else {
		// No router may cut the pieces smaller, and a pod's link may be narrower than
		// the node's. This sizes them, and leaves alone a datagram that fits.
		fd.Tune(sock.Option{Level: unix.SOL_IPV6, Name: unix.IPV6_MTU, Value: smallestIPv6MTU})
	}
	// A raw socket gets a copy of each datagram for its address. This one has an
	// address that few are for, and a filter that drops those.
	dropAll := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
	clock := struct{ id, flags uint32 }{id: unix.CLOCK_MONOTONIC}
	return errors.Join(
		unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &dropAll}),
		fd.Bind(netip.AddrPortFrom(sock.Loopback(family), 0)),
		unix.SetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_TXTIME, unsafe.String((*byte)(unsafe.Pointer(&clock)), unsafe.Sizeof(clock))),
	)
}

// enlarge goes past the system's limit where the process may.
func enlarge(fd sock.FD, forced, limited int) {
	if fd.Set(sock.Option{Level: unix.SOL_SOCKET, Name: forced, Value: socketBuffer}) != nil {
		fd.Tune(sock.Option{Level: unix.SOL_SOCKET, Name: limited, Value: socketBuffer})
	}
}

func (s *sockets) close() {
	s.clients.Close()
	s.endpoints.Close()
	s.raw.Close()
}

// State is a stopped server, as a successor of any release reads it: each
// family's sockets, with the datagrams that wait in them.
type State map[model.Family]Receivers

// Receivers are places in a sock.Bundle.
type Receivers struct {
	Clients   int `json:"clients"`
	Endpoints int `json:"endpoints"`
}

// Export describes the server, which can carry on afterwards.
func (s *Server) Export(bundle *sock.Bundle) State {
	state := State{}
	for family, set := range s.sockets {
		state[family] = Receivers{Clients: bundle.Add(set.clients), Endpoints: bundle.Add(set.endpoints)}
	}
	return state
}

// Import adopts a predecessor's sockets. After an error, Close lets go of those it had adopted.
func (s *Server) Import(state State, bundle *sock.Bundle) (err error) {
	for family, places := range state {
		set := newSockets()
		s.sockets[family] = set
		if set.clients, err = bundle.TakeBoundTo(places.Clients, s.config.Port); err == nil {
			set.endpoints, err = bundle.TakeBoundTo(places.Endpoints, s.config.Port)
		}
		if err != nil {
			return fmt.Errorf("import the %s UDP sockets: %w", family, err)
		}
	}
	return nil
}
