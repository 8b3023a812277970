package tcp

import (
	"log/slog"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/userspace/internal/sock"
)

// flushTimeout is how long a failed peer's last bytes may make no progress before the other peer is reset anyway.
const flushTimeout = 2 * time.Second

// finish ends a connection whose two streams have both ended in order.
func (c *conn) finish() {
	c.end("closed", nil, func() {
		// If this fails, the peer gets a reset in place of a FIN. That is safe: it cannot make lost data look complete.
		_ = c.client.fd.ResetOnClose(false)
		_ = c.endpoint.fd.ResetOnClose(false)
	})
}

// fail resets a connection that the relay cannot serve.
func (c *conn) fail(why contract.Failure, cause error) {
	if c.end(string(why), cause, nil) {
		c.worker.meter.Failure(c.flow.Frontend, why)
		c.worker.config.Kernel.ReportGivingUp(c.flow.ID)
	}
}

// beginFlush passes on a peer's failure, behind the bytes that came before it: a
// server may answer and then reset, and the client must get the answer.
func (c *conn) beginFlush() {
	if c.phase != flushing {
		c.phase, c.flush = flushing, progress{at: c.worker.loop.Now()}
		c.checkFlush()
	}
}

func (c *conn) checkFlush() {
	broken := &c.client
	if broken.fault == 0 {
		broken = &c.endpoint
	}
	broken.pump()
	now := c.worker.loop.Now()
	backlog := broken.backlog()
	still := c.flush.note(backlog, now)
	if backlog > 0 && broken.other().fault == 0 && still < flushTimeout {
		c.worker.loop.After(&c.timer, min(max(still, time.Millisecond), 100*time.Millisecond))
		return
	}
	if c.end("reset", broken.fault, nil) && broken.fault == unix.ETIMEDOUT {
		c.expireFlow()
	}
}

// progress watches a backlog.
type progress struct {
	backlog int
	at      time.Time
}

// note returns how long the backlog has been the same.
func (p *progress) note(backlog int, now time.Time) time.Duration {
	if backlog != p.backlog {
		*p = progress{backlog, now}
	}
	return now.Sub(p.at)
}

// end closes both sockets, with a reset unless prepare arranges otherwise. It
// reports false if the kernel turns out to have taken the connection, which then
// lives on.
func (c *conn) end(how string, cause error, prepare func()) bool {
	if c.isTaken() {
		c.completeHandoff()
		return false
	}
	if prepare != nil {
		prepare()
	}
	c.release()
	// eBPF may have completed the hand-off since the check above. It has then dropped the FINs or resets that the
	// sockets sent as they closed, and the connection lives on.
	if c.isTaken() {
		c.noteHandoff()
		return false
	}
	c.logEnd(how, cause)
	return true
}

// expireFlow tells eBPF that the flow has ended. A peer that timed out has sent no FIN or reset for eBPF to see.
func (c *conn) expireFlow() {
	if err := c.worker.config.Kernel.Close(c.flow.ID); err != nil && c.logs() {
		c.log("cannot expire a flow", slog.String("error", err.Error()))
	}
}

// release frees all that the connection holds.
func (c *conn) release() {
	w := c.worker
	c.phase = ended
	c.client.close()
	c.endpoint.close()
	w.loop.Cancel(&c.timer)
	c.dropSuspicion()
	w.remove(c)
	w.quota.give(c.flow.Client.Addr())
}

func (s *side) close() {
	s.conn.worker.loop.Forget(s.fd)
	s.fd.Close()
	s.fd = sock.None
	s.dropPipe()
	if s.held != nil {
		s.hold(nil)
	}
}

func (c *conn) logEnd(how string, cause error) {
	if !c.logs() {
		return
	}
	attrs := []slog.Attr{
		slog.String("end", how),
		slog.Uint64("bytesOut", c.client.bytes),
		slog.Uint64("bytesIn", c.endpoint.bytes),
		slog.Duration("age", c.worker.loop.Now().Sub(c.started)),
	}
	if cause != nil {
		attrs = append(attrs, slog.String("error", cause.Error()))
	}
	c.log("connection left the relay", attrs...)
}
