package datapath

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/sluice-proxy/sluice/internal/contract"
	"github.com/sluice-proxy/sluice/internal/model"
	"github.com/sluice-proxy/sluice/pkg/internal/kernel/datapath/internal/bpf"
)

// Carrier says who moves a flow's packets.
type Carrier string

// The carriers. The values appear in metrics and in JSON output.
const (
	InGo      Carrier = "relay"
	HandedOff Carrier = "handoff"
	Direct    Carrier = "direct"
	// Remapped is only for flows of format 1, which changed the source port of other
	// traffic that had the same addresses and ports as a Service flow.
	Remapped Carrier = "remapped"
)

// Flow is one entry of the flow table.
type Flow struct {
	Protocol         model.Protocol
	Client, Frontend netip.AddrPort
	// Source is the client as Endpoint sees it. Both are invalid until the flow
	// has an endpoint.
	Source, Endpoint netip.AddrPort
	// Service is "namespace/name:port", or empty once the Service is gone.
	Service string
	Port    model.PortID
	Carrier Carrier
	// State is "opening", "established", "closing" or "closed".
	State string
	// Open is false once the flow has been reset, or both peers have finished sending.
	Open      bool
	Age, Idle time.Duration
	// BytesOut counts the client's packets and BytesIn the endpoint's, with headers.
	BytesOut, BytesIn uint64
}

// Port is a Service port as the kernel's maps hold it.
type Port struct {
	ID                           model.PortID
	Key                          model.PortKey
	Frontends                    []model.Frontend
	Cluster, Local, Spare        []netip.AddrPort
	Members                      map[netip.AddrPort]Member
	Balancing                    Balancing
	InternalLocal, ExternalLocal bool
	Affinity                     time.Duration
	Lane                         model.Lane
	LaneReason                   model.LaneReason
}

// Balancing is what the kernel knows of a port's balancing.
type Balancing struct {
	Algorithm model.Algorithm
	SlowStart time.Duration
	Holds     bool
	Proxy     model.ProxyVersion
}

// Member is what the kernel knows of one of a port's endpoints.
type Member struct {
	Weight uint16
	// Warming is how much of its slow start is left.
	Warming time.Duration
	Health  Health
}

// Explanation is what eBPF would do with a first packet.
type Explanation struct {
	// Verdict is "pass", "reject", "drop", "relay" or "direct".
	Verdict string
	Reason  Reason
	// Service is empty when the destination is no frontend. The fields after it
	// are set only when it is not.
	Service    string
	Kind       model.FrontendKind
	Set        model.Set
	Endpoints  []netip.AddrPort
	Masquerade bool
	Balancing  Balancing
	// Affinity is true if a pin may decide the choice.
	Affinity bool
	// Choice is the endpoint that a flow would get now, if there is one. It may be a random one.
	Choice netip.AddrPort
	// Health has an entry for each endpoint of the port that is failing.
	Health map[netip.AddrPort]Health
}

// Stats are the kernel's counters. They live as long as the pinned maps.
type Stats struct {
	// Flows counts the flows that started in Go or direct, and those handed off.
	Flows map[Carrier]uint64
	// Bytes counts what each carrier moved, in whole packets.
	Bytes map[Carrier]uint64
	// Refused and Dropped count packets by cause.
	Refused, Dropped map[Reason]uint64
	// Discarded counts the packets that sluice drops in the ordinary course of things, with no harm to any flow.
	Discarded map[Reason]uint64
	// FailedDials counts the attempts that endpoints have failed, and FailedFlows those of them that the client felt.
	FailedDials, FailedFlows map[contract.Cause]uint64
	// FailingEndpoints counts those that have failed several attempts in a row. Only a Datapath fills it in.
	FailingEndpoints int
	// Diverted counts flows of the relay lane that went direct, by cause.
	Diverted map[Reason]uint64
	// Retries counts the direct flows that moved on to another endpoint.
	Retries uint64
	// DNSHits counts the queries that eBPF answered from the cache.
	DNSHits uint64
	// LocalhostRefusals counts the first packets for a localhost NodePort that the relay could not take.
	LocalhostRefusals map[Transport]uint64
	// Maps holds the fill of each table, as of the last sweep or write.
	Maps []MapFill
}

// Transport is one protocol in one family.
type Transport struct {
	Family   model.Family
	Protocol model.Protocol
}

// FlowTable is the name of the flow table in a MapFill and in a Report.
const FlowTable = "flows"

// MapFill says how full one map is.
type MapFill struct {
	Name              string
	Entries, Capacity int
}

// NearlyFull has the same threshold as the alert. The table of pins makes room by itself.
func (m MapFill) NearlyFull() bool { return m.Name != bpf.CMapPins && m.Entries*100 > m.Capacity*85 }

// Warning is for a table that is nearly full.
func (m MapFill) Warning() string {
	effect := "a Service that does not fit is not served"
	if m.Name == FlowTable {
		effect = "a flow that does not fit gets no retries, DNS handling or bypass, so raise --max-flows"
	}
	return fmt.Sprintf("the table of %s is nearly full (%d of %d): %s", m.Name, m.Entries, m.Capacity, effect)
}
