package metrics

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath"
)

// Traffic holds the figures of both halves of the data plane.
type Traffic struct {
	Kernel datapath.Stats
	Relay  contract.Stats
	// Services is empty without --metrics-per-service.
	Services map[model.ServiceName]*datapath.Meter
	// LostEvents counts the events that --flow-log was too slow for, or could not write.
	LostEvents uint64
}

// DataPlane exports the figures of the kernel and the relay. read returns false
// while this daemon has none to give.
func DataPlane(read func() (Traffic, bool)) prometheus.Collector {
	return scraped[Traffic]{
		read: read,
		metrics: slices.Concat(kernelMetrics(), relayMetrics(), holdMetrics(), handoffMetrics(), localhostMetrics(),
			dnsMetrics(), serviceMetrics()),
	}
}

func kernelMetrics() []metric[Traffic] {
	maps := func(name, help string, value func(datapath.MapFill) int) metric[Traffic] {
		return labelled(gauge, name, help, []string{"map"}, func(t Traffic, emit emit) {
			for _, fill := range t.Kernel.Maps {
				emit(float64(value(fill)), fill.Name)
			}
		})
	}
	return []metric[Traffic]{
		labelled(counter, "sluice_flows_total", "Flows, by the lane that they started in.", []string{"lane"},
			func(t Traffic, emit emit) {
				emit(float64(t.Kernel.Flows[datapath.InGo]), model.Relay.String())
				emit(float64(t.Kernel.Flows[datapath.Direct]), model.Direct.String())
			}),
		single(counter, "sluice_remapped_flows_total",
			"Flows to no Service whose source port was changed to avoid a collision.",
			func(t Traffic) uint64 { return t.Kernel.Flows[datapath.Remapped] }),
		keyed(counter, "sluice_bytes_total", "Bytes of whole packets, by what carried them.", "carrier",
			func(t Traffic) map[datapath.Carrier]uint64 { return t.Kernel.Bytes }),
		keyed(counter, "sluice_refused_packets_total", "Packets answered with a reset or an ICMP error.", "reason",
			func(t Traffic) map[datapath.Reason]uint64 { return t.Kernel.Refused }),
		keyed(counter, "sluice_dropped_packets_total", "Packets dropped in silence.", "reason",
			func(t Traffic) map[datapath.Reason]uint64 { return t.Kernel.Dropped }),
		keyed(counter, "sluice_discarded_packets_total", "Packets that sluice drops in the ordinary course of things.",
			"reason",
			func(t Traffic) map[datapath.Reason]uint64 { return t.Kernel.Discarded }),
		keyed(counter, "sluice_failed_dials_total", "Attempts that an endpoint failed, also those that a retry hid.",
			"cause",
			func(t Traffic) map[contract.Cause]uint64 { return t.Kernel.FailedDials }),
		keyed(counter, "sluice_failed_flows_total", "Flows whose client got no service from any endpoint.", "cause",
			func(t Traffic) map[contract.Cause]uint64 { return t.Kernel.FailedFlows }),
		single(gauge, "sluice_failing_endpoints", "Endpoints that have failed their last three attempts or more.",
			func(t Traffic) int { return t.Kernel.FailingEndpoints }),
		single(counter, "sluice_flow_log_lost_events_total",
			"Events that the flow log could not keep up with, or could not write.",
			func(t Traffic) uint64 { return t.LostEvents }),
		keyed(counter, "sluice_diverted_flows_total", "Flows of the relay lane that went direct.", "reason",
			func(t Traffic) map[datapath.Reason]uint64 { return t.Kernel.Diverted }),
		labelled(counter, "sluice_dial_retries_total", "Connections that moved on to another endpoint.",
			[]string{"lane"}, func(t Traffic, emit emit) {
				emit(float64(t.Relay.DialRetries), model.Relay.String())
				emit(float64(t.Kernel.Retries), model.Direct.String())
			}),
		maps("sluice_map_entries", "Entries in an eBPF map.", func(m datapath.MapFill) int { return m.Entries }),
		maps("sluice_map_capacity", "Entries that an eBPF map can hold.",
			func(m datapath.MapFill) int { return m.Capacity }),
	}
}
