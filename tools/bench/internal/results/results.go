// Package results holds what one run of a benchmark suite measured, and renders
// it as JSON, tables and charts.
package results

import (
	"fmt"
	"slices"
)

// Results is one run of one suite.
type Results struct {
	Suite   string  `json:"suite"`
	Machine Machine `json:"machine"`
	// Commands holds each contender's command line.
	Commands map[string]string `json:"commands,omitempty"`
	Tables   []*Table          `json:"tables"`
	Targets  []Target          `json:"targets"`
	Overview Overview          `json:"overview,omitzero"`
	// TargetsOnly leaves the tables to the JSON, where the targets say all that a reader needs.
	TargetsOnly bool `json:"-"`
}

// Table is one piece of work. Contenders are its rows, and measures its columns.
type Table struct {
	// Name is fit for a file name.
	Name  string `json:"name"`
	Title string `json:"title"`
	// Measures begins with the one that is charted and compared with Baseline.
	Measures []Measure `json:"measures"`
	// Baseline is a contender, or empty.
	Baseline string `json:"baseline,omitempty"`
	// Rows orders the contenders. Add appends those that it lacks.
	Rows []string `json:"rows"`
	Runs []Run    `json:"runs"`
}

// Measure is one figure that each run of a table yields.
type Measure struct {
	// Name heads the column and includes the unit, as "p99 µs" does.
	Name          string `json:"name"`
	LowerIsBetter bool   `json:"lowerIsBetter,omitempty"`
}

// Run is one contender's turn in one round.
type Run struct {
	Contender string `json:"contender"`
	Round     int    `json:"round"`
	// Values are by the measure's name.
	Values map[string]float64 `json:"values,omitempty"`
	// Carriers holds the share of the bytes that each of sluice's carriers moved.
	Carriers map[string]float64 `json:"carriers,omitempty"`
	// Fault says why the run does not count.
	Fault string `json:"fault,omitempty"`
}

// Overview selects the bars of a chart of several tables.
type Overview struct {
	Tables     []string `json:"tables"`
	Contenders []string `json:"contenders"`
}

// AddTable adds a table and returns it.
func (r *Results) AddTable(name, title, baseline string, measures ...Measure) *Table {
	table := &Table{Name: name, Title: title, Baseline: baseline, Measures: measures}
	r.Tables = append(r.Tables, table)
	return table
}

// Add records a run.
func (t *Table) Add(run Run) {
	if !slices.Contains(t.Rows, run.Contender) {
		t.Rows = append(t.Rows, run.Contender)
	}
	t.Runs = append(t.Runs, run)
}

// Faults describes the runs that do not count.
func (r *Results) Faults() []string {
	var faults []string
	for _, table := range r.Tables {
		for _, run := range table.Runs {
			if run.Fault != "" {
				faults = append(faults,
					fmt.Sprintf("%s, %s, round %d: %s", table.Name, run.Contender, run.Round, run.Fault))
			}
		}
	}
	return faults
}

func (r *Results) table(name string) *Table {
	for _, table := range r.Tables {
		if table.Name == name {
			return table
		}
	}
	return nil
}
