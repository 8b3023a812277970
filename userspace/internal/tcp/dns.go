package tcp

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/dns"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// dnsStreams are the connections whose DNS messages the resolver handles. They are few and short, so each has
// goroutines of its own. None is handed off or passed on in a takeover, since a DNS client expects to reconnect.
type dnsStreams struct {
	resolver *dns.Resolver
	running  sync.WaitGroup

	mu sync.Mutex
	// life is cancelled to make the streams answer what is pending, and close.
	life   context.Context
	cancel context.CancelFunc
}

func newDNSStreams(resolver *dns.Resolver) *dnsStreams {
	s := &dnsStreams{resolver: resolver}
	s.life, s.cancel = context.WithCancel(context.Background())
	return s
}

func (s *dnsStreams) context() context.Context {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.life
}

// end closes the present streams, and any that begin before reopen.
func (s *dnsStreams) end() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cancel()
}

func (s *dnsStreams) reopen() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.life.Err() != nil {
		s.life, s.cancel = context.WithCancel(context.Background())
	}
}

// becomeDNSStream takes a new connection off its loop. It keeps its quota.
func (c *conn) becomeDNSStream() {
	w := c.worker
	w.remove(c)
	w.streams.running.Go(func() {
		defer w.quota.give(c.flow.Client.Addr())
		if err := c.serveDNS(); err != nil && c.logs() {
			c.log("DNS connection reset", slog.String("error", err.Error()))
		}
	})
}

func (c *conn) serveDNS() error {
	w := c.worker
	legs := &dnsLegs{
		worker: w, flow: c.flow, port: c.port, flows: []contract.FlowID{c.flow.ID},
		tried: []netip.AddrPort{c.flow.Endpoint}, endpoints: [dns.MaxLegs]netip.AddrPort{c.flow.Endpoint},
	}
	defer legs.close()
	client, err := toConn(c.client.fd)
	if err != nil {
		c.endpoint.fd.Close()
		return err
	}
	defer client.Close()
	if legs.first, err = toConn(c.endpoint.fd); err != nil {
		return err
	}
	defer legs.first.Close()
	err = w.streams.resolver.ServeStream(w.streams.context(), client, c.flow.Client.Addr(), c.flow.Port, legs)
	if err != nil {
		return err
	}
	return client.SetLinger(-1)
}

// toConn gives the descriptor to the runtime's poller.
func toConn(fd sock.FD) (*net.TCPConn, error) {
	file := os.NewFile(uintptr(fd), "socket")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// dnsLegs implements dns.Endpoints.
type dnsLegs struct {
	*worker
	flow contract.Flow
	port *balance.Port
	// first is the connection that the client's own handshake made.
	first *net.TCPConn

	mu        sync.Mutex
	tried     []netip.AddrPort
	endpoints [dns.MaxLegs]netip.AddrPort
	flows     []contract.FlowID
}

var errNoOtherEndpoint = errors.New("no endpoint is left to try")

func (l *dnsLegs) Dial(ctx context.Context, leg dns.Leg) (net.Conn, error) {
	if leg == 0 {
		return l.first, endInOrder(l.first)
	}
	cause := errNoOtherEndpoint
	for attempt := range l.config.DialTimeouts {
		choice, found := l.pick(leg)
		if !found || ctx.Err() != nil {
			break
		}
		conn, err := l.dial(ctx, choice.Endpoint, l.dialTimeout(attempt, choice.Last))
		if err == nil {
			l.port.Answered(choice.Endpoint, l.flow.Client.Addr(), time.Now())
			return conn, nil
		}
		cause = err
		if ctx.Err() == nil && isEndpointsFault(err) {
			l.port.Failed(choice.Endpoint, l.flow.Client.Addr(), faultOf(err), time.Now())
		}
	}
	return nil, cause
}

// isEndpointsFault reports whether a dial's error counts against the endpoint. A shortage on the node does not, be it
// of descriptors, memory, ports or flow records.
func isEndpointsFault(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, unix.ETIMEDOUT) ||
		errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.EHOSTUNREACH)
}

func (l *dnsLegs) pick(leg dns.Leg) (balance.Choice, bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	choice, found := l.port.Pick(l.flow.Set, l.flow.Client.Addr(), l.tried, time.Now())
	if found {
		l.tried, l.endpoints[leg] = append(l.tried, choice.Endpoint), choice.Endpoint
	}
	return choice, found
}

func (l *dnsLegs) dial(ctx context.Context, endpoint netip.AddrPort, timeout time.Duration) (net.Conn, error) {
	fd, err := l.connect(endpoint)
	if err != nil {
		fd.Close()
		return nil, err
	}
	conn, err := toConn(fd)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err = awaitHandshake(ctx, conn); err == nil {
		err = endInOrder(conn)
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// endInOrder undoes openStream's reset on close, so that closing conn sends a FIN, and turns on keepalives.
func endInOrder(conn *net.TCPConn) error {
	return errors.Join(conn.SetLinger(-1), conn.SetKeepAlive(true))
}

// connect starts a connection to another endpoint, for a hedge. If the client is not on the node, the connection is a
// branch of the client's flow, so that the firewall judges it as that client's. The caller closes the socket, even
// after an error.
func (l *dnsLegs) connect(endpoint netip.AddrPort) (sock.FD, error) {
	family := model.FamilyOf(endpoint.Addr())
	if l.flow.FromNode {
		fd, err := openStream(sock.Open, family)
		if err != nil {
			return fd, err
		}
		return fd, fd.Connect(endpoint)
	}
	branch, err := l.config.Kernel.Branch(&l.flow, endpoint)
	if err != nil {
		return sock.None, err
	}
	l.mu.Lock()
	l.flows = append(l.flows, branch.ID)
	l.mu.Unlock()
	fd, route := sock.None, &branch.ToEndpoint
	err = l.namespace.Within(func() (err error) {
		fd, err = openStream(sock.OpenTransparent, family)
		return err
	})
	if err == nil {
		err = errors.Join(fd.Set(sock.MaxSegment(largestSegment(route))), fd.Bind(route.From))
	}
	if err != nil {
		return fd, err
	}
	return fd, fd.Connect(route.To)
}

func awaitHandshake(ctx context.Context, conn *net.TCPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.SetWriteDeadline(time.Now()) })
	var refusal error
	err = raw.Write(func(fd uintptr) bool {
		refusal = sock.FD(fd).TakeError()
		_, unconnected := unix.Getpeername(int(fd))
		return refusal != nil || unconnected == nil
	})
	if !stop() {
		return ctx.Err()
	}
	return errors.Join(err, refusal)
}

func (l *dnsLegs) EndpointOf(leg dns.Leg) netip.AddrPort {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.endpoints[leg]
}

func (l *dnsLegs) Outrun(leg dns.Leg) {
	l.port.Failed(l.EndpointOf(leg), l.flow.Client.Addr(), balance.Silence, time.Now())
}

// close tells eBPF that the flows have ended. It cannot see that by itself: the resolver adds and rewrites messages, so
// the byte counts on the client's side and on the endpoint's differ.
func (l *dnsLegs) close() {
	for _, id := range l.flows {
		_ = l.config.Kernel.Close(id) // a flow that is gone already needs no closing
	}
}
