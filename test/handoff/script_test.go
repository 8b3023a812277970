// Package handoff tries to make a hand-off visible to the peers of a connection.
package handoff

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"syscall"
	"time"

	"github.com/sluice-proxy/sluice/internal/netlab/echo"
)

type side int

const (
	client side = iota
	server
)

// step is a pause, and then so many bytes from each side at once.
type step struct {
	pause time.Duration
	sizes [2]int64
}

// script is what both peers derive from a connection's seed.
type script struct {
	seed  uint64
	steps []step
	// ender closes or resets first. After a close, the other sends its tail.
	ender side
	reset bool
	tail  int64
}

func randomSize(random *rand.Rand) int64 {
	largest := []int64{10, 10, 2000, 2000, 2000, 30_000, 30_000, 300_000}[random.IntN(8)]
	return 1 + random.Int64N(largest)
}

func newScript(seed uint64) script {
	random := rand.New(rand.NewPCG(seed, 0))
	s := script{
		seed: seed, ender: side(random.IntN(2)), reset: random.IntN(5) == 0,
		tail: random.Int64N(2) * randomSize(random),
	}
	for range 1 + random.IntN(10) {
		next := step{pause: time.Duration(random.Int64N(2) * random.Int64N(int64(20*time.Millisecond)))}
		for directions := 1 + random.IntN(3); directions > 0; directions &= directions - 1 {
			next.sizes[1-directions&1] = randomSize(random)
		}
		s.steps = append(s.steps, next)
	}
	return s
}

func (s script) pattern(step int, from side) uint64 {
	return s.seed<<8 | uint64(step)<<1 | uint64(from)
}

func (s script) play(conn *net.TCPConn, me side) error {
	for i, step := range s.steps {
		time.Sleep(step.pause)
		sent := make(chan error, 1)
		go func() {
			_, err := io.CopyN(conn, echo.Pattern(s.pattern(i, me)), step.sizes[me])
			sent <- err
		}()
		if err := errors.Join(echo.Verify(conn, s.pattern(i, 1-me), step.sizes[1-me]), <-sent); err != nil {
			return fmt.Errorf("step %d of %+v: %w", i, s, err)
		}
	}
	end := s.endInOrder
	if s.reset {
		end = s.endWithReset
	}
	if err := end(conn, me); err != nil {
		return fmt.Errorf("the end of %+v: %w", s, err)
	}
	return nil
}

func (s script) endInOrder(conn *net.TCPConn, me side) error {
	pattern := s.pattern(len(s.steps), 0)
	if me == s.ender {
		return errors.Join(conn.CloseWrite(), echo.Verify(conn, pattern, s.tail), expectEnd(conn))
	}
	if err := expectEnd(conn); err != nil {
		return err
	}
	_, err := io.CopyN(conn, echo.Pattern(pattern), s.tail)
	return err
}

func expectEnd(conn *net.TCPConn) error {
	if n, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		return fmt.Errorf("read %d bytes and %w, want a clean end", n, err)
	}
	return nil
}

// endWithReset has the other side keep writing, since a reset that is lost is not sent again.
func (s script) endWithReset(conn *net.TCPConn, me side) error {
	if me == s.ender {
		_, err := io.ReadFull(conn, make([]byte, 1))
		return errors.Join(err, conn.SetLinger(0))
	}
	for {
		switch _, err := conn.Write([]byte{0}); {
		case errors.Is(err, syscall.ECONNRESET):
			return nil
		case err != nil:
			return fmt.Errorf("want a reset: %w", err)
		}
		time.Sleep(20 * time.Millisecond)
	}
}

func playClient(conn *net.TCPConn, seed uint64) error {
	if err := binary.Write(conn, binary.BigEndian, seed); err != nil {
		return err
	}
	return newScript(seed).play(conn, client)
}

func playServer(conn *net.TCPConn) error {
	var seed uint64
	if err := binary.Read(conn, binary.BigEndian, &seed); err != nil {
		return err
	}
	return newScript(seed).play(conn, server)
}
