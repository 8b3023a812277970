package dns

import (
	"bytes"
	"time"
)

const (
	// hedgeDelay is how long an endpoint has to answer before the next one is asked too. It leaves 50 ms for
	// scheduling, so that a dead endpoint delays a query by less than 300 ms.
	hedgeDelay = 250 * time.Millisecond
	// queryTimeout is when a query is forgotten: twice the resolvers' timeout.
	// An answer that comes later still reaches the client.
	queryTimeout = 10 * time.Second
	// failureTimeout is how long after a question was sent the first endpoint may still answer, once a hedge has
	// returned an error. The client then gets that error, before musl would ask again at 2.5 s.
	failureTimeout = 2 * time.Second
	// maxHeldSize bounds a reply that is kept while a better one is sought.
	maxHeldSize = 4096
)

// exchange is one question on its way to the endpoints.
type exchange struct {
	sent  message
	first Leg
	tried legs
	// unheard counts the copies sent that no reply has come for.
	unheard int
	// paid counts the copies that were charged to the client's budget for hedges.
	paid     int32
	began    time.Time
	deadline time.Time
	// failure is an error reply to a hedge. It is held back because the first endpoint may only be slow, and still give
	// a real answer.
	failure []byte
}

// legs is a bit set of Leg values.
type legs uint8

func (l legs) has(leg Leg) bool { return l&(1<<leg) != 0 }
func (l *legs) add(leg Leg)     { *l |= 1 << leg }

// ask starts an exchange. It ends in one call of concluded or timedOut.
func (q *query) ask(question message, deadline, now time.Time) {
	s := q.session
	if reply := s.recall(question, now); reply != nil {
		q.exchange = exchange{sent: question}
		q.concluded(reply, now)
		return
	}
	if q.walk != nil {
		q.resolver().counts.probes.Add(1)
	}
	s.share.earnHedges()
	s.sendFirst(question.bytes, now)
	q.exchange = exchange{sent: question, first: s.favourite, unheard: 1, began: now, deadline: deadline}
	q.exchange.tried.add(s.favourite)
	s.loop.wakeAt(q, earlier(now.Add(hedgeDelay), deadline))
}

// resend passes on a client's retransmission.
func (q *query) resend(now time.Time) {
	s, x := q.session, &q.exchange
	s.sendFirst(x.sent.bytes, now)
	x.tried.add(s.favourite)
	x.unheard++
}

func (q *query) wake(now time.Time) {
	x := &q.exchange
	switch {
	case now.Before(x.deadline) && q.repeat(now):
		q.session.loop.wakeAt(q, earlier(now.Add(hedgeDelay), x.deadline))
	case now.Before(x.deadline):
		q.session.loop.wakeAt(q, x.deadline)
	case x.failure != nil:
		q.concluded(x.failure, now)
	default:
		q.timedOut(now)
	}
}

func (q *query) heard(leg Leg, reply []byte, now time.Time) {
	s, x := q.session, &q.exchange
	x.unheard--
	q.resolver().servers.noteReply(s.port, s.link.EndpointOf(leg), now.Sub(x.began), now)
	if leg != x.first {
		if isFailure(reply) && len(reply) <= maxHeldSize {
			x.failure = bytes.Clone(reply)
			x.deadline = earlier(x.deadline, x.began.Add(failureTimeout))
			s.loop.wakeAt(q, earlier(q.timer.When(), x.deadline))
			return
		}
		q.resolver().counts.hedgesWon.Add(1)
		s.share.refundHedges(x.paid)
		s.link.Outrun(x.first)
		s.favourite = leg
	}
	s.remember(leg, x.sent, reply, q.walk != nil, now)
	q.concluded(reply, now)
}

func (q *query) concluded(reply []byte, now time.Time) {
	if q.exchange.unheard > 0 {
		q.session.noteStale(q.exchange.sent.id())
	}
	switch {
	case q.walk != nil:
		q.walk.learned(decode(reply), now)
	case !isDenial(reply) || !q.search(reply, now):
		q.answer(reply, now)
	}
}

func (q *query) timedOut(now time.Time) {
	if q.walk != nil {
		q.session.noteStale(q.exchange.sent.id())
		q.walk.timedOut(now)
		return
	}
	q.resolver().counts.unanswered.Add(1)
	q.session.finish(q)
}

func earlier(a, b time.Time) time.Time {
	if b.Before(a) {
		return b
	}
	return a
}
