package metrics

import (
	"log/slog"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/health"
)

// SLIs returns the handlers of /healthz and /metrics/slis on the metrics address. As in every Kubernetes component,
// /healthz has the one check "ping", which only shows that the process answers, and /metrics/slis counts those checks.
func SLIs(started time.Time, log *slog.Logger) (healthz, slis http.Handler) {
	registry := prometheus.NewRegistry()
	factory := promauto.With(registry)
	factory.NewGauge(prometheus.GaugeOpts{
		Name: "process_start_time_seconds", Help: "When the process started, in seconds since 1970.",
	}).Set(float64(started.Unix()))
	last := factory.NewGaugeVec(prometheus.GaugeOpts{
		Name: "kubernetes_healthcheck", Help: "1 if a health check last succeeded.",
	}, []string{"name", "type"})
	total := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "kubernetes_healthchecks_total", Help: "Health checks, by their result.",
	}, []string{"name", "type", "status"})
	ping := func() error {
		last.WithLabelValues("ping", "healthz").Set(1)
		total.WithLabelValues("ping", "healthz", "success").Inc()
		return nil
	}
	return health.Check(ping), Handler(registry, log)
}
