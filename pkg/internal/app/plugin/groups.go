package plugin

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"slices"

	"github.com/sluice-proxy/sluice/pkg/internal/ops/report"
)

// Groups is a report on a cluster, in which the nodes that agree stand together.
type Groups[R report.Report] struct {
	// Groups has the largest first, so that the exceptions end up nearest the prompt.
	Groups []Group[R] `json:"groups"`
	Silent []Silence  `json:"silent"`
}

// Group is the report of some nodes that agree.
type Group[R report.Report] struct {
	Nodes  []string `json:"nodes"`
	Report R        `json:"report"`
}

// A comparison says what it takes for two reports to agree.
type comparison[R report.Report] struct {
	// essence returns a copy of a report without the fields that always differ between nodes, such as counters. If
	// essence is nil, whole reports are compared.
	essence func(R) R
	// absorb adds a report's counts to those of its group. It may be nil.
	absorb func(group, other R)
}

func group[R report.Report](answers []answer[R], silences []Silence, c comparison[R]) *Groups[R] {
	g := &Groups[R]{Groups: []Group[R]{}, Silent: silences}
	indexes := map[[sha256.Size]byte]int{}
	for _, a := range answers {
		essence := a.report
		if c.essence != nil {
			essence = c.essence(a.report)
		}
		text, _ := json.Marshal(essence) // it came from JSON
		key := sha256.Sum256(text)
		index, found := indexes[key]
		if !found {
			indexes[key] = len(g.Groups)
			g.Groups = append(g.Groups, Group[R]{[]string{a.node}, a.report})
			continue
		}
		g.Groups[index].Nodes = append(g.Groups[index].Nodes, a.node)
		if c.absorb != nil {
			c.absorb(g.Groups[index].Report, a.report)
		}
	}
	slices.SortStableFunc(g.Groups, func(a, b Group[R]) int { return cmp.Compare(len(b.Nodes), len(a.Nodes)) })
	return g
}

// OK implements report.Report.
func (g *Groups[R]) OK() bool {
	return len(g.Silent) == 0 && !slices.ContainsFunc(g.Groups, func(g Group[R]) bool { return !g.Report.OK() })
}

// WriteText implements report.Report.
func (g *Groups[R]) WriteText(t *report.Table) {
	for i, group := range g.Groups {
		t.Row("== " + nodesText(group.Nodes))
		group.Report.WriteText(t)
		if i < len(g.Groups)-1 || len(g.Silent) > 0 {
			t.Row()
		}
	}
	writeSilences(t, g.Silent)
}

// Merged is a report on a cluster, in which each line says which node it is from.
type Merged[R report.Report] struct {
	Report R         `json:"report"`
	Silent []Silence `json:"silent"`
}

// OK implements report.Report.
func (m *Merged[R]) OK() bool { return len(m.Silent) == 0 && m.Report.OK() }

// WriteText implements report.Report.
func (m *Merged[R]) WriteText(t *report.Table) {
	m.Report.WriteText(t)
	writeSilences(t, m.Silent)
}
