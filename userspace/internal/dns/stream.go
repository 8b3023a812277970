package dns

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

const (
	// writeTimeout ends a stream whose peer has stopped reading.
	writeTimeout = 10 * time.Second
	// A stream that is told to end first waits endQuiet for a query that is on its
	// way, and at most endGrace for the answers.
	endQuiet = 20 * time.Millisecond
	endGrace = 2 * time.Second
)

// Endpoints opens the legs of a TCP flow.
type Endpoints interface {
	// Dial connects a leg. It is called once for each, on any goroutine.
	Dial(ctx context.Context, leg Leg) (net.Conn, error)
	// EndpointOf returns the address that a leg was last dialled at.
	EndpointOf(leg Leg) netip.AddrPort
	// Outrun says that the leg kept silent while another one answered.
	Outrun(leg Leg)
}

// stream is the Link of a TCP flow. One goroutine runs the session and writes;
// each connection has another that reads.
type stream struct {
	// life ends when the stream must stop, whatever it is doing.
	life      context.Context
	workers   sync.WaitGroup
	endpoints Endpoints
	session   *Session

	client   net.Conn
	legs     [MaxLegs]streamLeg
	arrivals chan arrival
	// clientDone is true after the client's FIN, and finSent once that was passed on.
	clientDone, finSent bool
	// broken is the error of a write to the client.
	broken error
}

type streamLeg struct {
	conn net.Conn
	// backlog holds the messages to send once the leg is connected.
	backlog     [][]byte
	begun, lost bool
}

// arrival is one of: a message, a leg's new connection, and the end of either.
type arrival struct {
	fromClient bool
	leg        Leg
	msg        []byte
	conn       net.Conn
	err        error
}

// ServeStream relays a client's TCP connection until either side ends it. It
// leaves conn open, and an error means that conn should be reset. When ctx is done
// it answers what is pending and returns: DNS clients expect to reconnect.
func (r *Resolver) ServeStream(
	ctx context.Context, conn net.Conn, client netip.Addr, port model.PortID, endpoints Endpoints,
) error {
	life, stop := context.WithCancel(context.WithoutCancel(ctx))
	s := &stream{life: life, endpoints: endpoints, client: conn, arrivals: make(chan arrival)}
	defer s.workers.Wait()
	defer stop()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(endGrace, stop) })()

	first, err := endpoints.Dial(life, 0)
	if err != nil {
		return fmt.Errorf("dial a DNS endpoint: %w", err)
	}
	s.legs[0] = streamLeg{conn: first, begun: true}
	s.workers.Go(func() { s.readLeg(0, first) })
	s.workers.Go(func() { s.read(arrival{fromClient: true}, conn) })
	s.workers.Go(func() {
		<-life.Done()
		_ = conn.SetDeadline(time.Now())
	})

	s.session = r.NewLoop().NewSession(client, port, s)
	s.session.stream = true
	defer s.session.Close()
	return s.run(ctx)
}

func (s *stream) run(ctx context.Context) error {
	timer := time.NewTimer(0)
	defer timer.Stop()
	told, ending := ctx.Done(), false
	var quiet <-chan time.Time
	for {
		if next := s.session.loop.Tick(time.Now()); !next.IsZero() {
			timer.Reset(time.Until(next))
		}
		if s.broken != nil {
			return fmt.Errorf("write to a DNS client: %w", s.broken)
		}
		if len(s.session.pending) == 0 && (ending || s.clientDone) {
			// An untracked query may still await its reply. In that case send the endpoints a FIN, and relay until they
			// close.
			if !s.session.unfollowed {
				return nil
			}
			s.closeWrites()
		}
		select {
		case got := <-s.arrivals:
			if over, err := s.handle(got); over {
				return err
			}
		case <-timer.C:
		case <-told:
			told, quiet = nil, time.After(endQuiet)
		case <-quiet:
			ending = true
		case <-s.life.Done():
			return nil
		}
	}
}

