package metrics

import (
	"time"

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
	desc    *prometheus.Desc
	collect func(figures S, out chan<- prometheus.Metric)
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
		m.collect(figures, out)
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
func keyed[S any, K ~string, N number](
	kind prometheus.ValueType, name, help, label string, values func(S) map[K]N,
) metric[S] {
	return labelled(kind, name, help, []string{label}, func(figures S, emit emit) {
		for key, value := range values(figures) {
			emit(float64(value), string(key))
		}
	})
}

func labelled[S any](kind prometheus.ValueType, name, help string, labels []string, samples func(S, emit)) metric[S] {
	desc := prometheus.NewDesc(name, help, labels, nil)
	return metric[S]{desc, func(figures S, out chan<- prometheus.Metric) {
		samples(figures, func(value float64, labels ...string) {
			sample, err := prometheus.NewConstMetric(desc, kind, value, labels...)
			if err != nil {
				sample = prometheus.NewInvalidMetric(desc, err)
			}
			out <- sample
		})
	}}
}

// durations defines a histogram without labels. It has a count for each upper bound, and one for all the rest.
func durations[S any](
	name, help string, read func(S) (bounds []time.Duration, counts []uint64, sum time.Duration),
) metric[S] {
	desc := prometheus.NewDesc(name, help, nil, nil)
	return metric[S]{desc, func(figures S, out chan<- prometheus.Metric) {
		bounds, counts, sum := read(figures)
		out <- histogram(desc, bounds, counts, sum)
	}}
}

func histogram(
	desc *prometheus.Desc, bounds []time.Duration, counts []uint64, sum time.Duration, labels ...string,
) prometheus.Metric {
	buckets, total := map[float64]uint64{}, uint64(0)
	for i, bound := range bounds {
		total += counts[i]
		buckets[bound.Seconds()] = total
	}
	sample, err := prometheus.NewConstHistogram(desc, total+counts[len(bounds)], sum.Seconds(), buckets, labels...)
	if err != nil {
		return prometheus.NewInvalidMetric(desc, err)
	}
	return sample
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
