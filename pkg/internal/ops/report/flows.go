package report

import (
	"fmt"
	"strconv"
	"time"
)

// Parties says who talks to what. Only the daemon knows the names of pods and nodes.
type Parties struct {
	// Node is the one that saw the flow. The reports of a single node leave it out.
	Node         string `json:"node,omitempty"`
	Service      string `json:"service"`
	Protocol     string `json:"protocol"`
	Client       string `json:"client"`
	ClientPod    string `json:"clientPod,omitempty"`
	ClientNode   string `json:"clientNode,omitempty"`
	Frontend     string `json:"frontend"`
	Endpoint     string `json:"endpoint"`
	EndpointPod  string `json:"endpointPod,omitempty"`
	EndpointNode string `json:"endpointNode,omitempty"`
}

// client leaves out a client pod's node, which is always the node that reports the flow.
func (p *Parties) client() string {
	if p.ClientPod != "" {
		return Owner{Pod: p.ClientPod}.Label(p.Client)
	}
	return Owner{Node: p.ClientNode}.Label(p.Client)
}

func (p *Parties) endpoint() string { return Owner{p.EndpointPod, p.EndpointNode}.Label(p.Endpoint) }

// Flows is the report of `sluice flows`.
type Flows struct {
	Flows []Flow `json:"flows"`
}

// Flow is one entry of the flow table.
type Flow struct {
	Parties
	// Source is the client as the endpoint sees it.
	Source string `json:"source"`
	// Carrier is relay while the flow is in Go, and handoff, direct or remapped in the kernel.
	Carrier     string  `json:"carrier"`
	State       string  `json:"state"`
	AgeSeconds  float64 `json:"ageSeconds"`
	IdleSeconds float64 `json:"idleSeconds"`
	BytesOut    uint64  `json:"bytesOut"`
	BytesIn     uint64  `json:"bytesIn"`
}

// OK implements Report.
func (*Flows) OK() bool { return true }

// WriteText implements Report.
func (r *Flows) WriteText(t *Table) {
	ofCluster := len(r.Flows) > 0 && r.Flows[0].Node != ""
	t.nodeRow(ofCluster, "NODE", "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "SEEN AS", "ENDPOINT", "CARRIER", "STATE",
		"AGE", "OUT", "IN")
	for i := range r.Flows {
		f := &r.Flows[i]
		t.nodeRow(ofCluster, f.Node, OrDash(f.Service), f.Protocol, f.client(), f.Frontend, OrDash(f.Source),
			f.endpoint(), f.Carrier, f.State,
			secondsText(f.AgeSeconds), strconv.FormatUint(f.BytesOut, 10), strconv.FormatUint(f.BytesIn, 10))
	}
}

// Failures is the report of `sluice flows --failed`.
type Failures struct {
	Failures []Failure `json:"failures"`
}

// Failure is a recent refusal, drop or failed dial.
type Failure struct {
	Parties
	Reason      string `json:"reason"`
	Description string `json:"description"`
	// Cause is how the endpoint failed: refused, timed-out, unreachable, reset or blocked.
	Cause      string  `json:"cause,omitempty"`
	AgeSeconds float64 `json:"ageSeconds"`
}

// OK implements Report.
func (*Failures) OK() bool { return true }

// WriteText implements Report.
func (r *Failures) WriteText(t *Table) {
	ofCluster := len(r.Failures) > 0 && r.Failures[0].Node != ""
	t.nodeRow(ofCluster, "NODE", "AGO", "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "ENDPOINT", "CAUSE", "REASON")
	for i := range r.Failures {
		f := &r.Failures[i]
		t.nodeRow(ofCluster, f.Node, secondsText(f.AgeSeconds), OrDash(f.Service), f.Protocol, f.client(), f.Frontend,
			f.endpoint(),
			OrDash(describeCause(f.Cause)), f.Reason+": "+f.Description)
	}
}

// LostFlows is the report of `sluice flows --lost`: the flows that the daemon could not carry over when it started.
type LostFlows struct {
	// Total counts all that were lost, also those that are not listed.
	Total int       `json:"total"`
	Flows []Parties `json:"flows"`
}

// OK implements Report.
func (*LostFlows) OK() bool { return true }

// WriteText implements Report.
func (r *LostFlows) WriteText(t *Table) {
	ofCluster := len(r.Flows) > 0 && r.Flows[0].Node != ""
	t.nodeRow(ofCluster, "NODE", "SERVICE", "PROTOCOL", "CLIENT", "FRONTEND", "ENDPOINT")
	for i := range r.Flows {
		f := &r.Flows[i]
		t.nodeRow(ofCluster, f.Node, OrDash(f.Service), f.Protocol, f.client(), OrDash(f.Frontend), f.endpoint())
	}
	if r.Total > len(r.Flows) {
		t.Row(fmt.Sprintf("(%d lost in all)", r.Total))
	}
}

// Event is a line of `sluice flows --follow`, or of the flow log.
type Event struct {
	Time time.Time `json:"time"`
	// Event is "end", "failure", or "lost" for a line that only counts the events that its reader was too slow for.
	Event string `json:"event"`
	Lost  int    `json:"lost,omitempty"`
	// Node is the one that saw the flow. It hides the field of Parties, since every kind of line has it.
	Node string `json:"node,omitempty"`
	*Parties
	// End is closed, client-reset, endpoint-reset or expired.
	End     string `json:"end,omitempty"`
	Carrier string `json:"carrier,omitempty"`
	// Sample is how many ends the line stands for, if more than one.
	Sample           uint    `json:"sample,omitempty"`
	Reason           string  `json:"reason,omitempty"`
	Cause            string  `json:"cause,omitempty"`
	DurationSeconds  float64 `json:"durationSeconds,omitempty"`
	HandshakeSeconds float64 `json:"handshakeSeconds,omitempty"`
	BytesOut         uint64  `json:"bytesOut,omitempty"`
	BytesIn          uint64  `json:"bytesIn,omitempty"`
}
