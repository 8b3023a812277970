// Package source reads Kubernetes objects from an API server, and defines how any
// source reports their changes. It holds no opinion on what they mean.
package source

import (
	"context"
	"slices"
	"sync"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/object"
)

// Source is somewhere that objects come from.
type Source interface {
	// Run reports changes to inbox until ctx ends. It does not return on an error, but reports it in the Condition.
	Run(ctx context.Context, inbox *Inbox)
	// String says where the objects come from.
	String() string
}

// Resource names a kind of object as RBAC rules do.
type Resource string

// The kinds that sluice reads.
const (
	Services     Resource = "services"
	Slices       Resource = "endpointslices.discovery.k8s.io"
	Nodes        Resource = "nodes"
	Pods         Resource = "pods"
	ServiceCIDRs Resource = "servicecidrs.networking.k8s.io"
)

// Condition says how far a source's objects can be trusted.
type Condition struct {
	// Listed is true once there is a state to serve. It never goes back.
	Listed bool
	// Partial is true while some manifest has never been read without a serious fault. An earlier daemon may have
	// served Services from that file, so those in the kernel must not be pruned.
	Partial bool
	// Handwritten is true when the objects come from manifests, so that no controller has filled in their fields.
	Handwritten bool
	// Unread lists the kinds whose objects are unknown, and Forbidden those of
	// them that the API server refuses to show.
	Unread, Forbidden []Resource
	// Errors describes the faults that still stand, one line each.
	Errors []string
}

// MayMissChanges reports whether the Services could have changed without the source's knowledge.
func (c Condition) MayMissChanges() bool {
	return c.Partial || len(c.Errors) > 0 || slices.Contains(c.Unread, Services)
}

// Delta holds the changes to one kind of object.
type Delta[T any] struct {
	// Items holds the latest form of each object that changed, or nil if it is gone.
	Items map[object.Key]*T
	// Whole is true when every object that Items leaves out is gone too.
	Whole bool
}

// Set records an object's new form, or with nil that it is gone.
func (d *Delta[T]) Set(key object.Key, value *T) {
	if d.Whole && value == nil {
		delete(d.Items, key)
		return
	}
	if d.Items == nil {
		d.Items = map[object.Key]*T{}
	}
	d.Items[key] = value
}

// Changes is all that happened since the last Take.
type Changes struct {
	Services     Delta[object.Service]
	Slices       Delta[object.Slice]
	Nodes        Delta[object.Node]
	Pods         Delta[object.Pod]
	ServiceCIDRs Delta[object.ServiceCIDR]
	// Condition is the source's present one, whether or not it changed.
	Condition Condition
}

// Inbox gathers changes until its reader is ready for them. It keeps only the
// latest form of each object, so a slow reader never holds up a source.
type Inbox struct {
	arrived func()

	mu      sync.Mutex
	changes Changes
}

// NewInbox returns an Inbox that calls arrived after each change.
func NewInbox(arrived func()) *Inbox { return &Inbox{arrived: arrived} }

// Put lets edit add changes. The reader sees all of them or none.
func (i *Inbox) Put(edit func(*Changes)) {
	i.mu.Lock()
	edit(&i.changes)
	i.mu.Unlock()
	i.arrived()
}

// Take empties the inbox.
func (i *Inbox) Take() Changes {
	i.mu.Lock()
	defer i.mu.Unlock()
	taken := i.changes
	i.changes = Changes{Condition: taken.Condition}
	return taken
}

// Pending counts the Services and EndpointSlices that wait in the inbox.
func (i *Inbox) Pending() (services, slices int) {
	i.mu.Lock()
	defer i.mu.Unlock()
	return len(i.changes.Services.Items), len(i.changes.Slices.Items)
}
