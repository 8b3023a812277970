package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/controller"
)

// Controller exports a controller's status.
func Controller(status func() controller.Status) prometheus.Collector {
	type figures = controller.Status
	return scraped[figures]{
		read: func() (figures, bool) { return status(), true },
		metrics: []metric[figures]{
			single(gauge, rules+"service_changes_pending", "Changes to Services that wait to be applied.",
				func(s figures) int { return s.PendingServices }),
			single(gauge, rules+"endpoint_changes_pending", "Changes to EndpointSlices that wait to be applied.",
				func(s figures) int { return s.PendingSlices }),
			// kube-proxy gave this gauge a counter's name. Untyped, it passes promtool.
			labelled(prometheus.UntypedValue, rules+"no_local_endpoints_total",
				"Ports with a Local traffic policy and no endpoint on this node.",
				[]string{"traffic_policy", familyLabel}, func(s figures, emit emit) {
					for _, count := range s.NoLocalEndpoints {
						emit(float64(count.Ports), count.Policy, count.Family)
					}
				}),
			labelled(gauge, "sluice_services", "Services, by their lane and the reason for it.",
				[]string{"lane", "reason"}, func(s figures, emit emit) {
					for _, count := range s.Lanes {
						emit(float64(count.Services), count.Lane, string(count.Reason))
					}
				}),
			single(gauge, "sluice_endpoints", "Endpoints, once for each port and family.",
				func(s figures) int { return s.Endpoints }),
			single(gauge, "sluice_failing_services", "Services that could not be applied and are being retried.",
				func(s figures) int { return s.FailingServices }),
			single(counter, "sluice_apply_failures_total", "Attempts to apply a Service that failed.",
				func(s figures) uint64 { return s.ApplyFailures }),
			single(gauge, "sluice_missing_grants", "RBAC rules that sluice lacks.",
				func(s figures) int { return len(s.MissingGrants) }),
			single(gauge, "sluice_source_errors", "Standing faults of the API server or the manifests.",
				func(s figures) int { return len(s.SourceErrors) }),
		},
	}
}
