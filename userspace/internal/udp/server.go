// Package udp relays datagrams, on one event loop and a few shared sockets.
//
// The kernel's flow table is the record of which client has which endpoint.
// The cache here only saves asking it, so an eviction, a restart or
// a takeover moves no flow.
package udp

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/dns"
	"github.com/sluice-proxy/sluice/userspace/internal/gate"
	"github.com/sluice-proxy/sluice/userspace/internal/meter"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// Server is the UDP half of the relay. Meter and AddTo are safe at any time. The
// other methods need its loop to be stopped.
type Server struct {
	config    contract.Config
	registry  *balance.Registry
	meter     *meter.Meter
	loop      *poll.Loop
	sockets   map[model.Family]*sockets
	namespace *sock.Namespace
	frames    sock.FD
	outbox    *sock.Outbox
	inbox     *sock.Inbox
	cache     cache
	dns       *dns.Loop
	dnsTimer  poll.Timer
	// ripe holds the flows to hand off once their queued datagrams have left.
	ripe []*flow
}

// NewServer returns a server without sockets. The config has its defaults filled in.
func NewServer(config contract.Config, registry *balance.Registry, resolver *dns.Resolver) *Server {
	s := &Server{
		config: config, registry: registry, meter: meter.New(model.UDP),
		sockets: map[model.Family]*sockets{}, frames: sock.None, inbox: sock.NewInbox(), dns: resolver.NewLoop(),
	}
	s.cache.init()
	// The loop runs timers after it has read its sockets, so a query whose answer has already come is not hedged.
	s.dnsTimer.Alarm = poll.AlarmFunc(func() {
		s.dns.Tick(s.loop.Now())
		s.finishTurn()
	})
	return s
}

// Attach gives the server its loop.
func (s *Server) Attach(loop *poll.Loop, gate *gate.Gate) {
	s.loop = loop
	gate.Monitor(loop, s.expire)
}

// Start opens the packet socket that sends from the relay's namespace. The caller still owns the namespace.
func (s *Server) Start(namespace *sock.Namespace) (err error) {
	s.namespace = namespace
	s.frames, err = namespace.OpenFrames()
	s.outbox = sock.NewOutbox(s.frames, s.sendFailed)
	return err
}

// Listen serves the family, on imported sockets if there are any.
func (s *Server) Listen(family model.Family) (node, relay contract.Receivers, err error) {
	set := s.sockets[family]
	if set == nil {
		set = newSockets()
		s.sockets[family] = set
	}
	if err := set.open(family, s.namespace, s.sendFailed); err != nil {
		return node, relay, fmt.Errorf("open the relay's %s UDP sockets: %w", family, err)
	}
	for _, r := range []receivers{set.node, set.relay} {
		err = errors.Join(err, s.watch(r.clients, s.fromClient), s.watch(r.endpoints, s.fromEndpoint))
	}
	return set.node.descriptors(), set.relay.descriptors(), err
}

// batchesPerTurn keeps a flood from one side from starving the other.
const batchesPerTurn = 8

func (s *Server) watch(fd sock.FD, handle func(from, to netip.AddrPort, payload []byte)) error {
	// Datagrams carry no arrival time here. The time for which the socket has had a backlog is an upper bound on their
	// wait, and is reported in its place.
	var backlogSince time.Time
	return s.loop.Watch(fd, unix.EPOLLIN, poll.HandlerFunc(func(uint32) {
		for range batchesPerTurn {
			count, more := s.inbox.Receive(fd)
			for i := range count {
				handle(s.inbox.Datagram(i))
			}
			s.finishTurn()
			if !more {
				backlogSince = time.Time{}
				return
			}
		}
		if backlogSince.IsZero() {
			backlogSince = s.loop.Now()
		}
		s.loop.NoteDelay(s.loop.Now().Sub(backlogSince))
	}))
}

func (s *Server) finishTurn() {
	if next := s.dns.Next(); next.IsZero() {
		s.loop.Cancel(&s.dnsTimer)
	} else {
		s.loop.At(&s.dnsTimer, next)
	}
	s.outbox.Flush()
	for _, set := range s.sockets {
		set.nodeOutbox.Flush()
	}
	for _, f := range s.ripe {
		s.handOff(f)
	}
	clear(s.ripe)
	s.ripe = s.ripe[:0]
}

func (s *Server) send(route *contract.Route, payload []byte) {
	if route.OnNode {
		s.sockets[model.FamilyOf(route.To.Addr())].nodeOutbox.Add(route, payload)
		return
	}
	s.outbox.Add(route, payload)
}

func (s *Server) sendFailed(errno unix.Errno) {
	s.meter.Failure(netip.AddrPort{}, contract.FailedSend)
	if s.logs() {
		s.config.Log.Log(context.Background(), contract.LevelFlow, "cannot send a datagram", "error", errno.Error())
	}
}

// logs guards each call of log, whose arguments would allocate.
func (s *Server) logs() bool { return s.config.Log.Enabled(context.Background(), contract.LevelFlow) }

func (s *Server) log(f *flow, message string, attrs ...slog.Attr) {
	s.config.Log.LogAttrs(context.Background(), contract.LevelFlow, message, append([]slog.Attr{
		slog.String("service", f.port.Spec().Key.String()),
		slog.String("client", f.Client.String()),
		slog.String("frontend", f.Frontend.String()),
		slog.String("endpoint", f.Endpoint.String()),
	}, attrs...)...)
}

// Close closes every descriptor. A socket lives on if another process holds it.
func (s *Server) Close() {
	for _, set := range s.sockets {
		set.close()
	}
	clear(s.sockets)
	s.frames.Close()
	s.frames = sock.None
}

// Meter returns the server's counters.
func (s *Server) Meter() *meter.Meter { return s.meter }

// AddTo fills in the server's gauges.
func (s *Server) AddTo(stats *contract.Stats) {
	stats.UDP.Active, stats.UDP.Capacity = int(s.cache.size.Load()), s.config.UDPFlows
}
