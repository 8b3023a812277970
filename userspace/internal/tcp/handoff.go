package tcp

import (
	"errors"
	"log/slog"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
)

const (
	// An offer is polled at intervals that double. The kernel does not wait for
	// the poll, so a late one only delays the closing of two sockets.
	firstPoll   = 2 * time.Millisecond
	slowestPoll = 2 * time.Second
	// eBPF can take a connection only while the relay holds none of its bytes. A drain forces that, by showing a busy
	// sender a closed window. firstRest is how long a stream may take to fall quiet without one. The rest doubles after
	// each failed drain, so a connection that can never be drained loses almost no throughput.
	firstRest   = 25 * time.Millisecond
	longestRest = 30 * time.Second
	drainPoll   = 5 * time.Millisecond
	// drainTime bounds a drain that leaves a receiver with nothing to read.
	drainTime      = 100 * time.Millisecond
	drainDoublings = 4
	// feedTime ends a drain whose backlog has not changed for this long. It can be longer than drainTime because the
	// receiver still has bytes to read, so the drain is not what stalls it.
	feedTime = time.Second
)

// offer is the state of the attempts to hand a connection off to the kernel.
type offer struct {
	// open is true from the first offer until a final outcome.
	open, refused bool
	poll, rest    time.Duration
	drain         contract.Drain
	drains        int
	// since is when the present drain or rest began, and the two counts are how far
	// the streams had come by then.
	since                      time.Time
	clientBytes, endpointBytes uint64
	progress                   progress
	// fed is when every receiver last had something left to read.
	fed time.Time
}

func (o *offer) draining() bool { return o.drain.Client || o.drain.Endpoint }

// pursueHandoff makes or repeats the offer, and sets the timer for the next.
func (c *conn) pursueHandoff() {
	o, w := &c.offer, c.worker
	if o.refused {
		return
	}
	c.planDrain(w.loop.Now())
	outcome, err := w.config.Kernel.Offer(c.flow.ID, o.drain)
	switch {
	case errors.Is(err, contract.ErrNoFlow):
		// Without its record no packet of the connection reaches the relay again.
		o.open = false
		c.fail(contract.FailedNoFlow, err)
	case err != nil:
		w.config.Log.Warn("cannot offer a connection to the kernel", "error", err)
		w.loop.After(&c.timer, o.nextPoll())
	case outcome == contract.Waiting:
		w.loop.After(&c.timer, o.nextPoll())
	case outcome == contract.Taken:
		c.completeHandoff()
	default:
		c.stay(outcome)
	}
}

func (o *offer) nextPoll() time.Duration {
	if o.draining() {
		return drainPoll
	}
	o.poll = min(max(2*o.poll, firstPoll), slowestPoll)
	return o.poll
}

func (c *conn) planDrain(now time.Time) {
	o := &c.offer
	switch {
	case !o.open:
		o.open, o.rest = true, firstRest
		c.setDrain(contract.Drain{}, now)
	case o.draining():
		if c.drainIsOver(now) {
			o.rest = min(2*o.rest, longestRest)
			o.poll = o.rest / 4
			c.setDrain(contract.Drain{}, now)
		}
	case now.Sub(o.since) >= o.rest:
		// Drain only the directions that have moved bytes during the rest. A quiet sender needs no closed window.
		drain := contract.Drain{Client: c.client.bytes != o.clientBytes, Endpoint: c.endpoint.bytes != o.endpointBytes}
		drain.EndpointFirst = drain.Client && drain.Endpoint && o.drains%2 == 1
		c.setDrain(drain, now)
		if o.draining() {
			o.drains++
			c.worker.meter.Drains.Add(1)
		}
	}
}

func (c *conn) setDrain(drain contract.Drain, now time.Time) {
	o := &c.offer
	o.drain, o.since, o.fed, o.progress = drain, now, now, progress{at: now}
	o.clientBytes, o.endpointBytes = c.client.bytes, c.endpoint.bytes
}

// drainIsOver reports whether the drain has stuck, or has starved a receiver for too long.
func (c *conn) drainIsOver(now time.Time) bool {
	o := &c.offer
	total, starving := 0, false
	for _, s := range [...]*side{&c.client, &c.endpoint} {
		if s == &c.client && o.drain.Client || s == &c.endpoint && o.drain.Endpoint {
			backlog := s.backlog()
			total, starving = total+backlog, starving || backlog == 0
		}
	}
	if !starving {
		o.fed = now
	}
	// Streams in both directions drain in turn, so slow readers need a longer try.
	timeout := drainTime
	if o.drain.Client && o.drain.Endpoint && total > 0 {
		timeout <<= min(o.drains-1, drainDoublings)
	}
	return o.progress.note(total, now) >= feedTime || now.Sub(o.fed) >= timeout
}

// hurry repeats the offer at once, and resets the backoff of both the polls and the drains.
func (c *conn) hurry() {
	if c.phase == copying {
		c.offer.poll, c.offer.rest = 0, firstRest
		c.worker.loop.After(&c.timer, 0)
	}
}

func (c *conn) stay(why contract.Outcome) {
	if c.offer.draining() {
		c.isTaken() // lifts the drain
	}
	c.offer = offer{refused: true}
	c.worker.meter.Stay(why)
	if c.logs() {
		c.log("connection stays in the relay", slog.String("reason", string(why)))
	}
}

// isTaken lifts any drain, and reports whether the kernel carries the connection.
func (c *conn) isTaken() bool {
	if !c.offer.open {
		return false
	}
	c.offer.drain = contract.Drain{}
	outcome, err := c.worker.config.Kernel.Offer(c.flow.ID, c.offer.drain)
	return err == nil && outcome == contract.Taken
}

func (c *conn) completeHandoff() {
	for _, s := range [...]*side{&c.client, &c.endpoint} {
		s.fd.FlushAck()
		s.fd.Silence()
	}
	c.release()
	c.noteHandoff()
}

func (c *conn) noteHandoff() {
	c.worker.meter.Handoffs.Add(1)
	c.logEnd("handoff", nil)
}
