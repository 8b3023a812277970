package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/hostnet"
	"github.com/sluice-proxy/sluice/pkg/internal/ops/admin"
)

// Lifecycle holds the daemon's phase, the state of the node's network set-up, and the counts of takeovers.
type Lifecycle struct {
	Phase admin.Phase
	Host  hostnet.Status
	// TookOver counts the daemons that this one replaced. FailedTakeovers counts the successors that failed to replace
	// this one.
	TookOver, FailedTakeovers uint64
}

// Daemon exports a daemon's Lifecycle.
func Daemon(read func() Lifecycle) prometheus.Collector {
	return scraped[Lifecycle]{
		read: func() (Lifecycle, bool) { return read(), true },
		metrics: []metric[Lifecycle]{
			keyed(gauge, "sluice_state", "1 for the state that the daemon is in.", "state",
				func(l Lifecycle) map[string]int {
					return map[string]int{
						"starting": oneIf(l.Phase == admin.Starting),
						"standby":  oneIf(l.Phase == admin.StandingBy),
						"active":   oneIf(l.Phase == admin.Serving || l.Phase == admin.HandingOver),
						"stopping": oneIf(l.Phase == admin.Stopping),
					}
				}),
			keyed(counter, "sluice_takeovers_total", "Takeovers that this daemon made, and those from it that failed.",
				"result",
				func(l Lifecycle) map[string]uint64 {
					return map[string]uint64{"succeeded": l.TookOver, "failed": l.FailedTakeovers}
				}),
			keyed(counter, "sluice_repairs_total", "Parts of sluice's network set-up that had to be put back.", "part",
				func(l Lifecycle) map[hostnet.Part]uint64 { return l.Host.Repairs }),
			single(gauge, "sluice_links", "Links that carry sluice's programs.", func(l Lifecycle) int {
				if l.Host.State == nil {
					return 0
				}
				return len(l.Host.State.Links)
			}),
		},
	}
}
