package tcp

import (
	"errors"
	"log/slog"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/userspace/internal/balance"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

type phase uint8

const (
	copying  phase = iota // both peers are connected
	flushing              // one peer has failed, and the other is owed its last bytes and a reset
	ended
)

// conn is one relayed connection.
type conn struct {
	worker           *worker
	index            int // in worker.conns
	flow             contract.Flow
	port             *balance.Port
	client, endpoint side
	phase            phase
	started          time.Time
	// timer schedules the next hand-off offer or check of the client's handshake while copying, and the next check of
	// the backlog while flushing.
	timer poll.Timer
	offer offer
	flush progress
	// probed is true once TCP keepalives are on. They are turned on late, since most connections end before they need
	// any.
	probed bool
	// unconfirmed is true while a PROXY header waits for the end of the client's handshake.
	unconfirmed bool
	// suspicion is the timer of checkSilence. It is set only while the endpoint is no longer in its Service.
	suspicion *poll.Timer
}

// side is one socket, and the stream that is read from it.
type side struct {
	conn *conn
	fd   sock.FD
	// epoll is edge-triggered, so readable and writable stay true from an event until a read or write finds otherwise.
	readable, writable bool
	watched            bool
	// The stream ends in three steps. hungUp: the peer will send no more. spent: all that it sent has been read.
	// passed: its FIN has been passed on to the other side.
	hungUp, spent, passed bool
	urgent                bool // the peer uses urgent data
	bulk                  bool // the stream is worth splicing
	// writes counts up to two. TCP_NODELAY is set only before the second write, since Nagle's algorithm never delays
	// the first. That saves a short connection a system call.
	writes uint8
	// fault is the socket's first error. The kernel reports it only once.
	fault unix.Errno
	// held and pipe keep bytes that were read here and that the other side's socket has not yet taken. At most one of
	// them is in use.
	held  []byte
	pipe  *pipe
	bytes uint64
}

const sideEvents = unix.EPOLLIN | unix.EPOLLOUT | unix.EPOLLPRI | unix.EPOLLRDHUP | unix.EPOLLET

// newConn may be called from any loop. The caller has taken the client's quota.
func (w *worker) newConn(flow contract.Flow, now time.Time) *conn {
	c := &conn{worker: w, flow: flow, port: w.registry.Port(flow.Port), started: now}
	c.client = side{conn: c, fd: sock.None}
	c.endpoint = side{conn: c, fd: sock.None}
	c.timer.Alarm = c
	w.load.Add(1)
	return c
}

func (s *side) other() *side {
	if s == &s.conn.client {
		return &s.conn.endpoint
	}
	return &s.conn.client
}

func (s *side) watch() error {
	s.watched = true
	return s.conn.worker.loop.Watch(s.fd, sideEvents, s)
}

// Ready handles the socket's events.
func (s *side) Ready(events uint32) {
	if events&unix.EPOLLERR != 0 {
		s.noteError(s.fd.TakeError())
	}
	s.readable = s.readable || events&(unix.EPOLLIN|unix.EPOLLPRI|unix.EPOLLHUP) != 0
	s.writable = s.writable || events&unix.EPOLLOUT != 0
	s.hungUp = s.hungUp || events&unix.EPOLLRDHUP != 0
	s.urgent = s.urgent || events&unix.EPOLLPRI != 0
	s.conn.advance()
}

func (s *side) noteError(err error) {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		s.noteFault(errno)
	}
}

func (s *side) noteFault(errno unix.Errno) {
	if s.fault == 0 && errno != 0 {
		s.fault, s.readable = errno, true
	}
}

// Due handles the timer.
func (c *conn) Due() {
	switch c.phase {
	case copying:
		if c.unconfirmed {
			c.pollConfirmation()
		} else {
			c.mature()
		}
	case flushing:
		c.checkFlush()
	case ended:
	}
}

// mature tries to hand off a connection that has reached the hand-off delay, and turns on keepalives if it stays.
func (c *conn) mature() {
	if c.worker.config.Handoff {
		c.pursueHandoff()
	}
	if c.phase == copying {
		c.probe()
	}
}

func (c *conn) probe() {
	if !c.probed {
		c.probed = true
		c.client.fd.Tune(keepalive...)
		c.endpoint.fd.Tune(keepalive...)
	}
}

func (c *conn) logs() bool { return c.worker.logs() }

func (c *conn) log(message string, attrs ...slog.Attr) {
	c.worker.logFlow(message, &c.flow, c.port, attrs...)
}