// handle reports whether the arrival ends the stream.
func (s *stream) handle(got arrival) (over bool, err error) {
	switch {
	case got.conn != nil:
		leg := &s.legs[got.leg]
		leg.conn = got.conn
		for _, msg := range leg.backlog {
			s.ToEndpoint(got.leg, msg)
		}
		leg.backlog = nil
	case got.err == nil && got.fromClient:
		s.session.Query(got.msg, time.Now())
	case got.err == nil:
		s.session.Reply(got.leg, got.msg, time.Now())
	case got.fromClient && errors.Is(got.err, io.EOF):
		s.clientDone = true
	case got.fromClient:
		return true, fmt.Errorf("read from a DNS client: %w", got.err)
	case got.leg != s.session.favourite:
		s.legs[got.leg] = streamLeg{begun: true, lost: true}
	case errors.Is(got.err, io.EOF):
		return true, nil
	default:
		return true, fmt.Errorf("read from a DNS endpoint: %w", got.err)
	}
	return false, nil
}

func (s *stream) closeWrites() {
	if s.finSent {
		return
	}
	s.finSent = true
	for _, leg := range s.legs {
		if conn, ok := leg.conn.(interface{ CloseWrite() error }); ok {
			_ = conn.CloseWrite() // Its reader reports a broken connection.
		}
	}
}

func (s *stream) ToEndpoint(id Leg, msg []byte) bool {
	leg := &s.legs[id]
	switch {
	case leg.lost:
		return false
	case leg.conn != nil:
		if s.write(leg.conn, msg) != nil {
			// Closing wakes its reader, which reports the loss.
			leg.lost = true
			_ = leg.conn.Close()
		}
		return !leg.lost
	case !leg.begun:
		leg.begun = true
		s.workers.Go(func() { s.dial(id) })
	}
	if len(leg.backlog) >= maxPendingOfSession {
		return false
	}
	leg.backlog = append(leg.backlog, append([]byte(nil), msg...))
	return true
}

func (s *stream) ToClient(msg []byte) {
	if s.broken == nil {
		s.broken = s.write(s.client, msg)
	}
}

func (s *stream) EndpointOf(leg Leg) netip.AddrPort { return s.endpoints.EndpointOf(leg) }

func (s *stream) Outrun(leg Leg) { s.endpoints.Outrun(leg) }

func (s *stream) write(conn net.Conn, msg []byte) error {
	// Check life after setting the deadline. The end of life interrupts writes with an expired deadline, which this
	// call may just have overwritten.
	if err := errors.Join(conn.SetWriteDeadline(time.Now().Add(writeTimeout)), s.life.Err()); err != nil {
		return err
	}
	frame := binary.BigEndian.AppendUint16(make([]byte, 0, 2+len(msg)), uint16(len(msg)))
	_, err := conn.Write(append(frame, msg...))
	return err
}

func (s *stream) dial(leg Leg) {
	conn, err := s.endpoints.Dial(s.life, leg)
	if err != nil {
		s.report(arrival{leg: leg, err: err})
		return
	}
	s.report(arrival{leg: leg, conn: conn})
	s.readLeg(leg, conn)
}

// readLeg owns conn, and closes it.
func (s *stream) readLeg(leg Leg, conn net.Conn) {
	s.workers.Go(func() {
		<-s.life.Done()
		_ = conn.Close()
	})
	s.read(arrival{leg: leg}, conn)
}

func (s *stream) read(from arrival, conn net.Conn) {
	reader := bufio.NewReaderSize(conn, 1024)
	for from.err == nil {
		from.msg, from.err = readFrame(reader)
		if !s.report(from) {
			return
		}
	}
}

func (s *stream) report(got arrival) bool {
	if s.life.Err() != nil {
		return false
	}
	select {
	case s.arrivals <- got:
		return true
	case <-s.life.Done():
		return false
	}
}

// readFrame returns io.EOF only between messages. It allocates as the bytes come,
// so a length alone reserves nothing.
func readFrame(reader io.Reader) ([]byte, error) {
	var prefix [2]byte
	if _, err := io.ReadFull(reader, prefix[:]); err != nil {
		return nil, err
	}
	size := int(uint16At(prefix[:], 0))
	msg, err := io.ReadAll(io.LimitReader(reader, int64(size)))
	if err == nil && len(msg) < size {
		err = io.ErrUnexpectedEOF
	}
	return msg, err
}
