package datapath

import "github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"

// Reason names a cause for refusing or dropping a packet, or for choosing a
// lane. The values appear in metrics and in JSON output.
type Reason string

// The reasons that the tools treat apart from the others.
const (
	NoLocalEndpoints Reason = "no-local-endpoints"
	StandingBy       Reason = "standing-by"
	// DialFailed is a failed attempt that the client was not told of. Unlike other failures, it does not end the flow.
	DialFailed Reason = "dial-failed"
)

// effect is what became of the packet or flow.
type effect uint8

const (
	passed effect = iota
	refused
	dropped
	diverted
	discarded
)

type reasonInfo struct {
	name        Reason
	effect      effect
	description string
}

var reasons = map[bpf.CReason]reasonInfo{
	bpf.CReasonREASON_NO_ENDPOINTS: {"no-endpoints", refused, "the Service has no usable endpoint on any node"},
	bpf.CReasonREASON_NO_SUCH_PORT: {
		"no-such-port", refused, "the address is a cluster IP, but its Service has no such port",
	},
	bpf.CReasonREASON_ENDPOINT_GONE: {"endpoint-gone", refused, "the endpoint left its Service and fell silent"},
	bpf.CReasonREASON_NEEDS_RELAY: {
		"needs-relay", refused, "the Service asks for a PROXY header, and the relay could not take the connection",
	},
	bpf.CReasonREASON_SOURCE_RANGE: {"source-range", dropped, "the client is outside loadBalancerSourceRanges"},
	bpf.CReasonREASON_NO_LOCAL_ENDPOINTS: {
		NoLocalEndpoints, dropped, "the traffic policy is Local and this node has no endpoint",
	},
	bpf.CReasonREASON_UNALLOCATED:  {"unallocated", dropped, "the address is in a Service range, but no Service has it"},
	bpf.CReasonREASON_TABLE_FULL:   {"table-full", dropped, "the flow table has no room for this client (raise --max-flows)"},
	bpf.CReasonREASON_NO_MEMORY:    {"no-memory", dropped, "the kernel had no memory to edit the packet"},
	bpf.CReasonREASON_UNREADABLE:   {"unreadable", dropped, "a TCP header is split, or lies behind too many IPv6 headers"},
	bpf.CReasonREASON_RELAY_CLOSED: {"relay-closed", diverted, "the relay is stopped, frozen or full"},
	bpf.CReasonREASON_RELAY_BEHIND: {
		"relay-behind", diverted, "work waits too long for the relay, which is short of CPU time",
	},
	bpf.CReasonREASON_BUSY:            {"busy", diverted, "the Service gets 100 or more new flows a second on this node"},
	bpf.CReasonREASON_RELAY_SILENT:    {"relay-silent", diverted, "the relay did not take up the first packet"},
	bpf.CReasonREASON_NO_RECORD:       {"table-full", diverted, "the flow table has no room for this client (raise --max-flows)"},
	bpf.CReasonREASON_END_TO_END:      {"end-to-end", diverted, "the SYN has data or options that no relay can stand behind"},
	bpf.CReasonREASON_LINK:            {"link", diverted, "the packet could not resume on its link after a detour"},
	bpf.CReasonREASON_SOCKET:          {"socket", diverted, "a retry could not be sent as the client's own socket"},
	bpf.CReasonREASON_FRAGMENTED:      {"fragmented", diverted, "the first packet came in IP fragments"},
	bpf.CReasonREASON_TOO_MANY_HELD:   {"too-many-held", diverted, "the relay holds too many SYNs, of this client or of all"},
	bpf.CReasonREASON_HOST_SOCKET:     {"host-socket", passed, "a socket of the node has the port"},
	bpf.CReasonREASON_RELAY_FAILED:    {"relay-failed", passed, "every endpoint that the relay tried refused the connection"},
	bpf.CReasonREASON_STANDING_BY:     {StandingBy, passed, "kube-proxy has rules on this node, so sluice stands by"},
	bpf.CReasonREASON_DIAL_FAILED:     {DialFailed, passed, "an endpoint failed one attempt, and the client was not told"},
	bpf.CReasonREASON_ENDPOINT_FAILED: {"endpoint-failed", passed, "the client got no service from the endpoint"},
	bpf.CReasonREASON_RELAY_GAVE_UP: {
		"relay-gave-up", passed, "the relay could not carry the flow (sluice_relay_failures_total says why)",
	},
	bpf.CReasonREASON_NO_FLOW: {"no-flow", discarded, "the packet is from or for the relay, and its flow has ended"},
	bpf.CReasonREASON_STALE_SEGMENT: {
		"stale-segment", discarded, "a socket of the relay sent the segment after the hand-off or the close",
	},
	bpf.CReasonREASON_HIDDEN_REFUSAL: {
		"hidden-refusal", discarded, "an endpoint refused, and the client's next SYN will go to another",
	},
	bpf.CReasonREASON_RESTARTED: {
		"restarted", discarded, "the packet's flow could get no DNAT, and the client's next packet will start a new one",
	},

	// Only format 1 counted these. Its counts carry on, and so do their series in the metrics.
	bpf.CReasonREASON_NO_SOURCE_PORT: {"no-source-port", dropped, "every source port towards the endpoint was in use"},
	bpf.CReasonREASON_EGRESS_POLICY:  {"egress-policy", diverted, "a NetworkPolicy may have selected the client's pod"},
	bpf.CReasonREASON_REVERSE_PATH:   {"reverse-path", diverted, "the route back to the client left by another link"},
	bpf.CReasonREASON_STALE_NAT: {
		"stale-nat", diverted, "netfilter had translated the flow since before it was for a Service",
	},
}

// Describe explains the reason in a clause.
func (r Reason) Describe() string {
	for _, info := range reasons {
		if info.name == r {
			return info.description
		}
	}
	return ""
}
