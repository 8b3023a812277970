package controller

import (
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Status is a snapshot of the controller. Its JSON form is part of the output of
// sluice status.
type Status struct {
	// Source is the API server's address or the path of the manifests.
	Source string `json:"source"`
	// Ready is true once the first full state has been applied.
	Ready    bool      `json:"ready"`
	LastSync time.Time `json:"lastSync,omitzero"`
	// Services counts those with a frontend. Ports and Endpoints count once for
	// each port and family.
	Services  int `json:"services"`
	Ports     int `json:"ports"`
	Endpoints int `json:"endpoints"`
	// Lanes counts Services. One whose ports differ counts once in each lane.
	Lanes []LaneCount `json:"lanes"`
	// NoLocalEndpoints counts the ports that have a Local policy and endpoints,
	// but none on this node. It always has both policies in both families.
	NoLocalEndpoints []NoLocalCount `json:"noLocalEndpoints"`
	// GuardPods is always false. The key stays for readers of the JSON.
	GuardPods bool      `json:"guardPods"`
	DNSPorts  []DNSPort `json:"dnsPorts"`
	// PendingServices and PendingSlices count changes that wait to be applied.
	PendingServices int `json:"pendingServices"`
	PendingSlices   int `json:"pendingSlices"`
	// FailingServices counts the Services that a plane refused and that are being
	// retried. ApplyFailures counts every such refusal since the start.
	FailingServices int    `json:"failingServices"`
	ApplyFailures   uint64 `json:"applyFailures"`
	// MissingGrants names what the API server forbids sluice to read.
	MissingGrants []MissingGrant `json:"missingGrants"`
	// SourceErrors says why the source is behind: an API server that does not
	// answer, or manifests that are wrong. It holds at most MaxListed lines.
	SourceErrors []string `json:"sourceErrors"`
	// Warnings holds the other faults that still stand, at most MaxListed.
	Warnings []Warning `json:"warnings"`
}

// MaxListed bounds the lists of faults in a Status.
const MaxListed = 50

// LaneCount says how many Services have a lane for one reason.
type LaneCount struct {
	Lane     string           `json:"lane"`
	Reason   model.LaneReason `json:"reason"`
	Services int              `json:"services"`
}

// NoLocalCount says how many ports lack an endpoint on this node.
type NoLocalCount struct {
	// Family is IPv4 or IPv6, and Policy is internal or external.
	Family string `json:"family"`
	Policy string `json:"policy"`
	Ports  int    `json:"ports"`
}

// DNSPort is a Service port that the settings name as DNS.
type DNSPort struct {
	// Port is "namespace/name:port".
	Port     string `json:"port"`
	Protocol string `json:"protocol"`
	// Active is false where the lane is direct, and Reason then says why it is.
	Active bool             `json:"active"`
	Reason model.LaneReason `json:"reason,omitempty"`
}

// MissingGrant is an RBAC rule that sluice lacks.
type MissingGrant struct {
	// Grant reads like "list and watch pods".
	Grant string `json:"grant"`
	// Effect says what does not work without it.
	Effect string `json:"effect"`
}
