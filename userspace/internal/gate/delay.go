package gate

import (
	"slices"
	"time"
)

const (
	// Each sample makes up an eighth of a loop's average delay, and counts as four times the limit
	// at most. So one stall, however long, does not close the lane, and three in a row do.
	sampleWeight = 8
	worstSample  = 4
	// The lane reopens when the delay is down to a quarter of the limit, but stays closed for at least a rest period.
	// The rest doubles each time the lane closes, and is reset once the relay has kept up for calmTime.
	reopenDivisor = 4
	firstRest     = 500 * time.Millisecond
	longestRest   = 8 * time.Second
	calmTime      = 30 * time.Second
)

// delays judges by the event loops' queueing delay whether the relay keeps up.
type delays struct {
	limit    time.Duration
	averages []time.Duration // of each loop
	behind   bool
	rest     time.Duration
	changed  time.Time
}

func (d *delays) worst() time.Duration { return slices.Max(d.averages) }

func (d *delays) isCalm(average time.Duration) bool { return average <= d.limit/reopenDivisor }

// add takes one sample of a loop.
func (d *delays) add(loop int, delay time.Duration) {
	d.averages[loop] += (min(delay, worstSample*d.limit) - d.averages[loop]) / sampleWeight
}

// review reports whether the relay has just fallen behind, or caught up.
func (d *delays) review(now time.Time) (changed bool) {
	switch {
	case !d.behind && d.worst() > d.limit:
		if now.Sub(d.changed) > calmTime {
			d.rest = 0
		}
		d.rest = min(max(2*d.rest, firstRest), longestRest)
	case d.behind && d.isCalm(d.worst()) && now.Sub(d.changed) >= d.rest:
	default:
		return false
	}
	d.behind, d.changed = !d.behind, now
	return true
}

// sample records one delay of a loop. It returns true while the loop's average is high, so that the loop keeps sampling
// even when idle and the average can fall again.
func (g *Gate) sample(loop int, delay time.Duration, now time.Time) (again bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.delays.add(loop, delay)
	g.reviewDelays(now)
	return !g.delays.isCalm(g.delays.averages[loop])
}

func (g *Gate) reviewDelays(now time.Time) {
	if !g.delays.review(now) {
		return
	}
	g.behind.Store(g.delays.behind)
	if g.enabled {
		g.steering.SetBehind(g.delays.behind)
	}
	if !g.delays.behind {
		return
	}
	g.overloads++
	if g.delays.rest == firstRest {
		g.log.Warn("work waits too long for the relay, so new flows go direct until it has caught up",
			"delay", g.delays.worst().Round(time.Millisecond))
	}
}

// Behind reports whether work waits too long for the relay.
func (g *Gate) Behind() bool { return g.behind.Load() }
