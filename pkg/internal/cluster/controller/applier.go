package controller

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/sluice-proxy/sluice/internal/model"
)

// applier makes the calls on the planes, and remembers which of them failed.
type applier struct {
	planes   []*planeState
	warnings *warnings
	// retrying asks the next apply to repeat every call that failed.
	retrying bool

	node *model.Node
	// refused holds the Services that any plane has not taken.
	refused  map[model.ServiceName]refusal
	refusals uint64
	// unhealthy counts, by family, the refused Services that keep the controller from reporting a sync.
	unhealthy map[model.Family]int
}

type planeState struct {
	Plane
	nodeFailed, pruneFailed bool
	// configured is true once a SetNode has succeeded, and pruned once Prune has.
	configured, pruned bool
}

type refusal struct {
	service *model.Service
	// ails is true if the refusal counts against the node's health: a plane that is not auxiliary failed, and not
	// because the Service is unservable.
	ails bool
}

func newApplier(planes []Plane, warnings *warnings) applier {
	a := applier{warnings: warnings, refused: map[model.ServiceName]refusal{}, unhealthy: map[model.Family]int{}}
	for _, plane := range planes {
		a.planes = append(a.planes, &planeState{Plane: plane})
	}
	return a
}

// apply offers the node and the batch, prunes if it may, and reports whether
// anything failed that was not failing before.
func (a *applier) apply(node *model.Node, batch []*model.Service, mayPrune bool) bool {
	failedBefore := a.failedCalls()
	a.setNode(node)
	if a.retrying {
		batch = a.withRefused(batch)
	}
	newlyRefused := len(batch) > 0 && a.offer(batch)
	if mayPrune && a.nodeIsSet() {
		a.prune()
	}
	a.retrying = false
	return newlyRefused || a.failedCalls() > failedBefore
}

// restart forgets which calls the planes have had.
func (a *applier) restart() {
	a.node = nil
	for _, plane := range a.planes {
		plane.pruned, plane.pruneFailed = false, false
	}
}

func (a *applier) setNode(node *model.Node) {
	changed := node != a.node && !reflect.DeepEqual(node, a.node)
	a.node = node
	for _, plane := range a.planes {
		if changed || plane.nodeFailed && a.retrying {
			err := plane.SetNode(node)
			plane.nodeFailed, plane.configured = err != nil, plane.configured || err == nil
			a.warnings.ofPlane(plane.Name, "configure the node", err)
		}
	}
}

func (a *applier) prune() {
	for _, plane := range a.planes {
		if !plane.pruned && (!plane.pruneFailed || a.retrying) {
			err := plane.Prune()
			plane.pruned, plane.pruneFailed = err == nil, err != nil
			a.warnings.ofPlane(plane.Name, "remove an earlier daemon's Services", err)
		}
	}
}

// withRefused appends to batch the refused Services that it does not contain already. They go last, since the other
// changes may free the room that they need.
func (a *applier) withRefused(batch []*model.Service) []*model.Service {
	waiting := maps.Clone(a.refused)
	for _, service := range batch {
		delete(waiting, service.Name)
	}
	for _, name := range slices.SortedFunc(maps.Keys(waiting), compareNames) {
		batch = append(batch, waiting[name].service)
	}
	return batch
}

// verdict is what the planes together said of one Service.
type verdict struct {
	// reason and err are those of the first plane that refused it.
	reason string
	err    error
	ails   bool
}

// offer gives the batch to every plane, and reports whether it newly refused a Service.
func (a *applier) offer(batch []*model.Service) bool {
	verdicts := map[model.ServiceName]verdict{}
	for _, plane := range a.planes {
		for _, failure := range plane.Apply(batch) {
			v, seen := verdicts[failure.Service]
			if !seen {
				v = verdict{
					reason: cmp.Or(plane.Reason, ReasonApplyFailed), err: fmt.Errorf("%s: %w", plane.Name, failure.Err),
				}
			}
			// An unservable Service is refused on every node, so counting it would fail all their health checks at
			// once.
			v.ails = v.ails || !plane.Auxiliary && !errors.Is(failure.Err, model.ErrUnservable)
			verdicts[failure.Service] = v
			a.refusals++
		}
	}
	newlyRefused := false
	for _, service := range batch {
		v, refusedNow := verdicts[service.Name]
		before, refusedBefore := a.refused[service.Name]
		if refusedBefore {
			a.count(before, -1)
			delete(a.refused, service.Name)
		}
		if refusedNow {
			a.refused[service.Name] = refusal{service, v.ails}
			a.count(refusal{service, v.ails}, +1)
		}
		a.warnings.set(subject{topic: topicApply, service: service.Name}, v.reason, v.err)
		newlyRefused = newlyRefused || refusedNow && !refusedBefore
	}
	return newlyRefused
}

// count adds by to unhealthy for each IP family of a refused Service. A deleted Service has no ports to show its
// families, and so counts for both.
func (a *applier) count(r refusal, by int) {
	for _, family := range model.Families() {
		inFamily := slices.ContainsFunc(r.service.Ports, func(port model.Port) bool { return port.Key.Family == family })
		if r.ails && (inFamily || len(r.service.Ports) == 0) {
			a.unhealthy[family] += by
		}
	}
}

func (a *applier) failedCalls() int {
	failed := 0
	for _, plane := range a.planes {
		if plane.nodeFailed || plane.pruneFailed {
			failed++
		}
	}
	return failed
}

func (a *applier) failing() bool { return len(a.refused) > 0 || a.failedCalls() > 0 }

func (a *applier) refuses(name model.ServiceName) bool {
	_, refused := a.refused[name]
	return refused
}

func (a *applier) nodeIsSet() bool {
	return !slices.ContainsFunc(a.planes, func(plane *planeState) bool { return !plane.configured && !plane.Auxiliary })
}

func (a *applier) healthy(family model.Family) bool {
	broken := func(plane *planeState) bool { return (plane.nodeFailed || plane.pruneFailed) && !plane.Auxiliary }
	return a.unhealthy[family] == 0 && !slices.ContainsFunc(a.planes, broken)
}
