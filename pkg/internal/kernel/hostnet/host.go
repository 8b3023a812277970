package hostnet

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

const (
	// checkPeriod is how often a Host polls what netlink does not report: tcx and sk_lookup attachments, and sysctls.
	// It bounds the time to a repair.
	checkPeriod = 2 * time.Second
	// resyncPeriod paces a full comparison, in case an event was misjudged.
	resyncPeriod = time.Minute
)

// Part names something that a Host repairs. The values appear in metrics.
type Part string

// The parts.
const (
	PartAttachment Part = "attachment"
	PartLink       Part = "link"
	PartRoute      Part = "route"
	// PartTable is the nftables table, whose repairs the daemon reports through CountRepair.
	PartTable Part = "table"
	// PartRule is never counted, because sluice adds no routing rule to the node. It exists so that its series stays in
	// the metrics.
	PartRule Part = "rule"
)

// Options say where a Host keeps its state.
type Options struct {
	// PinDir is this network namespace's directory on a bpffs.
	PinDir string
	Log    *slog.Logger
}

// Status is a Host's account of itself.
type Status struct {
	Attached bool
	// Hook is "tcx" or "clsact" while the Host is attached.
	Hook string
	// State is the one last published, or nil.
	State *State
	// Repairs counts, for every part, how often it had to be put back.
	Repairs map[Part]uint64
	// Err says what the last pass could not do, which may concern a single link.
	// Run keeps trying.
	Err error
}

// Host owns sluice's part of the node's network. It is a model.Plane, because
// the node's own clients may need routes to frontends.
type Host struct {
	options Options
	// newAttacher picks the kind of tc hook.
	newAttacher func(*kernel, pins) attacher
	demand      demand
	pending     pending

	// work is held for the length of a pass.
	work struct {
		sync.Mutex
		keeper *keeper // nil unless attached
	}
	report struct {
		sync.Mutex
		Status
	}
}

var _ model.Plane = (*Host)(nil)

// New returns a Host that has touched nothing yet.
func New(options Options) *Host {
	h := &Host{options: options, newAttacher: bestAttacher}
	h.pending.wake = make(chan struct{}, 1)
	h.report.Repairs = map[Part]uint64{PartAttachment: 0, PartLink: 0, PartRoute: 0, PartTable: 0, PartRule: 0}
	return h
}

// Attach sets the node up, and swaps programs in for those of an earlier daemon
// without a gap. It calls publish with each new State, always before a link in
// it gets its programs. The programs must stay open until Close.
//
// relayNamespace is a descriptor of the relay's network namespace. The Host keeps
// a copy of it until Close, and so keeps the namespace alive.
//
// A link that cannot take the programs shows in Status and stops no other. After any other failure, Attach removes what
// it has set up, unless an earlier daemon's pins were there before.
func (h *Host) Attach(programs Programs, relayNamespace int, publish func(*State) error) error {
	h.work.Lock()
	defer h.work.Unlock()
	h.release()

	earlier, err := pinsIn(h.options.PinDir).list()
	if err != nil {
		return err
	}
	k, err := newKeeper(h, programs, relayNamespace, publish)
	if err != nil {
		return err
	}
	if err := k.pass(changes{all: true}); err != nil {
		k.close()
		if len(earlier) == 0 {
			err = errors.Join(err, Cleanup(h.options.PinDir))
		}
		return err
	}
	h.work.keeper = k
	h.record(k, nil)
	return nil
}

// Close stops looking after the node, and leaves it as it is.
func (h *Host) Close() {
	h.work.Lock()
	defer h.work.Unlock()
	h.release()
}

func (h *Host) release() {
	if h.work.keeper != nil {
		h.work.keeper.close()
		h.work.keeper = nil
	}
	h.report.Lock()
	defer h.report.Unlock()
	h.report.Status = Status{Repairs: h.report.Repairs}
}

// Run serves new links and repairs damage while the Host is attached, until ctx
// ends. It leaves everything in place, and may be called again. It calls watching
// once it is sure to hear of every change, and can fail only before that.
func (h *Host) Run(ctx context.Context, watching func()) error {
	stop, err := watch(&h.pending)
	if err != nil {
		return fmt.Errorf("watch the node's network: %w", err)
	}
	defer stop()
	watching()
	check, resync := time.NewTicker(checkPeriod), time.NewTicker(resyncPeriod)
	defer check.Stop()
	defer resync.Stop()

	h.pending.add(changes{all: true}) // whatever happened before the watch began
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-h.pending.wake:
			h.reconcile(h.pending.take())
		case <-check.C:
			h.reconcile(changes{silent: true})
		case <-resync.C:
			h.reconcile(changes{all: true})
		}
	}
}

func (h *Host) reconcile(c changes) {
	h.work.Lock()
	defer h.work.Unlock()
	if k := h.work.keeper; k != nil {
		h.record(k, k.pass(c))
	}
}

// record makes the outcome of a pass visible, and logs a fault when it is new.
func (h *Host) record(k *keeper, err error) {
	err = errors.Join(err, k.linkFaults())
	h.report.Lock()
	previous := h.report.Err
	h.report.Status = Status{Attached: true, Hook: k.attacher.kind(), State: k.state, Repairs: h.report.Repairs, Err: err}
	h.report.Unlock()
	if err != nil && (previous == nil || previous.Error() != err.Error()) {
		h.options.Log.Error("Part of the node's network is not set up; retrying", "err", err)
	}
}

// CountRepair adds to Status a repair that another package has made.
func (h *Host) CountRepair(part Part) {
	h.report.Lock()
	defer h.report.Unlock()
	h.report.Repairs[part]++
}

func (h *Host) repaired(part Part, what string) {
	h.CountRepair(part)
	h.options.Log.Warn("Restored what something else had removed or changed", "part", part, "what", what)
}

// Status returns the outcome of the last pass. It never waits for one.
func (h *Host) Status() Status {
	h.report.Lock()
	defer h.report.Unlock()
	status := h.report.Status
	status.Repairs = maps.Clone(status.Repairs)
	return status
}

// SetNode implements model.Plane.
func (h *Host) SetNode(node *model.Node) error {
	if h.demand.setNode(node) {
		h.pending.add(changes{demand: true})
	}
	return nil
}

// Apply implements model.Plane. Routes follow a moment later.
func (h *Host) Apply(services []*model.Service) []model.Failure {
	if h.demand.setServices(services) {
		h.pending.add(changes{demand: true})
	}
	return nil
}

// Prune implements model.Plane. It returns once the routes for the first full
// state are in place; a fault shows in Status.
func (h *Host) Prune() error {
	h.demand.setComplete()
	h.reconcile(changes{demand: true})
	return nil
}
