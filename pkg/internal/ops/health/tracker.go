// Package health answers probes and load balancers as kube-proxy does.
package health

import (
	"sync"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Tracker knows whether one node's proxy keeps up with its changes. It is healthy before the first sync, and while no
// change arrives, as when the API server is down.
type Tracker struct {
	timeout time.Duration

	mu                   sync.Mutex
	eligible             bool
	outage, untranslated bool
	families             map[model.Family]progress
}

type progress struct {
	// queued is when the oldest change that still waits came in, or zero.
	queued, synced time.Time
}

// NewTracker returns a tracker that fails once a change has waited for twice syncPeriod.
func NewTracker(syncPeriod time.Duration) *Tracker {
	return &Tracker{timeout: 2 * syncPeriod, families: map[model.Family]progress{}}
}

// Queued says that a change waits for the family.
func (t *Tracker) Queued(family model.Family) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.families[family]; p.queued.IsZero() {
		p.queued = time.Now()
		t.families[family] = p
	}
}

// Synced says that no change waits for the family.
func (t *Tracker) Synced(family model.Family) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.families[family] = progress{synced: time.Now()}
}

// NodeEligible says whether load balancers should send traffic to this node.
func (t *Tracker) NodeEligible(eligible bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.eligible = eligible
}

// Outage sets whether the daemon is failing to serve the node's new links. While it is, the node is unhealthy even if
// no change is waiting.
func (t *Tracker) Outage(outage bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.outage = outage
}

// Untranslated sets whether new flows get no DNAT, because the nftables table cannot be put in place. That too makes the
// node unhealthy.
func (t *Tracker) Untranslated(untranslated bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.untranslated = untranslated
}

// Report is the body of /healthz and /livez. The order of its fields is kube-proxy's.
type Report struct {
	// LastUpdated is the time of the last sync of any family.
	LastUpdated time.Time `json:"lastUpdated"`
	CurrentTime time.Time `json:"currentTime"`
	// NodeEligible is absent from /livez.
	NodeEligible *bool `json:"nodeEligible,omitempty"`
	// Healthy does not depend on NodeEligible.
	Healthy bool                    `json:"healthy"`
	Status  map[string]FamilyReport `json:"status,omitempty"`
}

// FamilyReport is the health of one IP family.
type FamilyReport struct {
	LastUpdated time.Time `json:"lastUpdated"`
	Healthy     bool      `json:"healthy"`
}

// Report returns the health as of now.
func (t *Tracker) Report() Report {
	t.mu.Lock()
	defer t.mu.Unlock()
	report := Report{
		CurrentTime: time.Now(), NodeEligible: new(t.eligible), Healthy: !t.outage && !t.untranslated,
		Status: map[string]FamilyReport{},
	}
	for family, p := range t.families {
		healthy := p.queued.IsZero() || report.CurrentTime.Sub(p.queued) < t.timeout
		report.Status[family.String()] = FamilyReport{LastUpdated: p.synced, Healthy: healthy}
		report.Healthy = report.Healthy && healthy
		if p.synced.After(report.LastUpdated) {
			report.LastUpdated = p.synced
		}
	}
	return report
}
