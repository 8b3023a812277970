package report

import (
	"fmt"
	"slices"

	"github.com/sluice-proxy/sluice/internal/contract"
)

// NameExplanation is the report of `sluice explain` for a DNS name.
type NameExplanation struct {
	Name string `json:"name"`
	Type string `json:"type"`
	// From is empty for a client that is no known pod, such as the node.
	From string `json:"from"`
	contract.NameExplanation
}

func (e *NameExplanation) last() contract.NameStep { return e.Steps[len(e.Steps)-1] }

// OK implements Report.
func (e *NameExplanation) OK() bool { return len(e.last().Records) > 0 }

// WriteText implements Report.
func (e *NameExplanation) WriteText(t *Table) {
	client := "pod " + e.Pod
	if e.Pod == "" {
		client = "a client that is no known pod, and has no search list"
	}
	if !e.OK() {
		t.Row(fmt.Sprintf("%s has no %s record for %s", e.Name, e.Type, client))
	} else {
		t.Row(fmt.Sprintf("%s resolves as %s for %s", e.Name, e.last().Name, client))
	}
	for _, record := range e.last().Records {
		t.Row("  " + record)
	}
	t.Row()
	t.Row("QUESTION", "ASKED BY", "RESULT", "FROM")
	for _, step := range e.Steps {
		t.Row(step.Name, map[bool]string{true: "sluice's retry", false: "the client"}[step.Retry], step.Rcode,
			describeSource(step))
	}
	if slices.ContainsFunc(e.Steps, func(step contract.NameStep) bool { return step.Source == contract.FromServer }) {
		t.Row()
		t.Row("The server was asked from this node. A view or a policy could give the client another answer, or none.")
	}
}

func describeSource(step contract.NameStep) string {
	switch step.Source {
	case contract.FromKernelCache:
		return fmt.Sprintf("the cache in the kernel, for %d s more", step.CachedSeconds)
	case contract.FromRelayCache:
		return fmt.Sprintf("the cache in Go, for %d s more", step.CachedSeconds)
	default:
		return "the server " + step.Server
	}
}
