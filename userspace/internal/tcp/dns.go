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
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/dns"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// dnsStreams are the connections whose messages the resolver follows. They are
// few and short, so each has goroutines of its own. None is handed off or
// exported: a DNS client expects to reconnect.
type dnsStreams struct {
	resolver *dns.Resolver
	ctx      context.Context
	end      context.CancelFunc
	running  sync.WaitGroup
}

func newDNSStreams(resolver *dns.Resolver) *dnsStreams {
	ctx, cancel := context.WithCancel(context.Background())
	return &dnsStreams{resolver: resolver, ctx: ctx, end: cancel}
}

// becomeDNSStream takes a new connection off its loop. It keeps its quota.
func (c *conn) becomeDNSStream() {
	w := c.worker
	w.remove(c)
	c.client.fd.FlushAck()
	w.streams.running.Go(func() {
		defer w.quota.give(c.flow.Client.Addr())
		legs := &dnsLegs{worker: w, flow: c.flow, port: c.port, flows: []contract.FlowID{c.flow.ID}}
		defer legs.close()
		client, err := toConn(c.client.fd)
		if err == nil {
			defer client.Close()
			err = w.streams.resolver.ServeStream(w.streams.ctx, client, c.flow.Client.Addr(), c.flow.Port, legs)
		}
		if err == nil {
			_ = client.SetLinger(-1) // failing that, the client gets a reset
		} else if c.logs() {
			c.log("DNS connection reset", slog.String("error", err.Error()))
		}
	})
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

	mu        sync.Mutex
	tried     []netip.AddrPort
	endpoints [dns.MaxLegs]netip.AddrPort
	flows     []contract.FlowID
}

var errNoOtherEndpoint = errors.New("no endpoint is left to try")

func (l *dnsLegs) Dial(ctx context.Context, leg dns.Leg) (net.Conn, error) {
	cause := errNoOtherEndpoint
	for attempt := range l.config.DialTimeouts {
		choice, found := l.pick(leg)
		if !found || ctx.Err() != nil {
			break
		}
		conn, err := l.dial(ctx, leg, choice.Endpoint, l.dialTimeout(attempt, choice.Last))
		if err == nil {
			l.port.Answered(choice.Endpoint)
			return conn, nil
		}
		if cause = err; ctx.Err() == nil {
			l.port.Failed(choice.Endpoint, time.Now())
		}
	}
	if leg == 0 {
		l.meter.Failure(l.port.Traffic(), l.flow.Frontend, contract.FailedDial)
	}
	return nil, cause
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

func (l *dnsLegs) dial(ctx context.Context, leg dns.Leg, endpoint netip.AddrPort, timeout time.Duration) (net.Conn, error) {
	flow := l.flow
	if leg > 0 {
		var err error
		if flow, err = l.config.Kernel.Branch(flow.ID, endpoint); err != nil {
			return nil, err
		}
		l.mu.Lock()
		l.flows = append(l.flows, flow.ID)
		l.mu.Unlock()
	}
	fd, _, err := l.connect(flow.ID, endpoint)
	if err != nil {
		return nil, err
	}
	conn, err := toConn(fd)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := awaitHandshake(ctx, conn); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, errors.Join(conn.SetLinger(-1), conn.SetKeepAlive(true))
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

func (l *dnsLegs) Outrun(leg dns.Leg) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.port.Failed(l.endpoints[leg], time.Now())
}

// close lets the flows expire. Their byte counts differ between the legs, so the
// table cannot tell by itself that they have ended.
func (l *dnsLegs) close() {
	for _, id := range l.flows {
		_ = l.config.Kernel.Close(id) // one that has gone already is as good
	}
}
