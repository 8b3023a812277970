package dns

import (
	"time"

	"github.com/sluice-proxy/sluice/userspace/internal/poll"
)

// Loop keeps the timers of the sessions that one goroutine drives. Neither it nor
// its sessions are safe for concurrent use.
type Loop struct {
	resolver *Resolver
	timers   poll.Timers
	// now is the time of the latest Tick.
	now time.Time
	// spare holds finished queries, so that the common one allocates nothing.
	spare []*query
	// recalled holds the latest reply that was made from the cache.
	recalled []byte
	tidied   time.Time
}

const maxSpareQueries = 256

// NewLoop returns a Loop without sessions.
func (r *Resolver) NewLoop() *Loop { return &Loop{resolver: r} }

// Tick runs the timers that are due, and returns Next.
func (l *Loop) Tick(now time.Time) time.Time {
	l.now = now
	l.timers.Ring(now)
	return l.Next()
}

// Tidy frees what has expired in the whole Resolver. One Loop should call it, as often as it likes.
func (l *Loop) Tidy(now time.Time) {
	if now.Sub(l.tidied) >= time.Second {
		l.tidied = now
		l.resolver.cache.tidy(now)
		l.resolver.servers.tidy(now)
	}
}

// Next returns when Tick is next due, or the zero time. Query and Reply may change that.
func (l *Loop) Next() time.Time { return l.timers.Next() }

func (l *Loop) newQuery() *query {
	if last := len(l.spare) - 1; last >= 0 {
		q := l.spare[last]
		l.spare = l.spare[:last]
		return q
	}
	return new(query)
}

func (l *Loop) wakeAt(q *query, at time.Time) {
	q.timer.Alarm = q
	l.timers.Set(&q.timer, at)
}

// Due implements poll.Alarm.
func (q *query) Due() { q.wake(q.session.loop.now) }

func (l *Loop) recycle(q *query) {
	l.timers.Cancel(&q.timer)
	*q = query{asked: message{bytes: q.asked.bytes[:0]}}
	if len(l.spare) < maxSpareQueries {
		l.spare = append(l.spare, q)
	}
}
