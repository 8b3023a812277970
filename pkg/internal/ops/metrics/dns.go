package metrics

import (
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
)

func dnsMetrics() []metric[Traffic] {
	return []metric[Traffic]{
		keyed(counter, "sluice_dns_queries_total", "DNS queries that the relay followed, or forwarded untouched.",
			"handling",
			func(t Traffic) map[string]uint64 {
				return map[string]uint64{
					"followed": t.Relay.DNS.Queries, "opaque": t.Relay.DNS.Opaque, "overflow": t.Relay.DNS.Overflow,
				}
			}),
		labelled(counter, "sluice_dns_walks_total", "Walks through a client's search suffixes.",
			[]string{"kind", "result"}, func(t Traffic, emit emit) {
				for kind, walks := range map[string]contract.DNSWalks{"retry": t.Relay.DNS.Retries,
					"shortcut": t.Relay.DNS.Shortcuts} {
					emit(float64(walks.Found), kind, "found")
					emit(float64(walks.Absent), kind, "absent")
					emit(float64(walks.Failed), kind, "failed")
				}
			}),
		single(counter, "sluice_dns_probes_total", "Queries that walks sent to endpoints.",
			func(t Traffic) uint64 { return t.Relay.DNS.Probes }),
		single(counter, "sluice_dns_hedges_total", "Unanswered queries that were sent to a further endpoint.",
			func(t Traffic) uint64 { return t.Relay.DNS.Hedges }),
		single(counter, "sluice_dns_hedges_won_total", "Queries that the further endpoint answered first.",
			func(t Traffic) uint64 { return t.Relay.DNS.HedgesWon }),
		single(counter, "sluice_dns_unanswered_total", "Queries that no endpoint answered.",
			func(t Traffic) uint64 { return t.Relay.DNS.Unanswered }),
		keyed(counter, "sluice_dns_cache_lookups_total", "Lookups in the DNS cache.", "result",
			func(t Traffic) map[string]uint64 {
				return map[string]uint64{"hit": t.Kernel.DNSHits + t.Relay.DNS.CacheHits, "miss": t.Relay.DNS.CacheMisses}
			}),
		keyed(counter, "sluice_dns_cache_hits_total", "Hits in the DNS cache, by the part that answered.", "by",
			func(t Traffic) map[string]uint64 {
				return map[string]uint64{"kernel": t.Kernel.DNSHits, "relay": t.Relay.DNS.CacheHits}
			}),
		durations("sluice_dns_upstream_duration_seconds", "How long the DNS endpoints took to answer.",
			func(t Traffic) ([]time.Duration, []uint64, time.Duration) {
				bounds := contract.DNSLatencyBounds()
				return bounds[:], t.Relay.DNS.Latency.Counts[:], t.Relay.DNS.Latency.Sum
			}),
		single(gauge, "sluice_dns_cache_entries", "Answers in the DNS cache.",
			func(t Traffic) int { return t.Relay.DNS.CacheEntries }),
		single(gauge, "sluice_dns_pending_queries", "Queries that wait for an answer.",
			func(t Traffic) int { return t.Relay.DNS.Pending }),
	}
}
