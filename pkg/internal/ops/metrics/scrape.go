package metrics

import (
	"github.com/prometheus/client_golang/prometheus"
)

// scraped is a collector of figures that another part keeps. It reads them once
// for each scrape, so the packet paths never touch Prometheus.
type scraped[S any] struct {
	// read returns false while the part has no figures.
	read    func() (S, bool)
	metrics []metric[S]
}

// metric is one name, and how to find its samples in the figures.
type metric[S any] struct {
	kind    prometheus.ValueType
	desc    *prometheus.Desc
	samples func(figures S, emit emit)
}

// emit adds a sample.
type emit func(value float64, labels ...string)

type number interface{ ~int | ~uint64 | ~float64 }

func (s scraped[S]) Describe(out chan<- *prometheus.Desc) {
	for _, m := range s.metrics {
		out <- m.desc
	}
}

func (s scraped[S]) Collect(out chan<- prometheus.Metric) {
	figures, ok := s.read()
	if !ok {
		return
	}
	for _, m := range s.metrics {
		m.samples(figures, func(value float64, labels ...string) {
			sample, err := prometheus.NewConstMetric(m.desc, m.kind, value, labels...)
			if err != nil {
				sample = prometheus.NewInvalidMetric(m.desc, err)
			}
			out <- sample
		})
	}
}

const (
	counter = prometheus.CounterValue
	gauge   = prometheus.GaugeValue
)

// single defines a metric without labels.
func single[S any, N number](kind prometheus.ValueType, name, help string, value func(S) N) metric[S] {
	return labelled(kind, name, help, nil, func(figures S, emit emit) { emit(float64(value(figures))) })
}

// keyed defines a metric with one sample for each key of a map.
func keyed[S any, K ~string, N number](kind prometheus.ValueType, name, help, label string, values func(S) map[K]N) metric[S] {
	return labelled(kind, name, help, []string{label}, func(figures S, emit emit) {
		for key, value := range values(figures) {
			emit(float64(value), string(key))
		}
	})
}

func labelled[S any](kind prometheus.ValueType, name, help string, labels []string, samples func(S, emit)) metric[S] {
	return metric[S]{kind: kind, desc: prometheus.NewDesc(name, help, labels, nil), samples: samples}
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
