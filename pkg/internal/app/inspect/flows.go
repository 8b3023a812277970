package inspect

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice-proxy/sluice/internal/model"
)

// Filter selects flows. A zero field selects all.
type Filter struct {
	// Service is "namespace/name".
	Service  string
	Address  netip.Prefix
	Port     uint16
	Protocol model.Protocol
	Carrier  string
}

func (f Filter) admits(service string, protocol model.Protocol, ends ...netip.AddrPort) bool {
	service, _, _ = strings.Cut(service, ":")
	return (f.Service == "" || f.Service == service) && (f.Protocol == 0 || f.Protocol == protocol) &&
		slices.ContainsFunc(ends, func(end netip.AddrPort) bool {
			return (!f.Address.IsValid() || f.Address.Contains(end.Addr())) && (f.Port == 0 || f.Port == end.Port())
		})
}

// Flows is the report of `sluice flows`.
type Flows struct {
	Flows []Flow `json:"flows"`
}

// Flow is one entry of the flow table.
type Flow struct {
	Service  string `json:"service"`
	Protocol string `json:"protocol"`
	Client   string `json:"client"`
	Frontend string `json:"frontend"`
	// Source is the client as the endpoint sees it.
	Source   string `json:"source"`
	Endpoint string `json:"endpoint"`
	// Carrier is relay while the flow is in Go, and handoff, direct or remapped in the kernel.
	Carrier     string  `json:"carrier"`
	State       string  `json:"state"`
	AgeSeconds  float64 `json:"ageSeconds"`
	IdleSeconds float64 `json:"idleSeconds"`
	BytesOut    uint64  `json:"bytesOut"`
	BytesIn     uint64  `json:"bytesIn"`
}

// Flows reports the flows that the filter selects, oldest first.
func (n *Node) Flows(filter Filter) (*Flows, error) {
	if n.kernel == nil {
		return nil, errNotSynced
	}
	flows, err := n.kernel.Flows()
	report := &Flows{Flows: []Flow{}}
	for i := range flows {
		f := &flows[i]
		if filter.admits(f.Service, f.Protocol, f.Client, f.Frontend, f.Source, f.Endpoint) && (filter.Carrier == "" || filter.Carrier == string(f.Carrier)) {
			report.Flows = append(report.Flows, Flow{
				Service: f.Service, Protocol: f.Protocol.String(), Carrier: string(f.Carrier), State: f.State,
				Client: addrText(f.Client), Frontend: addrText(f.Frontend), Source: addrText(f.Source), Endpoint: addrText(f.Endpoint),
				AgeSeconds: f.Age.Seconds(), IdleSeconds: f.Idle.Seconds(), BytesOut: f.BytesOut, BytesIn: f.BytesIn,
			})
		}
	}
	return report, err
}

// OK implements Report.
func (*Flows) OK() bool { return true }

// WriteText implements Report.
func (r *Flows) WriteText(t *Table) {
	t.Row("SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "SEEN AS", "ENDPOINT", "CARRIER", "STATE", "AGE", "OUT", "IN")
	for i := range r.Flows {
		f := &r.Flows[i]
		t.Row(orDash(f.Service), f.Protocol, f.Client, f.Frontend, orDash(f.Source), orDash(f.Endpoint), f.Carrier, f.State,
			secondsText(f.AgeSeconds), strconv.FormatUint(f.BytesOut, 10), strconv.FormatUint(f.BytesIn, 10))
	}
}

// Failures is the report of `sluice flows --failed`.
type Failures struct {
	Failures []Failure `json:"failures"`
}

// Failure is a recent refusal, drop or failed dial.
type Failure struct {
	Service     string  `json:"service"`
	Protocol    string  `json:"protocol"`
	Client      string  `json:"client"`
	Frontend    string  `json:"frontend"`
	Reason      string  `json:"reason"`
	Description string  `json:"description"`
	AgeSeconds  float64 `json:"ageSeconds"`
}

// Failures reports the latest failures that the filter selects, oldest first.
func (n *Node) Failures(filter Filter) (*Failures, error) {
	if n.kernel == nil {
		return nil, errNotSynced
	}
	failures, err := n.kernel.Failures()
	report := &Failures{Failures: []Failure{}}
	for _, f := range failures {
		if filter.admits(f.Service, f.Protocol, f.Client, f.Frontend) {
			report.Failures = append(report.Failures, Failure{
				Service: f.Service, Protocol: f.Protocol.String(), Client: f.Client.String(), Frontend: f.Frontend.String(),
				Reason: string(f.Reason), Description: f.Reason.Describe(), AgeSeconds: f.Age.Seconds(),
			})
		}
	}
	return report, err
}

// OK implements Report.
func (*Failures) OK() bool { return true }

// WriteText implements Report.
func (r *Failures) WriteText(t *Table) {
	t.Row("AGO", "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "REASON")
	for _, f := range r.Failures {
		t.Row(secondsText(f.AgeSeconds), orDash(f.Service), f.Protocol, f.Client, f.Frontend, f.Reason+": "+f.Description)
	}
}
