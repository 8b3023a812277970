// Package tcp relays connections.
//
//	dial.go       the client's SYN goes to one endpoint after another, until one accepts
//	hold.go       where none does, the SYN may wait for one
//	splice.go     the relay makes a socket for each peer, with the other peer's numbers
//	localhost.go  the same two steps for a localhost NodePort, with ordinary sockets
//	proxy.go      the endpoint may first get a PROXY header
//	copy.go       bytes move between the sockets, on one event loop
//	handoff.go    the kernel takes a connection that lives on
//	end.go        or else it ends here
package tcp

import (
	"slices"
	"sync/atomic"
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

// Server is the TCP half of the relay. Hurry, Resume, Active and AddTo are safe at any
// time. The other methods need its loops to be stopped.
type Server struct {
	config         contract.Config
	longestTimeout time.Duration
	registry       *balance.Registry
	gate           *gate.Gate
	quota          *quota
	held           atomic.Int64 // bytes in memory that wait for slow readers
	listeners      map[model.Family]sock.FD
	namespace      *sock.Namespace
	dialer         *dialer
	workers        []*worker
	streams        *dnsStreams
}

// NewServer returns a server that keeps within the given number of descriptors.
// The config has its defaults filled in.
func NewServer(
	config contract.Config, registry *balance.Registry, gate *gate.Gate, resolver *dns.Resolver, descriptors int,
) *Server {
	pipes := min(mostPipes, descriptors/64/config.Loops)
	s := &Server{
		config: config, longestTimeout: slices.Max(config.DialTimeouts), registry: registry, gate: gate,
		quota:     newQuota(descriptors/2-pipes*config.Loops, gate),
		listeners: map[model.Family]sock.FD{},
		streams:   newDNSStreams(resolver),
	}
	for range config.Loops {
		s.workers = append(s.workers, newWorker(s, pipes))
	}
	s.dialer = newDialer(s.workers[0])
	return s
}

// Attach gives the server its loops, one for each of Config.Loops.
func (s *Server) Attach(loops []*poll.Loop) {
	for i, w := range s.workers {
		w.loop = loops[i]
		s.gate.Monitor(w.loop, w.chores)
	}
}

// Start has the server take up handshakes once its loops run. The namespace stays the caller's.
func (s *Server) Start(namespace *sock.Namespace) error {
	s.namespace = namespace
	return s.dialer.watchHandshakes()
}

// keepalive detects a vanished peer within three minutes. The peers cannot do that for themselves, because the relay's
// sockets answer their keepalive probes.
var keepalive = []sock.Option{
	{Level: unix.SOL_TCP, Name: unix.TCP_KEEPIDLE, Value: 60},
	{Level: unix.SOL_TCP, Name: unix.TCP_KEEPINTVL, Value: 15},
	{Level: unix.SOL_TCP, Name: unix.TCP_KEEPCNT, Value: 8},
	{Level: unix.SOL_SOCKET, Name: unix.SO_KEEPALIVE, Value: 1},
}

var (
	reuseAddress = sock.Option{Level: unix.SOL_SOCKET, Name: unix.SO_REUSEADDR, Value: 1}
	noDelay      = sock.Option{Level: unix.SOL_TCP, Name: unix.TCP_NODELAY, Value: 1}
	// Without this a read would drop an urgent byte from the stream.
	urgentInline = sock.Option{Level: unix.SOL_SOCKET, Name: unix.SO_OOBINLINE, Value: 1}
)

// Hurry empties the relay as far as it can. It ends the DNS connections, leaves the handshakes to the kernel, and
// offers at once each connection that may be handed off.
func (s *Server) Hurry() {
	s.streams.end()
	s.dialer.loop.Post(func() {
		for _, d := range s.dialer.dials {
			if !d.flow.IsLocalhost() {
				d.leaveToKernel(nil)
			}
		}
	})
	for _, w := range s.workers {
		w.loop.Post(func() { w.each((*conn).hurry) })
	}
}

// Resume lets new DNS connections last again, after Hurry.
func (s *Server) Resume() { s.streams.reopen() }

// Reset ends every connection with a reset.
func (s *Server) Reset() {
	for _, w := range s.workers {
		w.loop.RunPosted()
		w.each(func(c *conn) { c.fail(contract.FailedShutdown, nil) })
	}
}

// Close closes every descriptor. A socket lives on if another process holds it.
func (s *Server) Close() {
	s.streams.end()
	for _, d := range s.dialer.dials {
		d.end()
	}
	for _, w := range s.workers {
		w.each((*conn).release)
		w.pipes.trim()
	}
	for _, listener := range s.listeners {
		listener.Close()
	}
	clear(s.listeners)
}

// Wait returns once the DNS connections have ended, which takes a moment after Close.
func (s *Server) Wait() { s.streams.running.Wait() }

// Active returns the number of connections.
func (s *Server) Active() int { return s.quota.inUse() }

// Meters returns the server's counters.
func (s *Server) Meters() []*meter.Meter {
	meters := make([]*meter.Meter, len(s.workers))
	for i, w := range s.workers {
		meters[i] = w.meter
	}
	return meters
}

// AddTo fills in the server's gauges.
func (s *Server) AddTo(stats *contract.Stats) {
	stats.TCP.Active, stats.TCP.Capacity = s.Active(), s.quota.capacity
	s.dialer.holds.addTo(stats)
	stats.Buffered = int(s.held.Load())
}
