package daemon

import (
	"errors"
	"fmt"
	"sync"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

// A stage is where a daemon is in its life.
//
//	starting ──start──► serving ──yield──► yielding ──release──► released ──idle──► replaced
//	 │    ▲                ▲                │    ▲
//	yield resume        reclaim          resume yield
//	 ▼    │                │                ▼    │
//	yieldingUnstarted      └─────────────  reclaiming
//
// A daemon that has not started can be released too. Any but a released one can stop.
type stage string

const (
	// starting lasts until the first full state is in the kernel.
	starting stage = "starting"
	serving  stage = "serving"
	// In these two, a successor writes the node's state, and may yet fail.
	yielding          stage = "yielding"
	yieldingUnstarted stage = "yielding-unstarted"
	// reclaiming serves, but has yet to undo what a failed successor did to the maps and the hooks.
	reclaiming stage = "reclaiming"
	// released has given its sockets to a successor.
	released stage = "released"
	stopping stage = "stopping"
	// replaced idles instead of exiting, because the kubelet would restart the container.
	replaced stage = "replaced"
)

type event string

const (
	onStart   event = "start"
	onYield   event = "yield"
	onResume  event = "resume"
	onReclaim event = "reclaim"
	onRelease event = "release"
	onStop    event = "stop"
	onIdle    event = "idle"
)

var transitions = map[stage]map[event]stage{
	starting:          {onStart: serving, onYield: yieldingUnstarted, onStop: stopping, onIdle: replaced},
	yieldingUnstarted: {onResume: starting, onRelease: released, onStop: stopping},
	serving:           {onYield: yielding, onStop: stopping},
	yielding:          {onResume: reclaiming, onRelease: released, onStop: stopping},
	reclaiming:        {onReclaim: serving, onYield: yielding, onStop: stopping},
	released:          {onStop: released, onIdle: replaced},
	stopping:          {onIdle: replaced},
}

// condition is a daemon's stage, and the two things that can keep it from being ready in any stage.
type condition struct {
	stage stage
	// standby says which of kube-proxy's rules are on the node, or is empty.
	standby string
	// outage says why new links are not being served, or is nil.
	outage error
}

// phase is the stage as the tools and the metrics name it.
func (c condition) phase() admin.Phase {
	switch c.stage {
	case serving, reclaiming:
		if c.standby != "" {
			return admin.StandingBy
		}
		return admin.Serving
	case yielding, yieldingUnstarted:
		return admin.HandingOver
	case released:
		return admin.Stopping
	default:
		return admin.Phase(c.stage)
	}
}

// ready says why the daemon does not serve the node, or returns nil. synced is true
// once the controller has applied a full state.
func (c condition) ready(synced bool) error {
	switch phase := c.phase(); {
	case phase == admin.StandingBy, phase == admin.HandingOver && c.standby != "":
		return errors.New(c.standby)
	case phase == admin.Starting, !synced:
		return errors.New("the first full state is not in the kernel yet")
	case phase == admin.Serving, phase == admin.HandingOver:
		return c.outage
	default:
		return errors.New("the daemon is " + string(phase))
	}
}

// lifecycle holds a daemon's condition. It is safe for concurrent use.
type lifecycle struct {
	mu      sync.Mutex
	current condition
}

func newLifecycle() *lifecycle { return &lifecycle{current: condition{stage: starting}} }

func (l *lifecycle) read() condition {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.current
}

// advance leaves the stage as it is if the event does not belong there.
func (l *lifecycle) advance(e event) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	next, allowed := transitions[l.current.stage][e]
	if !allowed {
		return fmt.Errorf("a daemon that is %s cannot %s", l.current.stage, e)
	}
	l.current.stage = next
	return nil
}

func (l *lifecycle) swapStandby(reason string) (before string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before, l.current.standby = l.current.standby, reason
	return before
}

func (l *lifecycle) swapOutage(outage error) (before error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	before, l.current.outage = l.current.outage, outage
	return before
}

func (d *daemon) advance(e event) {
	if err := d.life.advance(e); err != nil {
		d.log.Error("a step of the daemon's life came out of order", "error", err)
	}
}
