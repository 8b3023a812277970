// Package controller keeps the planes, such as the eBPF maps and the relay, in step with a source of Kubernetes
// objects. One goroutine takes each batch of changes, translates the Services that it touches, and applies those that
// differ. There is no minimum delay between passes: whatever arrives during one pass makes up the next.
package controller

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

const (
	defaultSyncPeriod = 30 * time.Second
	// What a plane refuses is offered again after a delay that doubles between these.
	firstRetry = 100 * time.Millisecond
	lastRetry  = 10 * time.Second
)

// Plane is a model.Plane, with what the controller must know to report on it.
type Plane struct {
	model.Plane
	// Name stands in messages, such as "kernel".
	Name string
	// Reason replaces ReasonApplyFailed in the warnings about this plane.
	Reason string
	// Auxiliary is true for a plane whose failures leave the proxy healthy.
	Auxiliary bool
}

// Options are a Controller's parts.
type Options struct {
	Source   source.Source
	Settings translate.Settings
	// Planes get each batch in this order.
	Planes   []Plane
	Observer Observer
	// SyncPeriod is how often an idle controller reports a Sync, to show that it
	// is alive. Zero means 30 s.
	SyncPeriod time.Duration
	// Held starts the controller as Hold leaves it.
	Held bool
	Log  *slog.Logger
}

// Controller runs one node's control loop.
type Controller struct {
	options       Options
	inbox         *source.Inbox
	wake          chan struct{}
	ready, listed chan struct{}
	// serving is true from the first pass that has a state to apply.
	serving atomic.Bool
	status  atomic.Pointer[Status]

	// mu is held for the length of a pass.
	mu         sync.Mutex
	held       bool
	reconciler *reconciler
}

// New returns a Controller that does nothing until Run.
func New(options Options) *Controller {
	if options.SyncPeriod <= 0 {
		options.SyncPeriod = defaultSyncPeriod
	}
	c := &Controller{
		options: options, wake: make(chan struct{}, 1), ready: make(chan struct{}), listed: make(chan struct{}),
		held: options.Held,
	}
	c.inbox = source.NewInbox(c.arrived)
	c.reconciler = newReconciler(&c.options)
	c.publish()
	return c
}

// Ready is closed once the planes have been given the first full state.
func (c *Controller) Ready() <-chan struct{} { return c.ready }

// Listed is closed once the source has given a full state.
func (c *Controller) Listed() <-chan struct{} { return c.listed }

// Hold stops the controller from writing to the planes, and waits for any pass under way. The source is still read.
func (c *Controller) Hold() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.held = true
}

// Resume ends a hold. Someone else may have written the planes meanwhile, so it
// gives them everything anew before it returns.
func (c *Controller) Resume() {
	c.mu.Lock()
	c.held = false
	c.reconciler.replay()
	c.mu.Unlock()
	c.pass()
	c.arrived() // so that Run learns of any failure
}

// Status returns the state as of the last pass. Its lists must not be changed.
func (c *Controller) Status() Status {
	status := *c.status.Load()
	status.PendingServices, status.PendingSlices = c.inbox.Pending()
	return status
}

// Run serves until ctx ends, and then leaves the planes as they are. It outlasts
// every fault of the source and the planes, so it returns nil.
func (c *Controller) Run(ctx context.Context) error {
	var reading sync.WaitGroup
	defer reading.Wait()
	reading.Go(func() { c.options.Source.Run(ctx, c.inbox) })

	idle := time.NewTicker(c.options.SyncPeriod)
	defer idle.Stop()
	var retry <-chan time.Time
	for delay := firstRetry; ; {
		select {
		case <-ctx.Done():
			return nil
		case <-c.wake:
		case <-idle.C:
		case <-retry:
			retry, delay = nil, min(2*delay, lastRetry)
			c.retry()
		}
		outcome := c.pass()
		if outcome.newFailure || !outcome.failing {
			retry, delay = nil, firstRetry
		}
		if outcome.failing && retry == nil {
			retry = time.After(delay)
		}
	}
}

// arrived notes a change and wakes Run. It is called on the source's goroutines, so that the health check sees the
// change waiting even if the controller's goroutine is stuck.
func (c *Controller) arrived() {
	if c.serving.Load() {
		c.queued()
	}
	select {
	case c.wake <- struct{}{}:
	default:
	}
}

func (c *Controller) queued() {
	for _, family := range model.Families() {
		c.options.Observer.Queued(family)
	}
}

func (c *Controller) retry() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reconciler.retry()
}

func (c *Controller) pass() outcome {
	c.mu.Lock()
	defer c.mu.Unlock()
	began, r := time.Now(), c.reconciler
	wasListed := r.condition.Listed
	r.absorb(c.inbox.Take())
	if r.condition.Listed && !wasListed {
		close(c.listed)
	}
	if !r.condition.Listed || c.held {
		c.publish()
		return outcome{}
	}
	// Report Queued again: a change that arrived during the last pass had its Queued cleared by that pass's Synced.
	c.serving.Store(true)
	c.queued()

	wasReady := r.ready
	result := r.reconcile()
	c.publish()
	for _, family := range model.Families() {
		if r.synced(family) {
			c.options.Observer.Synced(Sync{Family: family, Duration: time.Since(began), Full: result.full})
		}
	}
	if r.ready && !wasReady {
		c.options.Log.Info("synced", "services", r.tally.services, "endpoints", r.tally.endpoints, "source",
			c.options.Source.String())
		close(c.ready)
	}
	return result
}

func (c *Controller) publish() { c.status.Store(c.reconciler.status()) }
