// Package balance chooses endpoints: within the traffic policy's set, by ClientIP affinity, around those
// that keep failing, and then at random or by the port's algorithm.
package balance

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

const changesLoggedAtOnce = 20

// Kernel is what the choice of endpoints shares with the direct lane.
type Kernel interface {
	contract.Pins
	contract.Avoidance
	contract.Algorithms
}

// Registry holds the Service ports. It is safe for concurrent use.
type Registry struct {
	kernel     Kernel
	behind     func() bool
	log        *slog.Logger
	skips      atomic.Uint64
	departures atomic.Uint64
	// changeLog limits the rate of log lines about skips. Under a SYN flood, an endpoint is skipped and restored many
	// times a second.
	changeLog *rate.Limiter

	mu       sync.RWMutex
	ports    map[model.PortID]*Port
	services map[model.ServiceName][]*Port
}

// NewRegistry returns an empty registry. The function says whether the relay is behind.
func NewRegistry(kernel Kernel, behind func() bool, log *slog.Logger) *Registry {
	return &Registry{
		kernel: kernel, behind: behind, log: log, changeLog: rate.NewLimiter(1, changesLoggedAtOnce),
		ports: map[model.PortID]*Port{}, services: map[model.ServiceName][]*Port{},
	}
}

// Port returns the port with the ID, or nil.
func (r *Registry) Port(id model.PortID) *Port {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.ports[id]
}

// Apply replaces the Service.
func (r *Registry) Apply(service *model.Service) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.services[service.Name]
	var after []*Port
	for i := range service.Ports {
		spec := &service.Ports[i]
		id := spec.Key.ID()
		port := r.ports[id]
		if port == nil {
			port = &Port{registry: r, id: id}
			r.ports[id] = port
		}
		port.update(spec)
		after = append(after, port)
	}
	for _, port := range before {
		if !slices.Contains(after, port) {
			port.update(&model.Port{Key: port.Spec().Key})
			delete(r.ports, port.id)
		}
	}
	r.services[service.Name] = after
	if after == nil {
		delete(r.services, service.Name)
	}
}

// Departures grows whenever an endpoint leaves a port.
func (r *Registry) Departures() uint64 { return r.departures.Load() }

// AddTo fills in the figures on skipped endpoints.
func (r *Registry) AddTo(stats *contract.Stats, now time.Time) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	stats.Skips = r.skips.Load()
	for _, port := range r.ports {
		stats.Skipped += port.countSkipped(now)
	}
}
