package report

import (
	"fmt"
	"maps"
	"slices"
)

// Explanation is the report of `sluice explain`.
type Explanation struct {
	Protocol string `json:"protocol"`
	From     string `json:"from"`
	// Link is the link that the packet would come in on, or empty for a packet that the node itself sends.
	Link string `json:"link"`
	To   string `json:"to"`
	// Verdict is pass, reject, drop, relay or direct.
	Verdict string `json:"verdict"`
	Reason  string `json:"reason,omitempty"`
	Summary string `json:"summary"`
	// Service is empty when the destination is no frontend.
	Service    string    `json:"service,omitempty"`
	Kind       string    `json:"kind,omitempty"`
	Set        string    `json:"set,omitempty"`
	Endpoints  []string  `json:"endpoints"`
	Masquerade bool      `json:"masquerade"`
	Balancing  Balancing `json:"balancing,omitzero"`
	// Choice is the endpoint that the flow would get now, and ChoiceRule says how that was chosen.
	Choice     string `json:"choice,omitempty"`
	ChoiceRule string `json:"choiceRule,omitempty"`
	// Owners names the client and the endpoints, by address. Failing has the endpoints that are failing.
	Owners  map[string]Owner  `json:"owners,omitempty"`
	Failing map[string]Health `json:"failing,omitempty"`
	// Problem says why a flow that would not be refused or dropped is bad news all the same.
	Problem string `json:"problem,omitempty"`
}

// OK implements Report.
func (e *Explanation) OK() bool {
	return e.Verdict != "reject" && e.Verdict != "drop" && e.Problem == ""
}

func (e *Explanation) label(address string) string { return e.Owners[address].Label(address) }

// WriteText implements Report.
func (e *Explanation) WriteText(t *Table) {
	t.Row(e.Summary)
	if e.Problem != "" {
		t.Row("  Problem:", e.Problem)
	}
	origin := "on this node"
	if e.Link != "" {
		origin = "by " + e.Link
	}
	t.Row("  Packet:", fmt.Sprintf("%s from %s %s to %s", e.Protocol, e.label(e.From), origin, e.To))
	if e.Service != "" {
		t.Row("  Service:", e.Service+", by its "+e.Kind)
	}
	if e.Verdict == "relay" || e.Verdict == "direct" {
		e.writeEndpoints(t)
		t.Row("  Balancing:", e.Balancing.String())
		if e.Choice != "" {
			t.Row("  Choice:", e.label(e.Choice)+": "+e.ChoiceRule)
		}
		t.Row("  They see:", map[bool]string{true: "an address of this node",
			false: "the client's address, unless one is the client itself"}[e.Masquerade])
	}
}

func (e *Explanation) writeEndpoints(t *Table) {
	const shown = 4
	labels := make([]string, len(e.Endpoints))
	for i, address := range e.Endpoints {
		labels[i] = e.label(address)
	}
	t.Row("  Endpoints:", Abridge(labels, shown)+", of the "+e.Set+" set")
	for _, address := range slices.Sorted(maps.Keys(e.Failing)) {
		t.Row("  Failing:", e.label(address)+" is "+e.Failing[address].Describe())
	}
}
