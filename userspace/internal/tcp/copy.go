package tcp

import (
	"bytes"

	"golang.org/x/sys/unix"
)

const (
	bufferSize = 64 << 10
	// A stream switches to splice(2) after a read of bulkStart bytes, and back to copying after one of fewer than
	// bulkEnd. On small reads, splice's extra system calls cost more than the copy.
	bulkStart = 32 << 10
	bulkEnd   = 8 << 10
	// heldLimit bounds the memory that slow readers can pin. Past it, bytes stay in
	// the sender's socket until the receiver's has taken them.
	heldLimit = 32 << 20
	// burst is the number of reads that a stream gets before the others have a turn.
	burst = 4
)

// advance moves data in both directions. It ends the connection once both streams have ended or a socket has failed.
func (c *conn) advance() {
	if !c.isConfirmed() {
		return
	}
	c.client.pump()
	c.endpoint.pump()
	switch {
	case c.client.passed && c.endpoint.passed:
		c.finish()
	case c.client.fault != 0 || c.endpoint.fault != 0:
		c.beginFlush()
	}
}

// pump moves the side's stream to the other side.
func (s *side) pump() {
	to := s.other()
	for reads := 0; to.fault == 0 && s.deliverHeld(); reads++ {
		switch {
		case s.spent:
			s.passEnd()
			return
		case !s.readable || !to.writable:
			return
		case reads == burst:
			s.yield()
			return
		}
		s.move()
	}
}

func (s *side) yield() {
	if s.watched {
		s.noteError(s.conn.worker.loop.Rearm(s.fd, sideEvents))
	}
}

func (s *side) move() {
	w := s.conn.worker
	switch {
	case s.urgent:
		s.moveByPeeking()
	case s.bulk && s.moveByPipe():
	case w.held.Load() >= heldLimit:
		s.moveByPeeking()
	default:
		s.moveByCopy()
	}
}

func (s *side) moveByCopy() {
	data := s.receive(s.conn.worker.buffer, 0)
	if len(data) == 0 {
		return
	}
	s.count(len(data))
	s.bulk = len(data) >= bulkStart
	flags := 0
	// A short read has emptied the socket, unless it stopped at urgent data, which
	// raises an event of its own.
	if len(data) < bufferSize && s.fault == 0 {
		s.readable = false
		if s.hungUp {
			s.spent, flags = true, unix.MSG_MORE // the FIN will share the packet
		}
	}
	if sent := s.other().send(data, flags); sent < len(data) {
		s.hold(bytes.Clone(data[sent:]))
	}
}

// moveByPeeking reads with MSG_PEEK and then consumes only what the other side took, so it never has to hold bytes. It
// sends an urgent byte on with MSG_OOB.
func (s *side) moveByPeeking() {
	buffer := s.conn.worker.buffer
	data := s.receive(buffer, unix.MSG_PEEK)
	flags := 0
	if len(data) > 0 && s.urgent && s.fd.AtUrgentMark() {
		data, flags = data[:1], unix.MSG_OOB
	}
	if sent := s.other().send(data, flags); sent > 0 {
		s.count(sent)
		s.receive(buffer[:sent], unix.MSG_TRUNC)
	}
}

// moveByPipe fills a pipe, which deliverHeld empties. It reports false to leave
// the stream to a plain read.
func (s *side) moveByPipe() bool {
	pool := &s.conn.worker.pipes
	p := pool.get()
	if p == nil {
		return false
	}
	errno := p.fill(s.fd)
	if p.bytes > 0 {
		s.count(p.bytes)
		s.pipe, s.bulk = p, p.bytes >= bulkEnd
		return true
	}
	pool.put(p)
	if errno == unix.EAGAIN {
		s.readable = false
		return true
	}
	// Splice also returns 0 at urgent data, so only a read can confirm the end.
	s.noteFault(errno)
	return false
}

func (s *side) receive(into []byte, flags int) []byte {
	n, errno := s.fd.Receive(into, flags)
	switch {
	case errno == unix.EAGAIN && s.fault == 0:
		s.readable = false
	case n == 0:
		s.noteFault(errno)
		s.spent = true
	}
	return into[:n]
}

// send writes until the socket is full or fails, and returns how much it took.
func (s *side) send(data []byte, flags int) int {
	sent := 0
	for sent < len(data) && s.prepareWrite() {
		n, errno := s.fd.Send(data[sent:], flags)
		sent += n
		s.noteWrite(errno)
	}
	return sent
}

// prepareWrite reports whether a write can succeed.
func (s *side) prepareWrite() bool {
	if !s.writable || s.fault != 0 {
		return false
	}
	if s.writes < 2 {
		s.writes++
		if s.writes == 2 {
			s.fd.Tune(noDelay)
		}
	}
	return true
}

func (s *side) noteWrite(errno unix.Errno) {
	if errno == unix.EAGAIN {
		s.writable = false
	} else {
		s.noteFault(errno)
	}
}

// deliverHeld writes what an earlier read left over, and reports whether none remains.
func (s *side) deliverHeld() bool {
	to := s.other()
	for s.pipe != nil && to.prepareWrite() {
		to.noteWrite(s.pipe.empty(to.fd))
		if s.pipe.bytes == 0 {
			s.dropPipe()
		}
	}
	if s.held != nil {
		s.held = s.held[to.sendHeld(s.held):]
		if len(s.held) == 0 {
			s.held = nil
		}
	}
	return s.holding() == 0
}

func (s *side) sendHeld(held []byte) int {
	sent := s.send(held, 0)
	s.conn.worker.held.Add(-int64(sent))
	return sent
}

func (s *side) hold(data []byte) {
	s.conn.worker.held.Add(int64(len(data) - len(s.held)))
	s.held = data
}

func (s *side) dropPipe() {
	if s.pipe != nil {
		s.conn.worker.pipes.put(s.pipe)
		s.pipe = nil
	}
}

// holding returns the number of bytes read and not yet written.
func (s *side) holding() int {
	if s.pipe != nil {
		return s.pipe.bytes
	}
	return len(s.held)
}

// backlog returns the number of the stream's bytes that are anywhere in the relay.
func (s *side) backlog() int { return s.fd.Unread() + s.holding() + s.other().fd.Unacknowledged() }

func (s *side) count(n int) {
	c := s.conn
	s.bytes += uint64(n)
	c.worker.meter.Bytes(s == &c.client, n)
}

// passEnd sends the stream's FIN on to the other side. It sends none if the stream ended in an error, which must reach
// the other peer as a reset. EPIPE is the exception: Linux reports it for a reset that came after a FIN.
func (s *side) passEnd() {
	if s.passed || s.fault != 0 && s.fault != unix.EPIPE {
		return
	}
	to := s.other()
	// If the other direction has ended too, both sockets are about to be closed, and the close sends this FIN.
	if to.passed && s.conn.phase == copying {
		s.passed = true
		return
	}
	if errno := to.fd.CloseWrite(); errno != 0 {
		to.noteError(to.fd.TakeError())
		to.noteFault(errno)
		return
	}
	s.passed = true
}
