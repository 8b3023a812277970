package source

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/kube"
)

const (
	// otherKindsTimeout is how long the first sync waits for the Node, Pods and ServiceCIDRs, once Services and
	// EndpointSlices are listed.
	otherKindsTimeout = 30 * time.Second
	// An API server that has just started refuses everyone until it has loaded
	// its roles. A grant that worked counts as lost only after this many refusals.
	refusalsToLose = 4
)

// APIServer is a Source that lists and watches a cluster.
type APIServer struct {
	client   *kube.Client
	nodeName string
	log      *slog.Logger
}

// NewAPIServer returns a Source for the node of that name.
func NewAPIServer(client *kube.Client, nodeName string, log *slog.Logger) *APIServer {
	return &APIServer{client: client, nodeName: nodeName, log: log}
}

func (s *APIServer) String() string {
	url := s.client.Core.Get().URL()
	return url.Scheme + "://" + url.Host
}

// Run implements Source.
func (s *APIServer) Run(ctx context.Context, inbox *Inbox) {
	progress := newProgress(inbox, s.log)
	ownSlices := query{labels: discoveryv1.LabelServiceName + ",!" + corev1.IsHeadlessService}
	ownNode := query{fields: fields.OneTermEqualSelector("metadata.name", s.nodeName).String()}
	ownPods := query{
		fields: fields.OneTermEqualSelector("spec.nodeName", s.nodeName).String() +
			",status.phase!=Succeeded,status.phase!=Failed",
	}

	var group sync.WaitGroup
	group.Go(func() { follow(ctx, ServiceKind, s.client.Core, query{}, s.nodeName, progress) })
	group.Go(func() { follow(ctx, SliceKind, s.client.Discovery, ownSlices, s.nodeName, progress) })
	group.Go(func() { follow(ctx, NodeKind, s.client.Core, ownNode, s.nodeName, progress) })
	group.Go(func() { follow(ctx, PodKind, s.client.Core, ownPods, s.nodeName, progress) })
	group.Go(func() { follow(ctx, ServiceCIDRKind, s.client.Networking, query{}, s.nodeName, progress) })
	group.Wait()
	progress.stop()
}

// progress sums up the state of the watches as a Condition. The inbox's lock guards its fields, so the reader gets a
// list and the Condition that results from it together.
type progress struct {
	inbox *Inbox
	log   *slog.Logger

	watches map[Resource]*watchState
	// deadline runs from the moment that Services and slices are listed.
	deadline *time.Timer
}

type watchState struct {
	// current is true once the kind is listed, and until its grant is lost.
	current   bool
	forbidden bool
	refusals  int
	err       error
}

func newProgress(inbox *Inbox, log *slog.Logger) *progress {
	watches := map[Resource]*watchState{Services: {}, Slices: {}, Nodes: {}, Pods: {}, ServiceCIDRs: {}}
	return &progress{inbox: inbox, log: log, watches: watches}
}

// listed delivers a full list through put.
func (p *progress) listed(resource Resource, put func(*Changes)) {
	p.inbox.Put(func(changes *Changes) {
		put(changes)
		// A role may grant list without watch, so only a watch clears a refusal.
		if state := p.watches[resource]; !state.forbidden {
			state.current = true
		}
		p.sumUp(&changes.Condition)
	})
}

// watching records that a watch has begun.
func (p *progress) watching(resource Resource) {
	p.inbox.Put(func(changes *Changes) {
		if state := p.watches[resource]; state.err != nil || state.forbidden {
			p.log.Info("watching the API server again", "resource", resource)
		}
		*p.watches[resource] = watchState{current: true}
		p.sumUp(&changes.Condition)
	})
}

// failed records that a list or a watch could not begin.
func (p *progress) failed(resource Resource, err error) {
	p.inbox.Put(func(changes *Changes) {
		state := p.watches[resource]
		switch {
		case resource == ServiceCIDRs && apierrors.IsNotFound(err):
			*state = watchState{current: true} // Kubernetes before 1.33 has no such kind.
		case apierrors.IsForbidden(err) && (!state.current || state.refusals+1 >= refusalsToLose):
			*state = watchState{forbidden: true}
		default:
			if state.err == nil {
				p.log.Warn("cannot watch the API server; the last state keeps serving", "resource", resource, "error", err)
			}
			state.err = err
			if apierrors.IsForbidden(err) {
				state.refusals++
			}
		}
		p.sumUp(&changes.Condition)
	})
}

func (p *progress) sumUp(condition *Condition) {
	*condition = Condition{Listed: condition.Listed}
	for _, resource := range slices.Sorted(maps.Keys(p.watches)) {
		state := p.watches[resource]
		if !state.current {
			condition.Unread = append(condition.Unread, resource)
		}
		if state.forbidden {
			condition.Forbidden = append(condition.Forbidden, resource)
		}
		if state.err != nil {
			condition.Errors = append(condition.Errors, fmt.Sprintf("watch %s: %v", resource, state.err))
		}
	}
	if condition.Listed || !p.watches[Services].current || !p.watches[Slices].current {
		return
	}
	condition.Listed = len(condition.Unread) == len(condition.Forbidden)
	if p.deadline == nil {
		p.deadline = time.AfterFunc(otherKindsTimeout, func() {
			p.inbox.Put(func(changes *Changes) { changes.Condition.Listed = true })
		})
	}
}

// stop may be called only once every watch has ended.
func (p *progress) stop() {
	if p.deadline != nil {
		p.deadline.Stop()
	}
}
