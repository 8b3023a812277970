package dns

import (
	"container/heap"
	"time"
)

// Loop keeps the timers of the sessions that one goroutine drives. Neither it nor
// its sessions are safe for concurrent use.
type Loop struct {
	resolver *Resolver
	timers   timers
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
	for len(l.timers) > 0 && !l.timers[0].wakeAt.After(now) {
		l.timers[0].wake(now)
	}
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
func (l *Loop) Next() time.Time {
	if len(l.timers) == 0 {
		return time.Time{}
	}
	return l.timers[0].wakeAt
}

func (l *Loop) newQuery() *query {
	if last := len(l.spare) - 1; last >= 0 {
		q := l.spare[last]
		l.spare = l.spare[:last]
		return q
	}
	return &query{timer: noTimer}
}

func (l *Loop) wakeAt(q *query, at time.Time) {
	q.wakeAt = at
	if q.timer == noTimer {
		heap.Push(&l.timers, q)
	} else {
		heap.Fix(&l.timers, q.timer)
	}
}

func (l *Loop) recycle(q *query) {
	if q.timer != noTimer {
		heap.Remove(&l.timers, q.timer)
	}
	*q = query{timer: noTimer, asked: message{bytes: q.asked.bytes[:0]}}
	if len(l.spare) < maxSpareQueries {
		l.spare = append(l.spare, q)
	}
}

const noTimer = -1

// timers is a heap of queries, soonest first.
type timers []*query

func (t timers) Len() int           { return len(t) }
func (t timers) Less(i, j int) bool { return t[i].wakeAt.Before(t[j].wakeAt) }

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].timer, t[j].timer = i, j
}

func (t *timers) Push(item any) {
	q, _ := item.(*query)
	q.timer = len(*t)
	*t = append(*t, q)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	q := (*t)[last]
	(*t)[last], *t = nil, (*t)[:last]
	return q
}
