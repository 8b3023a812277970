package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
)

// serviceMetrics have samples only with --metrics-per-service.
func serviceMetrics() []metric[Traffic] {
	labels := []string{"namespace", "service"}
	total := func(name, help string, value func(*datapath.Meter) uint64) metric[Traffic] {
		return labelled(counter, name, help, labels, func(t Traffic, emit emit) {
			for service, meter := range t.Services {
				emit(float64(value(meter)), service.Namespace, service.Name)
			}
		})
	}
	return []metric[Traffic]{
		total("sluice_service_flows_total", "A Service's flows.", func(m *datapath.Meter) uint64 { return m.Flows }),
		total("sluice_service_bytes_total", "A Service's payload, both ways.",
			func(m *datapath.Meter) uint64 { return m.Payload }),
		total("sluice_service_dial_retries_total", "A Service's connections that moved on to another endpoint.",
			func(m *datapath.Meter) uint64 { return m.Retries }),
		total("sluice_service_failures_total", "A Service's flows that failed.",
			func(m *datapath.Meter) uint64 { return m.FailedFlows }),
		total("sluice_service_refused_packets_total", "First packets for a Service that were refused.",
			func(m *datapath.Meter) uint64 { return m.Refusals }),
		total("sluice_service_dropped_packets_total", "First packets for a Service that were dropped.",
			func(m *datapath.Meter) uint64 { return m.Drops }),
		labelled(counter, "sluice_service_failed_dials_total", "Attempts that a Service's endpoints failed.",
			append(labels, "cause"),
			func(t Traffic, emit emit) {
				for service, meter := range t.Services {
					for cause, count := range meter.FailedDials {
						emit(float64(count), service.Namespace, service.Name, string(cause))
					}
				}
			}),
		handshakeMetric(labels),
	}
}

// handshakeMetric leaves out the Services that have had no connection, since each would take twenty series.
func handshakeMetric(labels []string) metric[Traffic] {
	desc := prometheus.NewDesc("sluice_service_handshake_duration_seconds",
		"How long a Service's clients waited for a SYN-ACK, over all attempts.", labels, nil)
	bounds := datapath.HandshakeBounds()
	return metric[Traffic]{desc, func(t Traffic, out chan<- prometheus.Metric) {
		for service, meter := range t.Services {
			if meter.HandshakeTime > 0 {
				out <- histogram(desc, bounds, meter.Handshakes[:], meter.HandshakeTime, service.Namespace, service.Name)
			}
		}
	}}
}
