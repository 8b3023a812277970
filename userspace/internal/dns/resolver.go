package dns

import (
	"log/slog"
	"net/netip"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/dnscache"
	"github.com/sluice-proxy/sluice/internal/model"
)

// Resolver is what all sessions share. It is a model.Plane, and safe for concurrent use.
type Resolver struct {
	config contract.DNSConfig
	behind func() bool

	// mu orders the changes of view.
	mu   sync.Mutex
	view atomic.Pointer[view]

	budget  budget
	history *history
	servers *servers
	cache   *cache
	counts  counts
}

type counts struct {
	queries, opaque, overflow             atomic.Uint64
	retries, shortcuts                    walkCounts
	probes, hedges, hedgesWon, unanswered atomic.Uint64
	cacheHits, cacheMisses                atomic.Uint64
}

type walkCounts struct {
	found, absent, failed atomic.Uint64
}

// NewResolver returns a Resolver that knows no pods yet. It hedges no query while behind reports true.
func NewResolver(config contract.DNSConfig, kernel dnscache.Kernel, behind func() bool, log *slog.Logger) *Resolver {
	r := &Resolver{config: config, behind: behind, history: newHistory(), servers: newServers()}
	r.view.Store(newView(config, contract.Domain{Name: config.ClusterDomain, State: contract.DomainUnconfirmed}, nil))
	r.cache = newCache(kernel, &r.view, log)
	return r
}

// SetNode replaces the known pods. It applies to open sessions too.
func (r *Resolver) SetNode(node *model.Node) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if old := r.view.Load(); !reflect.DeepEqual(old.clients, node.DNSClients) {
		r.view.Store(newView(r.config, old.domain, node.DNSClients))
		r.cache.forgetFormerPods()
	}
	r.cache.setStale(node.ServicesStale)
	return nil
}

// DistrustServices implements contract.Names.
func (r *Resolver) DistrustServices() { r.cache.setStale(true) }

// Apply forgets the answers that the Services' changes make wrong.
func (r *Resolver) Apply(services []*model.Service) []model.Failure {
	if r.config.On() {
		r.cache.applyServices(services)
	}
	return nil
}

// Prune marks the Services as complete, so that a name which is not among them is known to be absent.
func (r *Resolver) Prune() error {
	r.cache.completeServices()
	return nil
}

func (r *Resolver) searchListOf(client netip.Addr) *searchList {
	return r.view.Load().searchListOf(client)
}

// Stats returns the counters.
func (r *Resolver) Stats() contract.DNSStats {
	c := &r.counts
	return contract.DNSStats{
		Queries:      c.queries.Load(),
		Opaque:       c.opaque.Load(),
		Overflow:     c.overflow.Load(),
		Retries:      c.retries.load(),
		Shortcuts:    c.shortcuts.load(),
		Probes:       c.probes.Load(),
		Hedges:       c.hedges.Load(),
		HedgesWon:    c.hedgesWon.Load(),
		Unanswered:   c.unanswered.Load(),
		CacheHits:    c.cacheHits.Load(),
		CacheMisses:  c.cacheMisses.Load(),
		Latency:      r.servers.latencies(),
		Pending:      int(r.budget.total.Load()),
		CacheEntries: r.cache.len(),
	}
}

func (c *walkCounts) load() contract.DNSWalks {
	return contract.DNSWalks{Found: c.found.Load(), Absent: c.absent.Load(), Failed: c.failed.Load()}
}
