package metrics

import (
	"context"
	"fmt"
	"net/url"
	"runtime"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	clientmetrics "k8s.io/client-go/tools/metrics"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/version"
)

// RegisterProcess registers what belongs to the whole process: its build, the Go runtime, and its requests to the API
// server. client-go takes only one registration, so only the first call gets the request metrics.
func RegisterProcess(registerer prometheus.Registerer) {
	registerer.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory, build := promauto.With(registerer), version.Get()
	factory.NewGauge(prometheus.GaugeOpts{
		Name: "sluice_build_info", Help: "Always 1; the labels name the build.",
		ConstLabels: prometheus.Labels{"version": build.Version, "commit": build.Commit},
	}).Set(1)
	factory.NewGauge(prometheus.GaugeOpts{
		Name:        "kubernetes_build_info",
		Help:        "Always 1; the labels name the release of Kubernetes whose libraries the build has.",
		ConstLabels: kubernetesBuild(build),
	}).Set(1)

	requests := apiRequests{
		results: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "rest_client_requests_total", Help: "Requests to the API server.",
		}, []string{"code", "method", "host"}),
		durations: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "rest_client_request_duration_seconds", Help: "Time that a request to the API server took.",
			Buckets: []float64{0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60},
		}, []string{"verb", "host"}),
	}
	clientmetrics.Register(clientmetrics.RegisterOpts{RequestResult: requests, RequestLatency: requests})
}

// kubernetesBuild has the labels that every Kubernetes component gives this metric.
func kubernetesBuild(build version.Info) prometheus.Labels {
	major, minor, patch := version.Kubernetes()
	commit, dirty := strings.CutSuffix(build.Commit, "-dirty")
	return prometheus.Labels{
		"major": major, "minor": minor, "git_version": fmt.Sprintf("v%s.%s.%s+sluice", major, minor, patch),
		"git_commit": commit, "git_tree_state": map[bool]string{true: "dirty", false: "clean"}[dirty], "build_date": "",
		"go_version": build.Go, "compiler": runtime.Compiler, "platform": build.Platform,
	}
}

type apiRequests struct {
	results   *prometheus.CounterVec
	durations *prometheus.HistogramVec
}

func (a apiRequests) Increment(_ context.Context, code, method, host string) {
	a.results.WithLabelValues(code, method, host).Inc()
}

func (a apiRequests) Observe(_ context.Context, verb string, target url.URL, latency time.Duration) {
	a.durations.WithLabelValues(verb, target.Host).Observe(latency.Seconds())
}
