package results

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

// A chart is a grid of panels, one for each table. Sizes are in pixels.
const (
	margin      = 16
	labelWidth  = 170
	barsWidth   = 190
	panelWidth  = labelWidth + barsWidth + 60
	titleHeight = 42
	rowHeight   = 20
	barHeight   = 14
)

// The chart has a background of its own, so that it reads on a dark page too.
const chartStyle = `text{font:12px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600;font-size:13px}` +
	`.note{fill:#59636e}.label{text-anchor:end}.peer{fill:#afb8c1}.sluice{fill:#2f81c7}line{stroke:#1f2328}`

type panel struct {
	table *Table
	rows  []string
}

// panel has a row for each of the contenders that has a figure.
func (t *Table) panel(contenders []string) panel {
	return panel{t, slices.DeleteFunc(slices.Clone(contenders), func(contender string) bool {
		return t.spread(contender, t.Measures[0]).count == 0
	})}
}

func (r *Results) overview() []panel {
	var panels []panel
	for _, name := range r.Overview.Tables {
		if table := r.table(name); table != nil {
			panels = append(panels, table.panel(r.Overview.Contenders))
		}
	}
	return panels
}

func chart(panels ...panel) string {
	var body strings.Builder
	y := margin
	for pair := range slices.Chunk(panels, 2) {
		rows := 0
		for i, p := range pair {
			fmt.Fprintf(&body, "<g transform=\"translate(%d %d)\">\n", margin+i*panelWidth, y)
			p.draw(&body)
			body.WriteString("</g>\n")
			rows = max(rows, len(p.rows))
		}
		y += titleHeight + rows*rowHeight + margin
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img">
<title>Medians, with a line from the least to the most of the rounds</title>
<style>%s</style>
<rect width="100%%" height="100%%" rx="6" fill="#fff"/>
%s</svg>
`, 2*margin+min(len(panels), 2)*panelWidth, y, chartStyle, body.String())
}

func (p panel) draw(svg *strings.Builder) {
	text := func(class string, x float64, y int, content string) {
		fmt.Fprintf(svg, "<text class=%q x=\"%.1f\" y=\"%d\">%s</text>\n", class, x, y, html.EscapeString(content))
	}
	measure, better := p.table.Measures[0], "more"
	if measure.LowerIsBetter {
		better = "less"
	}
	text("title", 0, 13, p.table.Title)
	text("note", 0, 30, measure.Name+", "+better+" is better")

	var longest float64
	for _, contender := range p.rows {
		longest = max(longest, p.table.spread(contender, measure).most)
	}
	length := func(value float64) float64 {
		if value <= 0 {
			return 0
		}
		return value / longest * barsWidth
	}
	for i, contender := range p.rows {
		got, y, class := p.table.spread(contender, measure), titleHeight+i*rowHeight, "peer"
		if strings.HasPrefix(contender, "sluice") {
			class = "sluice"
		}
		text("label", labelWidth-8, y+barHeight-3, contender)
		fmt.Fprintf(svg, "<rect class=%q x=\"%d\" y=\"%d\" width=\"%.1f\" height=\"%d\"/>\n", class, labelWidth, y,
			length(got.median), barHeight)
		fmt.Fprintf(svg, "<line x1=\"%.1f\" x2=\"%.1f\" y1=\"%d\" y2=\"%[3]d\"/>\n", labelWidth+length(got.least),
			labelWidth+length(got.most), y+barHeight/2)
		text("value", labelWidth+length(got.most)+6, y+barHeight-3, got.middle())
	}
}
