package controller

import (
	"cmp"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

// reconciler works out what changed. The controller's lock guards it.
type reconciler struct {
	*Options
	inventory
	condition source.Condition

	// view is nil until the first full state. viewStale asks for a new one.
	view      *translate.View
	viewStale bool
	// dirty holds the Services to translate again.
	dirty map[model.ServiceName]struct{}
	// served holds each Service as it was last offered to the planes. Deleted Services are not in it.
	served map[model.ServiceName]*model.Service

	planes   applier
	latency  latencyTracker
	tally    tally
	warnings warnings

	eligible, ready, replaying bool
	lastSync                   time.Time
}

// outcome is what the control loop must know of a pass.
type outcome struct {
	full bool
	// failing is true while anything waits for a retry, and newFailure when this
	// pass added to that.
	failing, newFailure bool
}

func newReconciler(options *Options) *reconciler {
	r := &reconciler{
		Options:   options,
		inventory: newInventory(),
		viewStale: true,
		dirty:     map[model.ServiceName]struct{}{},
		served:    map[model.ServiceName]*model.Service{},
		latency:   newLatencyTracker(),
		tally:     newTally(&options.Settings),
		warnings:  newWarnings(options.Observer, options.Log),
	}
	r.planes = newApplier(options.Planes, &r.warnings)
	return r
}

// absorb takes the changes into the inventory, and notes what they touch.
func (r *reconciler) absorb(changes source.Changes) {
	services := merge(r.services, changes.Services, func(key object.Key, _, _ *object.Service) {
		r.dirty[model.ServiceName(key)] = struct{}{}
	})
	sliceCount := merge(r.slices, changes.Slices, r.sliceChanged)
	if services+sliceCount > 0 {
		r.Observer.Changed(services, sliceCount)
	}
	others := merge(r.nodes, changes.Nodes, nil) + merge(r.pods, changes.Pods, nil) +
		merge(r.cidrs, changes.ServiceCIDRs, nil)
	was, now := r.condition, changes.Condition
	r.condition = now
	r.viewStale = r.viewStale || others > 0 || !slices.Equal(was.Unread, now.Unread) ||
		was.MayMissChanges() != now.MayMissChanges()
	if was.Partial && !now.Partial {
		r.touchAll()
	}
	if !slices.Equal(was.Forbidden, now.Forbidden) || !slices.Equal(was.Errors, now.Errors) {
		r.warnings.ofSource(was, now)
	}
	r.checkEligible()
}

func (r *reconciler) sliceChanged(key object.Key, was, now *object.Slice) {
	r.reindex(was, now)
	r.latency.note(key, was, now)
	for _, slice := range [...]*object.Slice{was, now} {
		if slice != nil {
			r.dirty[slice.Service] = struct{}{}
		}
	}
}

func (r *reconciler) touchAll() {
	for key := range r.services {
		r.dirty[model.ServiceName(key)] = struct{}{}
	}
}

func (r *reconciler) node() *object.Node { return r.nodes[object.Key{Name: r.Settings.NodeName}] }

func (r *reconciler) checkEligible() {
	eligible := r.condition.Handwritten
	if node := r.node(); node != nil {
		eligible = !node.Leaving
	}
	if eligible != r.eligible {
		r.eligible = eligible
		r.Observer.NodeEligible(eligible)
	}
}

// retry makes the next pass offer everything that a plane refused.
func (r *reconciler) retry() { r.planes.retrying = true }

// replay makes the next pass offer the node and every Service, and prune again.
func (r *reconciler) replay() {
	r.planes.restart()
	r.replaying = true
}

// withServed appends to batch every served Service that it does not contain already.
func (r *reconciler) withServed(batch []*model.Service) []*model.Service {
	rest := maps.Clone(r.served)
	for _, service := range batch {
		delete(rest, service.Name)
	}
	return slices.AppendSeq(batch, maps.Values(rest))
}

// reconcile brings the planes up to date with the inventory.
func (r *reconciler) reconcile() outcome {
	var full bool
	if r.viewStale {
		full = r.renewView()
	}
	batch := r.translateDirty()
	if r.replaying {
		batch, r.replaying = r.withServed(batch), false
	}
	newFailure := r.planes.apply(r.view.Node, batch, !r.condition.Partial)
	r.latency.report(r.Observer, r.planes.refuses)
	r.ready = r.ready || r.planes.nodeIsSet()
	r.lastSync = time.Now()
	return outcome{full: full, failing: r.planes.failing(), newFailure: newFailure}
}

func (r *reconciler) synced(family model.Family) bool { return r.planes.healthy(family) }

// renewView rebuilds the view. If the new one could translate any Service differently, it marks them all dirty and
// returns true.
func (r *reconciler) renewView() bool {
	old := r.view
	r.view, r.viewStale = translate.NewView(&r.Settings, r.surroundings()), false
	r.warnings.ofNode(r.Settings.NodeName, r.node(), r.view, r.condition)
	if old == nil || !r.view.Agrees(old) {
		r.touchAll()
		return true
	}
	return false
}

// surroundings leaves out the Pods and ServiceCIDRs while they cannot be watched. Their addresses get reused, so stale
// ones are worse than none.
func (r *reconciler) surroundings() translate.Surroundings {
	around := translate.Surroundings{
		Node: r.node(), Pods: r.pods, ServiceCIDRs: r.cidrs, ServicesStale: r.condition.MayMissChanges(),
	}
	for _, resource := range r.condition.Unread {
		switch resource {
		case source.Pods:
			around.Pods = nil
		case source.ServiceCIDRs:
			around.ServiceCIDRs = nil
		default:
		}
	}
	if r.condition.Partial {
		around.ServiceCIDRs = nil // An unread manifest may have Services in these ranges: drop none of their traffic.
	}
	return around
}

// translateDirty translates the dirty Services, and returns those that differ from what the planes were last offered.
func (r *reconciler) translateDirty() []*model.Service {
	if len(r.dirty) == 0 {
		return nil
	}
	var batch []*model.Service
	for _, name := range slices.SortedFunc(maps.Keys(r.dirty), compareNames) {
		if served, changed := r.translate(name); changed {
			batch = append(batch, served)
		}
	}
	// A cleared map would keep its size, and every later pass would pay to walk it.
	r.dirty = map[model.ServiceName]struct{}{}
	return batch
}

func (r *reconciler) translate(name model.ServiceName) (*model.Service, bool) {
	service, from, was := r.services[object.Key(name)], r.slicesOf[name], r.served[name]
	r.warnings.ofService(name, service, from, r.condition.Handwritten)
	// While a manifest is unread, skip a new Service that has no slices: they may be in that manifest, and the
	// endpoints that an earlier daemon left in the maps are better than none.
	if was == nil && (service == nil || r.condition.Partial && len(from) == 0) {
		return nil, false
	}
	now := r.view.Service(name, service, from)
	if reflect.DeepEqual(was, now) {
		return nil, false
	}
	if service == nil {
		delete(r.served, name)
	} else {
		r.served[name] = now
	}
	r.tally.replace(was, now)
	return now, true
}

func compareNames(a, b model.ServiceName) int {
	return cmp.Or(strings.Compare(a.Namespace, b.Namespace), strings.Compare(a.Name, b.Name))
}

func (r *reconciler) status() *Status {
	status := &Status{
		Source:          r.Source.String(),
		Ready:           r.ready,
		LastSync:        r.lastSync,
		FailingServices: len(r.planes.refused),
		ApplyFailures:   r.planes.refusals,
		MissingGrants:   missingGrants(r.condition.Forbidden),
		SourceErrors:    append([]string{}, r.condition.Errors[:min(len(r.condition.Errors), MaxListed)]...),
		Warnings:        r.warnings.list(),
	}
	r.tally.fill(status)
	return status
}
