package controller

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/source"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/translate"
)

// subject is something that can have one fault at a time.
type subject struct {
	topic   string
	service model.ServiceName
}

const (
	topicLane      = "lane"
	topicBalancing = "balancing"
	topicSlices    = "slices"
	topicApply     = "apply"
	topicNode      = "node"
)

// grantEffects says what an operator loses with each grant.
var grantEffects = map[source.Resource]string{
	source.Services: "changes to Services are not seen",
	source.Slices:   "changes to endpoints are not seen",
	source.Nodes:    "/healthz fails, and zone hints and the Node's addresses and annotation are not seen",
	source.Pods: "DNS cannot tell a pod's namespace, so it does not retry a name with the pod's search list; and the " +
		"tools cannot name clients",
	source.ServiceCIDRs: "traffic to cluster IPs that no Service has is routed on, even in nftables mode",
}

// warnings remembers the faults that stand, so that each is raised only once.
type warnings struct {
	observer Observer
	log      *slog.Logger
	standing map[subject]Warning
	// listed caches the first MaxListed warnings of standing, sorted by message. It is nil after a change.
	listed []Warning
}

func newWarnings(observer Observer, log *slog.Logger) warnings {
	return warnings{observer: observer, log: log, standing: map[subject]Warning{}}
}

// set records the subject's fault, or with a nil error that it has none.
func (w *warnings) set(about subject, reason string, err error) {
	old, stood := w.standing[about]
	if err == nil {
		if stood {
			delete(w.standing, about)
			w.listed = nil
		}
		return
	}
	warning := Warning{Reason: reason, Message: err.Error(), Service: about.service}
	if about.service != (model.ServiceName{}) {
		warning.Message = fmt.Sprintf("Service %s: %v", about.service, err)
	}
	if warning != old {
		w.standing[about], w.listed = warning, nil
		w.raise(warning)
	}
}

// raise logs under a message of its own for each reason, because the log limits
// the rate of each message, and a flood of one fault must not hide another.
func (w *warnings) raise(warning Warning) {
	w.log.Warn(warning.Reason, "detail", warning.Message)
	w.observer.Warn(warning)
}

func (w *warnings) list() []Warning {
	if w.listed == nil {
		// Only the first few are kept in order, however many stand.
		w.listed = []Warning{}
		for _, warning := range w.standing {
			at, _ := slices.BinarySearchFunc(w.listed, warning, func(a, b Warning) int {
				return strings.Compare(a.Message, b.Message)
			})
			w.listed = slices.Insert(w.listed, at, warning)
			w.listed = w.listed[:min(len(w.listed), MaxListed)]
		}
	}
	return w.listed
}

func (w *warnings) ofService(name model.ServiceName, service *object.Service, from []*object.Slice, handwritten bool) {
	var lane, balancing, gap error
	if service != nil {
		lane = translate.CheckLaneAnnotation(service.Lane)
		balancing = translate.CheckBalancing(service, from)
		if handwritten {
			gap = translate.CheckSlices(name, service, from)
		}
	}
	w.set(subject{topicLane, name}, ReasonInvalidLane, lane)
	w.set(subject{topicBalancing, name}, ReasonInvalidBalancing, balancing)
	w.set(subject{topicSlices, name}, ReasonInvalidManifest, gap)
}

func (w *warnings) ofNode(name string, node *object.Node, view *translate.View, condition source.Condition) {
	var lane error
	if node != nil {
		lane = translate.CheckLaneAnnotation(node.Lane)
	}
	gap := view.CheckNode()
	if node == nil && !condition.Handwritten && !slices.Contains(condition.Unread, source.Nodes) {
		gap = errors.New("not found, so /healthz fails and zone hints do not apply (check --hostname-override)")
	}
	w.set(subject{topic: topicLane}, ReasonInvalidLane, prefixed("Node "+name, lane))
	w.set(subject{topic: topicNode}, ReasonIncompleteNode, prefixed("Node "+name, gap))
}

func (w *warnings) ofPlane(plane, operation string, err error) {
	topic := plane + ": " + operation
	w.set(subject{topic: topic}, ReasonNodeFailed, prefixed(topic, err))
}

// ofSource raises the source's new faults. They are not kept in standing, because Status has lists of its own for them.
// Errors are raised only for manifests: an API server that is down could not take the Event.
func (w *warnings) ofSource(was, now source.Condition) {
	for _, grant := range missingGrants(now.Forbidden) {
		if !slices.Contains(missingGrants(was.Forbidden), grant) {
			w.raise(Warning{
				Reason: ReasonMissingGrant, Message: fmt.Sprintf("sluice may not %s: %s", grant.Grant, grant.Effect),
			})
		}
	}
	for _, message := range now.Errors {
		if now.Handwritten && !slices.Contains(was.Errors, message) {
			w.raise(Warning{Reason: ReasonInvalidManifest, Message: message})
		}
	}
}

func missingGrants(forbidden []source.Resource) []MissingGrant {
	grants := make([]MissingGrant, len(forbidden))
	for i, resource := range forbidden {
		grants[i] = MissingGrant{Grant: "list and watch " + string(resource), Effect: grantEffects[resource]}
	}
	return grants
}

func prefixed(prefix string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", prefix, err)
}
