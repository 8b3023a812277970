// Package report holds what the operator's tools print, as JSON and as text. It builds on every
// operating system, because the kubectl plugin reads and prints the same reports.
//
// Each report's JSON form is a promise: fields may be added, but not changed.
package report

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"
)

// Report is what a tool has found.
type Report interface {
	// WriteText writes it for people.
	WriteText(w *Table)
	// OK is false when a script should take it for bad news.
	OK() bool
}

// Write prints a report as a line of JSON, or else as text.
func Write(w io.Writer, report Report, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(w).Encode(report)
	}
	buffered := bufio.NewWriter(w)
	table := &Table{tabwriter.NewWriter(buffered, 0, 0, 2, ' ', 0)}
	report.WriteText(table)
	return errors.Join(table.out.Flush(), buffered.Flush())
}

// Table writes aligned rows.
type Table struct{ out *tabwriter.Writer }

// Row writes one line. It quotes a cell that has unprintable characters, so that no cell can send escape sequences to
// the terminal or break the columns.
func (t *Table) Row(cells ...string) {
	for i, cell := range cells {
		if !utf8.ValidString(cell) || strings.ContainsFunc(cell, func(r rune) bool { return !unicode.IsPrint(r) }) {
			cells[i] = strconv.QuoteToGraphic(cell)
		}
	}
	_, _ = io.WriteString(t.out, strings.Join(cells, "\t")+"\n") // Flush reports the error
}

// Verdict writes the rows with which a node's status begins.
func (t *Table) Verdict(healthy bool, problems, warnings []string) {
	if healthy {
		t.Row("Health:", "ok")
	}
	for _, problem := range problems {
		t.Row("Problem:", problem)
	}
	for _, warning := range warnings {
		t.Row("Warning:", warning)
	}
}

// nodeRow is Row with a first column that only the reports of a whole cluster have.
func (t *Table) nodeRow(ofCluster bool, node string, cells ...string) {
	if ofCluster {
		cells = append([]string{node}, cells...)
	}
	t.Row(cells...)
}

// OrDash keeps an empty cell from shifting a script's columns.
func OrDash(text string) string { return cmp.Or(text, "-") }

// Abridge joins the first few items, and counts the rest.
func Abridge(items []string, most int) string {
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return OrDash(strings.Join(items, ", "))
}

func secondsText(seconds float64) string {
	return time.Duration(seconds * float64(time.Second)).Round(100 * time.Millisecond).String()
}

// Owner says whose an address is, as far as that is known.
type Owner struct {
	// Pod is "namespace/name".
	Pod  string `json:"pod,omitempty"`
	Node string `json:"node,omitempty"`
}

// Label returns an address with the owner's names.
func (o Owner) Label(address string) string {
	switch {
	case o.Pod != "" && o.Node != "":
		return address + " (" + o.Pod + " on " + o.Node + ")"
	case o.Pod != "":
		return address + " (" + o.Pod + ")"
	case o.Node != "":
		return address + " (on " + o.Node + ")"
	}
	return OrDash(address)
}

// Qualify puts a bare name into the default namespace, as kubectl does.
func Qualify(name string) string {
	if name == "" || strings.Contains(name, "/") {
		return name
	}
	return "default/" + name
}

// Selects reports whether "namespace/name" is the given name, or lies in the namespace given as
// "namespace/". An empty selector selects all. A port's name after a colon does not count.
func Selects(selector, name string) bool {
	name, _, _ = strings.Cut(name, ":")
	return selector == "" || selector == name || strings.HasSuffix(selector, "/") && strings.HasPrefix(name, selector)
}
