package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
)

func relayMetrics() []metric[Traffic] {
	return []metric[Traffic]{
		single(gauge, "sluice_relay_open", "1 while the relay takes new flows.",
			func(t Traffic) int { return oneIf(t.Relay.LaneOpen) }),
		single(gauge, "sluice_relay_delay_seconds", "How long work has lately waited for the relay's slowest event loop.",
			func(t Traffic) float64 { return t.Relay.Delay.Seconds() }),
		byProtocol(counter, "sluice_relay_flows_total", "Flows that the relay took.",
			func(t contract.Traffic) uint64 { return t.Flows }),
		byProtocol(gauge, "sluice_relay_active_flows", "Connections in Go, and flows in the UDP client cache.",
			func(t contract.Traffic) int { return t.Active }),
		byProtocol(gauge, "sluice_relay_capacity", "The most flows that the relay can hold.",
			func(t contract.Traffic) int { return t.Capacity }),
		labelled(counter, "sluice_relay_bytes_total", "Payload that the relay copied: out from clients, in from endpoints.",
			[]string{"protocol", "direction"}, func(t Traffic, emit emit) {
				for protocol, traffic := range protocols(t.Relay) {
					emit(float64(traffic.BytesOut), protocol, "out")
					emit(float64(traffic.BytesIn), protocol, "in")
				}
			}),
		keyed(counter, "sluice_relay_failures_total", "Connections that the relay reset and datagrams that it dropped.",
			"reason",
			func(t Traffic) map[contract.Failure]uint64 { return t.Relay.Failures }),
		single(counter, "sluice_relay_overloads_total",
			"Times that the relay was full or behind, and sent new flows direct.",
			func(t Traffic) uint64 { return t.Relay.Overloads }),
		single(counter, "sluice_relay_evictions_total", "UDP flows that left a full client cache.",
			func(t Traffic) uint64 { return t.Relay.Evictions }),
		single(gauge, "sluice_relay_buffered_bytes", "Bytes held for slow readers.",
			func(t Traffic) int { return t.Relay.Buffered }),
		single(counter, "sluice_endpoint_skips_total", "Times that a failing endpoint was set aside.",
			func(t Traffic) uint64 { return t.Relay.Skips }),
		single(gauge, "sluice_skipped_endpoints", "Endpoints that are set aside now.",
			func(t Traffic) int { return t.Relay.Skipped }),
	}
}

func holdMetrics() []metric[Traffic] {
	return []metric[Traffic]{
		labelled(gauge, "sluice_held_connections", "Connections that wait for their Service to have an endpoint.",
			[]string{"namespace", "service"}, func(t Traffic, emit emit) {
				for service, count := range t.Relay.Held {
					emit(float64(count), service.Namespace, service.Name)
				}
			}),
		keyed(counter, "sluice_holds_total", "Connections that have waited for an endpoint, by how that ended.", "result",
			func(t Traffic) map[string]uint64 {
				return map[string]uint64{"served": t.Relay.HoldsServed, "failed": t.Relay.HoldsFailed}
			}),
	}
}

func handoffMetrics() []metric[Traffic] {
	return []metric[Traffic]{
		byProtocol(counter, "sluice_handoffs_total", "Flows handed off to the kernel.",
			func(t contract.Traffic) uint64 { return t.Handoffs }),
		keyed(counter, "sluice_handoff_stays_total", "Connections that could not be handed off.", "reason",
			func(t Traffic) map[contract.Outcome]uint64 { return t.Relay.Stays }),
		single(counter, "sluice_handoff_drains_total", "Times that a busy sender was held back for a hand-off.",
			func(t Traffic) uint64 { return t.Relay.Drains }),
	}
}

func localhostMetrics() []metric[Traffic] {
	const upstream = "kubeproxy_nftables_localhost_nodeport_"
	total := func(name, help string, value func(contract.Localhost) uint64) metric[Traffic] {
		return labelled(counter, name, help, []string{familyLabel}, func(t Traffic, emit emit) {
			for family, localhost := range t.Relay.Localhost {
				emit(float64(value(localhost)), family.String())
			}
		})
	}
	return []metric[Traffic]{
		labelled(gauge, "sluice_localhost_nodeports",
			"Localhost NodePorts that sluice serves, and those that a host process holds.",
			[]string{familyLabel, "state"}, func(t Traffic, emit emit) {
				for family, localhost := range t.Relay.Localhost {
					emit(float64(localhost.Served), family.String(), "served")
					emit(float64(localhost.Held), family.String(), "held")
				}
			}),
		total("sluice_localhost_flows_total", "Flows to localhost NodePorts.",
			func(l contract.Localhost) uint64 { return l.Flows }),
		total("sluice_localhost_failures_total", "Flows to localhost NodePorts that failed.",
			func(l contract.Localhost) uint64 { return l.Failures }),

		// kube-proxy's names for the same things.
		labelled(gauge, upstream+"listeners", "Localhost NodePorts that are served.", []string{familyLabel},
			func(t Traffic, emit emit) {
				for family, localhost := range t.Relay.Localhost {
					emit(float64(localhost.Served), family.String())
				}
			}),
		total(upstream+"listener_creation_failures_total",
			"Times that a host process was found to hold a localhost NodePort.",
			func(l contract.Localhost) uint64 { return l.Conflicts }),
		labelled(counter, upstream+"rejected_packets_total",
			"First packets for a localhost NodePort that the relay could not take.",
			[]string{familyLabel, "protocol"}, func(t Traffic, emit emit) {
				for transport, packets := range t.Kernel.LocalhostRefusals {
					emit(float64(packets), transport.Family.String(), transport.Protocol.String())
				}
			}),
		single(counter, "kubeproxy_iptables_localhost_nodeports_accepted_packets_total",
			"First packets for an IPv4 localhost NodePort that were accepted.",
			func(t Traffic) uint64 { return t.Relay.Localhost[model.IPv4].Flows }),
	}
}

func byProtocol[N number](kind prometheus.ValueType, name, help string, value func(contract.Traffic) N) metric[Traffic] {
	return labelled(kind, name, help, []string{"protocol"}, func(t Traffic, emit emit) {
		for protocol, traffic := range protocols(t.Relay) {
			emit(float64(value(traffic)), protocol)
		}
	})
}

func protocols(stats contract.Stats) map[string]contract.Traffic {
	return map[string]contract.Traffic{model.TCP.String(): stats.TCP, model.UDP.String(): stats.UDP}
}
