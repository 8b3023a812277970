package dns

import (
	"net/netip"
	"sync/atomic"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

// Resolver is what all sessions share. It is safe for concurrent use.
type Resolver struct {
	config contract.DNSConfig
	behind func() bool
	// shared holds the two suffixes that every namespace has. stranger is the
	// search list of a client that is no known pod.
	shared   []name
	stranger *searchList
	pods     atomic.Pointer[map[netip.Addr]*searchList]

	budget  budget
	history *history
	cache   cache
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
func NewResolver(config contract.DNSConfig, behind func() bool) *Resolver {
	r := &Resolver{
		config:   config,
		behind:   behind,
		shared:   toNames(contract.DNSConfig{ClusterDomain: config.ClusterDomain}.Suffixes("")),
		stranger: newSearchList(config, model.DNSClient{Namespace: config.DefaultNamespace}),
		history:  newHistory(),
	}
	r.SetClients(nil)
	return r
}

// SetClients replaces the known pods. It applies to open sessions too.
func (r *Resolver) SetClients(clients map[netip.Addr]model.DNSClient) {
	pods := make(map[netip.Addr]*searchList, len(clients))
	for addr, client := range clients {
		pods[addr] = newSearchList(r.config, client)
	}
	r.pods.Store(&pods)
}

func (r *Resolver) searchListOf(client netip.Addr) *searchList {
	if list, known := (*r.pods.Load())[client]; known {
		return list
	}
	return r.stranger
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
		Pending:      int(r.budget.total.Load()),
		CacheEntries: r.cache.len(),
	}
}

func (c *walkCounts) load() contract.DNSWalks {
	return contract.DNSWalks{Found: c.found.Load(), Absent: c.absent.Load(), Failed: c.failed.Load()}
}
