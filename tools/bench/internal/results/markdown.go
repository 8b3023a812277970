package results

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// Markdown renders the targets and every table, aligned to read in a terminal too.
func (r *Results) Markdown() string {
	sections := []string{r.Machine.markdown()}
	if rows := r.targetRows(); len(rows) > 1 {
		sections = append(sections, "### Targets\n\n"+grid(rows))
	}
	for _, table := range r.Tables {
		if !r.TargetsOnly {
			sections = append(sections, "### "+table.Title+"\n\n"+grid(table.rows()))
		}
	}
	if faults := r.Faults(); len(faults) > 0 {
		sections = append(sections, "### Runs that do not count\n\n```\n"+strings.Join(faults, "\n")+"\n```\n")
	}
	return strings.Join(sections, "\n")
}

func (m Machine) markdown() string {
	var versions []string
	for _, program := range slices.Sorted(maps.Keys(m.Versions)) {
		versions = append(versions, program+" "+m.Versions[program])
	}
	return fmt.Sprintf("Measured on %s at commit %s with `%s`, on %d cores of %s under Linux %s.\nPrograms: %s.\n",
		m.Date.Format(time.DateOnly), m.Commit, strings.Join(append([]string{"bench"}, m.Flags...), " "),
		m.Cores, m.CPU, m.Kernel, strings.Join(versions, ", "))
}

func (r *Results) targetRows() [][]string {
	rows := [][]string{{"work", "contender", "against", "target", "measured", "verdict"}}
	for _, target := range r.Targets {
		if got := r.reached(target); got.count > 0 {
			rows = append(rows, []string{
				target.Title, target.Contender, target.Against, fmt.Sprintf("%g×", target.AtLeast), got.times(),
				verdict(got, target.AtLeast),
			})
		}
	}
	return rows
}

// verdict goes by the median, and says when the rounds disagree.
func verdict(got spread, atLeast float64) string {
	switch {
	case got.least >= atLeast:
		return "met"
	case got.median >= atLeast:
		return "met, not in every round"
	case got.most >= atLeast:
		return "**missed**, not in every round"
	}
	return "**missed**"
}

func (t *Table) rows() [][]string {
	var columns [][]string
	add := func(heading string, cell func(contender string) string) {
		column := []string{heading}
		for _, contender := range t.Rows {
			column = append(column, cell(contender))
		}
		if strings.Join(column[1:], "") != "" {
			columns = append(columns, column)
		}
	}
	add("", func(contender string) string { return contender })
	for i, measure := range t.Measures {
		if i > 0 {
			add(measure.Name, func(contender string) string { return t.spread(contender, measure).middle() })
			continue
		}
		add(measure.Name, func(contender string) string { return t.spread(contender, measure).String() })
		add("against "+t.Baseline, func(contender string) string {
			if got := t.advantage(contender, t.Baseline, measure); got.count > 0 {
				return ratio(got.median) + "×"
			}
			return ""
		})
	}
	add("carried by", func(contender string) string { return shares(t.carriers(contender)) })

	rows := make([][]string, 1+len(t.Rows))
	for _, column := range columns {
		for i, cell := range column {
			rows[i] = append(rows[i], cell)
		}
	}
	return rows
}

func shares(carriers map[string]float64) string {
	var parts []string
	for _, carrier := range slices.Sorted(maps.Keys(carriers)) {
		if percent := math.Round(100 * carriers[carrier]); percent > 0 {
			parts = append(parts, fmt.Sprintf("%s %.0f%%", carrier, percent))
		}
	}
	return strings.Join(parts, ", ")
}

// grid takes the first row as the heading.
func grid(rows [][]string) string {
	widths := make([]int, len(rows[0]))
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cell), 3)
		}
	}
	var rule []string
	for _, width := range widths {
		rule = append(rule, strings.Repeat("-", width))
	}
	var text strings.Builder
	for _, row := range slices.Insert(slices.Clone(rows), 1, rule) {
		for i, cell := range row {
			fmt.Fprintf(&text, "| %-*s ", widths[i], cell)
		}
		text.WriteString("|\n")
	}
	return text.String()
}

func (s spread) middle() string {
	if s.count == 0 {
		return ""
	}
	return Number(s.median)
}

func (s spread) String() string {
	if s.least == s.most {
		return s.middle()
	}
	return fmt.Sprintf("%s (%s–%s)", s.middle(), Number(s.least), Number(s.most))
}

func (s spread) times() string {
	if s.count == 1 {
		return ratio(s.median) + "×"
	}
	return fmt.Sprintf("%s× (%s–%s)", ratio(s.median), ratio(s.least), ratio(s.most))
}

func ratio(value float64) string {
	if value >= 10 {
		return Number(value)
	}
	return fmt.Sprintf("%.2f", value)
}

// Number writes a value to three significant digits, with k or M when it is large.
func Number(value float64) string {
	round := func(value float64) float64 {
		rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'e', 2, 64), 64)
		return rounded
	}
	value, suffix := round(value), ""
	switch size := math.Abs(value); {
	case size >= 1e6:
		value, suffix = round(value/1e6), "M"
	case size >= 1e4:
		value, suffix = round(value/1e3), "k"
	}
	return strconv.FormatFloat(value, 'f', -1, 64) + suffix
}
