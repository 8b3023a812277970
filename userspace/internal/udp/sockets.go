package udp

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

const smallestIPv6MTU = 1280

// sockets holds one IP family's sockets. Those in the node's namespace serve localhost NodePorts, and the DNS hedges
// that the relay sends for the node's own clients.
type sockets struct {
	relay, node receivers
	raw         sock.FD
	nodeOutbox  *sock.Outbox
}

// receivers get the datagrams from either side. eBPF delivers to them whatever the address.
type receivers struct{ clients, endpoints sock.FD }

func newSockets() *sockets {
	none := receivers{sock.None, sock.None}
	return &sockets{relay: none, node: none, raw: sock.None}
}

// open makes the sockets that were not imported.
func (s *sockets) open(family model.Family, namespace *sock.Namespace, lost func(unix.Errno)) (err error) {
	if err := errors.Join(s.node.open(family),
		namespace.WithinFromMain(func() error { return s.relay.open(family) })); err != nil {
		return err
	}
	// The relay must send from any source port, which a UDP socket cannot do, so it sends from a raw socket.
	if s.raw, err = sock.Open(family, unix.SOCK_RAW, unix.IPPROTO_UDP); err != nil {
		return err
	}
	s.nodeOutbox = sock.NewOutbox(s.raw, lost)
	return prepareSender(s.raw, family)
}

func (r *receivers) open(family model.Family) (err error) {
	for _, fd := range []*sock.FD{&r.clients, &r.endpoints} {
		if *fd != sock.None {
			continue
		}
		if *fd, err = sock.Open(family, unix.SOCK_DGRAM, unix.IPPROTO_UDP); err != nil {
			return err
		}
		if err := prepareReceiver(*fd, family); err != nil {
			return err
		}
	}
	return nil
}

func prepareReceiver(fd sock.FD, family model.Family) error {
	destination := sock.Option{Level: unix.SOL_IP, Name: unix.IP_RECVORIGDSTADDR, Value: 1}
	if family == model.IPv6 {
		destination = sock.Option{Level: unix.SOL_IPV6, Name: unix.IPV6_RECVORIGDSTADDR, Value: 1}
	}
	fd.EnlargeReceiveBuffer()
	return errors.Join(fd.Set(destination), fd.BindAnyPort(family))
}

func prepareSender(fd sock.FD, family model.Family) error {
	fd.EnlargeSendBuffer()
	// A datagram that arrived in one piece may exceed the MTU on its way out, so it must be possible to fragment it.
	if family == model.IPv4 {
		fd.Tune(sock.Option{Level: unix.SOL_IP, Name: unix.IP_MTU_DISCOVER, Value: unix.IP_PMTUDISC_DONT})
	} else {
		// IPv6 routers do not fragment, and a pod's link may have a smaller MTU than the node's. So make fragments of
		// the minimum MTU. A datagram that fits the node's link is still sent whole.
		fd.Tune(sock.Option{Level: unix.SOL_IPV6, Name: unix.IPV6_MTU, Value: smallestIPv6MTU})
	}
	// A raw socket receives a copy of every datagram for its local address, and this one is never read. Binding it to
	// loopback excludes most datagrams, and the filter drops the rest.
	dropAll := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}
	return errors.Join(
		unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER,
			&unix.SockFprog{Len: 1, Filter: &dropAll}),
		fd.BindAnyPort(family),
	)
}

func (r receivers) descriptors() contract.Receivers {
	return contract.Receivers{Clients: int(r.clients), Endpoints: int(r.endpoints)}
}

func (s *sockets) close() {
	for _, fd := range []sock.FD{s.relay.clients, s.relay.endpoints, s.node.clients, s.node.endpoints, s.raw} {
		fd.Close()
	}
}

// State is a stopped server, as a successor of any release reads it: each
// family's sockets, with the datagrams that wait in them.
type State map[model.Family]Receivers

// Receivers holds the indexes of one family's sockets in a sock.Bundle.
type Receivers struct {
	Clients       int `json:"clients"`
	Endpoints     int `json:"endpoints"`
	NodeClients   int `json:"nodeClients"`
	NodeEndpoints int `json:"nodeEndpoints"`
}

// Export describes the server, which can carry on afterwards.
func (s *Server) Export(bundle *sock.Bundle) State {
	state := State{}
	for family, set := range s.sockets {
		state[family] = Receivers{
			Clients: bundle.Add(set.relay.clients), Endpoints: bundle.Add(set.relay.endpoints),
			NodeClients: bundle.Add(set.node.clients), NodeEndpoints: bundle.Add(set.node.endpoints),
		}
	}
	return state
}

// Import adopts a predecessor's sockets. After an error, Close lets go of those it had adopted.
func (s *Server) Import(state State, bundle *sock.Bundle) (err error) {
	for family, places := range state {
		set := newSockets()
		s.sockets[family] = set
		for fd, place := range map[*sock.FD]int{
			&set.relay.clients: places.Clients, &set.relay.endpoints: places.Endpoints,
			&set.node.clients: places.NodeClients, &set.node.endpoints: places.NodeEndpoints,
		} {
			if *fd, err = bundle.Take(place); err != nil {
				return fmt.Errorf("import the %s UDP sockets: %w", family, err)
			}
		}
	}
	return nil
}
