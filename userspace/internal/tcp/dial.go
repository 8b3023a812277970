package tcp

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// sourceAttempts bounds the search for a source port that no host socket holds.
const sourceAttempts = 16

// dial starts the next attempt. The cause is what ended the one before.
func (c *conn) dial(cause error) {
	w := c.worker
	attempt := len(c.tried)
	if attempt >= len(w.config.DialTimeouts) {
		c.fail(contract.FailedDial, cause)
		return
	}
	choice, found := c.port.Pick(c.flow.Set, c.flow.Client.Addr(), c.tried, w.loop.Now())
	switch {
	case !found && attempt == 0:
		c.fail(contract.FailedNoEndpoint, nil)
		return
	case !found:
		c.fail(contract.FailedDial, cause)
		return
	case attempt > 0:
		w.meter.DialRetry(c.port.Traffic())
	}
	var err error
	c.flow.Endpoint = choice.Endpoint
	if c.endpoint.fd, c.flow.Source, err = w.connect(c.flow.ID, choice.Endpoint, deferDialAck); err == nil {
		err = c.endpoint.watch()
	}
	if err != nil {
		c.dialFailed(err)
		return
	}
	w.loop.After(&c.timer, w.dialTimeout(attempt, choice.Last))
}

func (s *Server) dialTimeout(attempt int, last bool) time.Duration {
	if last || attempt >= len(s.config.DialTimeouts)-1 {
		return s.longestTimeout
	}
	return s.config.DialTimeouts[attempt]
}

// connect starts a connection from the source that the flow table reserves.
func (s *Server) connect(id contract.FlowID, endpoint netip.AddrPort, options ...sock.Option) (sock.FD, netip.AddrPort, error) {
	for range sourceAttempts {
		source, err := s.config.Kernel.Connect(id, endpoint)
		if err != nil {
			return sock.None, source, err
		}
		fd, err := s.openSocket(model.FamilyOf(endpoint.Addr()))
		if err != nil {
			return sock.None, source, err
		}
		// With an endpoint on this node, the handshake is over before connect returns.
		fd.Tune(options...)
		if err = fd.Bind(source); err == nil {
			err = fd.Connect(endpoint)
		}
		if err == nil {
			return fd, source, nil
		}
		fd.Close()
		if !errors.Is(err, unix.EADDRINUSE) && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return sock.None, source, fmt.Errorf("connect: %w", err)
		}
	}
	return sock.None, netip.AddrPort{}, contract.ErrNoPort
}

func (c *conn) checkDial() {
	switch {
	case c.endpoint.fault != 0 && !c.endpoint.wasConnected():
		c.dialFailed(c.endpoint.fault)
	case c.endpoint.writable:
		c.connected()
	}
}

// wasConnected tells a server that accepted and then reset the connection from
// one that refused it. The first may have spoken, and is not to be replaced.
func (s *side) wasConnected() bool { return s.fault == unix.ECONNRESET || s.fault == unix.EPIPE }

func (c *conn) dialFailed(err error) {
	w := c.worker
	if c.logs() {
		c.log("dial failed", slog.String("error", err.Error()))
	}
	switch {
	case c.sourceClashed(err):
		c.closeEndpoint()
		c.dial(err)
		return
	case isShortage(err):
		w.quota.shortage(w.loop.Now())
		c.fail(contract.FailedOverload, err)
		return
	case errors.Is(err, contract.ErrNoFlow):
		c.fail(contract.FailedNoFlow, err)
		return
	case errors.Is(err, contract.ErrFull):
		c.fail(contract.FailedOverload, err)
		return
	case errors.Is(err, contract.ErrNoPort):
		// The endpoint is not to blame, and another may have ports to spare.
		w.meter.Failure(nil, netip.AddrPort{}, contract.FailedNoPort)
	default:
		c.port.Failed(c.flow.Endpoint, w.loop.Now())
	}
	c.closeEndpoint()
	c.tried = append(c.tried, c.flow.Endpoint)
	c.dial(err)
}

func (c *conn) closeEndpoint() {
	c.endpoint.close()
	c.endpoint = side{conn: c, fd: sock.None}
}

// sourceClashed reports whether it was eBPF that refused the dial, and a new source port is worth a try.
func (c *conn) sourceClashed(err error) bool {
	if !errors.Is(err, unix.ECONNREFUSED) || c.clashes >= sourceAttempts {
		return false
	}
	c.clashes++
	flow, err := c.worker.config.Kernel.Find(model.TCP, c.flow.Client, c.flow.Frontend)
	return err == nil && flow.Clashed
}

// isShortage reports whether the node itself has run out of something. ENOSPC is
// the limit on epoll watches.
func isShortage(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return errno == unix.EMFILE || errno == unix.ENFILE || errno == unix.ENOMEM || errno == unix.ENOBUFS || errno == unix.ENOSPC
}

func (c *conn) connected() {
	c.phase, c.tried = copying, nil
	c.port.Answered(c.flow.Endpoint)
	if c.logs() {
		c.log("connection relayed", slog.String("source", c.flow.Source.String()))
	}
	// The request has usually arrived by now. Reading it before the socket is
	// watched saves a turn of the loop.
	c.client.readable = true
	if c.advance(); c.phase == ended {
		return
	}
	if c.phase == copying {
		c.deferAcks()
	}
	if err := c.client.watch(); err != nil {
		c.fail(contract.FailedOverload, err)
		return
	}
	c.suspectIfDeparted()
}
