// Package gate decides whether eBPF sends new flows to the relay.
package gate

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/userspace/internal/poll"
)

const (
	// validity is how long one heartbeat keeps the lane open. If the daemon freezes, new flows go direct within a
	// second.
	validity = 900 * time.Millisecond
	// pulseInterval lets a loop run 600 ms late before the lane closes.
	pulseInterval = 300 * time.Millisecond
)

// Gate keeps the lane open while every event loop turns promptly and the relay has room.
// It is safe for concurrent use.
type Gate struct {
	steering contract.Steering
	log      *slog.Logger
	behind   atomic.Bool

	mu        sync.Mutex
	pulses    []time.Time // the latest of each loop
	delays    delays
	openUntil time.Time
	enabled   bool
	full      bool
	overloads uint64
}

// New returns a gate that leaves the lane alone until Enable.
func New(steering contract.Steering, maxDelay time.Duration, log *slog.Logger) *Gate {
	return &Gate{steering: steering, log: log, delays: delays{limit: maxDelay}}
}

// Monitor makes the heartbeat depend on the loop, which must not be running yet. The loop proves that it is alive with
// a periodic timer, its pulse. That timer also calls chores, so that an idle loop needs no second wake-up.
func (g *Gate) Monitor(loop *poll.Loop, chores func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	index := len(g.pulses)
	g.pulses = append(g.pulses, time.Time{})
	g.delays.averages = append(g.delays.averages, 0)
	loop.Measure(func(delay time.Duration) bool { return g.sample(index, delay, loop.Now()) })
	timer := new(poll.Timer)
	timer.Alarm = poll.AlarmFunc(func() {
		now := loop.Now()
		chores()
		g.pulse(index, now)
		// All loops pulse at the same instants, and so share one wake-up of the CPU.
		loop.After(timer, pulseInterval-now.Sub(now.Truncate(pulseInterval)))
	})
	loop.After(timer, 0)
}

func (g *Gate) pulse(index int, now time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.pulses[index] = now
	g.reviewDelays(now)
	g.beat()
}

func (g *Gate) beat() {
	until := slices.MinFunc(g.pulses, time.Time.Compare).Add(validity)
	if left := time.Until(until); g.enabled && !g.full && until.After(g.openUntil) && left > 0 {
		g.steering.Beat(left)
		g.openUntil = until
	}
}

func (g *Gate) closeLane() {
	if g.enabled {
		g.steering.Beat(0)
	}
	g.openUntil = time.Time{}
}

// Enable opens the lane, for loops that are about to start.
func (g *Gate) Enable() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for i := range g.pulses {
		g.pulses[i] = time.Now()
	}
	g.enabled = true
	g.steering.SetBehind(g.delays.behind)
	g.beat()
}

// Yield stops the heartbeat and leaves the lane as it is, for a successor.
func (g *Gate) Yield() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.enabled, g.openUntil = false, time.Time{}
}

// Close closes the lane until the next Enable.
func (g *Gate) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closeLane()
	g.enabled = false
}

// SetFull closes the lane while the relay can take no more.
func (g *Gate) SetFull(full bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.full == full {
		return
	}
	g.full = full
	if full {
		g.overloads++
		g.closeLane()
		g.log.Warn("the relay is short of descriptors, so new flows go direct")
		return
	}
	g.beat()
	g.log.Info("the relay has room again")
}

// AddTo fills in the figures on the lane.
func (g *Gate) AddTo(stats *contract.Stats, now time.Time) {
	g.mu.Lock()
	defer g.mu.Unlock()
	stats.LaneOpen, stats.Overloads = now.Before(g.openUntil) && !g.delays.behind, g.overloads
	stats.Delay, stats.Behind = g.delays.worst(), g.delays.behind
}
