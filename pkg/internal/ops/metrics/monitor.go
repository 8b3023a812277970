package metrics

import (
	"net/http"
	"time"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/controller"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/kube"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/health"
)

// Monitor is a controller.Observer. It passes what a controller does on to its
// node's health, metrics and Events.
type Monitor struct {
	health  *health.Tracker
	metrics *Proxy
	events  *kube.Recorder
}

// NewMonitor returns a Monitor. The recorder is nil where there is no API server.
func NewMonitor(tracker *health.Tracker, proxy *Proxy, recorder *kube.Recorder) *Monitor {
	return &Monitor{health: tracker, metrics: proxy, events: recorder}
}

// Handler serves the node's /healthz, /livez and /readyz.
func (m *Monitor) Handler(ready func() error) http.Handler {
	return health.Handler(m.health, m.metrics, ready)
}

// Queued implements controller.Observer.
func (m *Monitor) Queued(family model.Family) {
	m.health.Queued(family)
	m.metrics.Queued(family)
}

// Synced implements controller.Observer.
func (m *Monitor) Synced(sync controller.Sync) {
	m.health.Synced(sync.Family)
	m.metrics.Synced(sync)
}

// Changed implements controller.Observer.
func (m *Monitor) Changed(services, slices int) { m.metrics.Changed(services, slices) }

// Programmed implements controller.Observer.
func (m *Monitor) Programmed(family model.Family, latency time.Duration) {
	m.metrics.Programmed(family, latency)
}

// NodeEligible implements controller.Observer.
func (m *Monitor) NodeEligible(eligible bool) { m.health.NodeEligible(eligible) }

// Warn implements controller.Observer.
func (m *Monitor) Warn(warning controller.Warning) { m.events.Warn(warning.Reason, warning.Message) }
