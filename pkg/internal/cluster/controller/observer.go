package controller

import (
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Observer learns what the controller does, for health, metrics and Events. Its
// methods must not block, and may be called from several goroutines.
type Observer interface {
	// Queued says that a change waits for the family. It stays waiting until the
	// next Synced of that family. Neither is called before the first full state.
	Queued(family model.Family)
	// Synced says that the planes serve all that was queued for a family.
	Synced(sync Sync)
	// Changed counts the Services and EndpointSlices that really changed.
	Changed(services, slices int)
	// Programmed reports the time from an endpoint's change in the cluster until
	// the planes served it.
	Programmed(family model.Family, latency time.Duration)
	// NodeEligible says whether load balancers should send traffic to this node.
	// It is false until the first call.
	NodeEligible(eligible bool)
	// Warn reports a fault that an operator must see, once each time it appears.
	// The controller has logged it already.
	Warn(warning Warning)
}

// Sync describes one pass of the controller.
type Sync struct {
	Family   model.Family
	Duration time.Duration
	// Full is true for a pass that went over every Service.
	Full bool
}

// Warning is a fault to report as a Kubernetes Event.
type Warning struct {
	// Reason is a word in UpperCamelCase.
	Reason  string `json:"reason"`
	Message string `json:"message"`
	// Service is the Service concerned, or zero for the node. Message names it too.
	Service model.ServiceName `json:"-"`
}

// The reasons of the controller's own warnings. A Plane may add one.
const (
	ReasonInvalidLane      = "InvalidLaneAnnotation"
	ReasonInvalidBalancing = "InvalidBalancingAnnotation"
	ReasonMissingGrant     = "MissingPermission"
	ReasonInvalidManifest  = "InvalidManifest"
	ReasonIncompleteNode   = "IncompleteNode"
	ReasonApplyFailed      = "FailedToApplyService"
	ReasonNodeFailed       = "FailedToConfigureNode"
)
