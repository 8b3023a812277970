// Package metrics defines what sluice exports to Prometheus: kube-proxy's
// metrics, under the names that dashboards know, and its own.
package metrics

import (
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/cluster/controller"
)

const (
	rules       = "kubeproxy_sync_proxy_rules_"
	familyLabel = "ip_family"
)

// Proxy holds those of kube-proxy's metrics that are updated as things happen, and not read at each scrape.
type Proxy struct {
	syncs, fullSyncs, partialSyncs, programming *prometheus.HistogramVec
	lastSync, lastQueued                        *prometheus.GaugeVec
	serviceChanges, endpointChanges             prometheus.Counter
	healthz, livez                              *prometheus.CounterVec
}

// NewProxy registers one node's metrics.
func NewProxy(registerer prometheus.Registerer) *Proxy {
	factory := promauto.With(registerer)
	histogram := func(name, help string, buckets []float64) *prometheus.HistogramVec {
		return factory.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets},
			[]string{familyLabel})
	}
	timestamp := func(name, help string) *prometheus.GaugeVec {
		return factory.NewGaugeVec(prometheus.GaugeOpts{Name: name, Help: help}, []string{familyLabel})
	}
	answers := func(name, help string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, []string{"code"})
	}
	// The buckets are kube-proxy's, so that a cluster with both can add them up.
	syncBuckets := prometheus.ExponentialBuckets(0.001, 2, 15)
	programmingBuckets := slices.Concat([]float64{0.25, 0.5},
		prometheus.LinearBuckets(1, 1, 59), prometheus.LinearBuckets(60, 5, 12), prometheus.LinearBuckets(120, 30, 7))
	p := &Proxy{
		syncs: histogram(rules+"duration_seconds", "Time that a sync took.", syncBuckets),
		fullSyncs: histogram("kubeproxy_sync_full_proxy_rules_duration_seconds",
			"Time that a sync of every Service took.", syncBuckets),
		partialSyncs: histogram("kubeproxy_sync_partial_proxy_rules_duration_seconds",
			"Time that a sync of only the changes took.", syncBuckets),
		programming: histogram("kubeproxy_network_programming_duration_seconds",
			"Time from an endpoint's change in the cluster until this node served it.", programmingBuckets),
		lastSync:   timestamp(rules+"last_timestamp_seconds", "When the last sync succeeded."),
		lastQueued: timestamp(rules+"last_queued_timestamp_seconds", "When a sync was last asked for."),
		serviceChanges: factory.NewCounter(prometheus.CounterOpts{
			Name: rules + "service_changes_total", Help: "Changes to Services.",
		}),
		endpointChanges: factory.NewCounter(prometheus.CounterOpts{
			Name: rules + "endpoint_changes_total", Help: "Changes to EndpointSlices.",
		}),
		healthz: answers("kubeproxy_proxy_healthz_total", "Answers from /healthz."),
		livez:   answers("kubeproxy_proxy_livez_total", "Answers from /livez."),
	}
	// These series are made at zero, because rate() misses the first increase of a series that did not exist before.
	for _, family := range model.Families() {
		p.programming.WithLabelValues(family.String())
		p.partialSyncs.WithLabelValues(family.String())
	}
	for _, code := range []string{"200", "503"} {
		p.healthz.WithLabelValues(code)
		p.livez.WithLabelValues(code)
	}
	return p
}

// Queued records that a change waits.
func (p *Proxy) Queued(family model.Family) {
	p.lastQueued.WithLabelValues(family.String()).SetToCurrentTime()
}

// Synced records a pass of the controller.
func (p *Proxy) Synced(sync controller.Sync) {
	family, kind := sync.Family.String(), p.partialSyncs
	if sync.Full {
		kind = p.fullSyncs
	}
	kind.WithLabelValues(family).Observe(sync.Duration.Seconds())
	p.syncs.WithLabelValues(family).Observe(sync.Duration.Seconds())
	p.lastSync.WithLabelValues(family).SetToCurrentTime()
}

// Changed counts changed objects.
func (p *Proxy) Changed(services, slices int) {
	p.serviceChanges.Add(float64(services))
	p.endpointChanges.Add(float64(slices))
}

// Programmed records how long an endpoint's change took to arrive.
func (p *Proxy) Programmed(family model.Family, latency time.Duration) {
	p.programming.WithLabelValues(family.String()).Observe(latency.Seconds())
}

// Healthz counts an answer from /healthz.
func (p *Proxy) Healthz(code int) { p.healthz.WithLabelValues(strconv.Itoa(code)).Inc() }

// Livez counts an answer from /livez.
func (p *Proxy) Livez(code int) { p.livez.WithLabelValues(strconv.Itoa(code)).Inc() }
