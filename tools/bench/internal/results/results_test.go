package results

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// threeRounds has a machine whose speed changes tenfold between rounds, and one run that does not count.
func threeRounds(measure Measure) *Results {
	r := &Results{Suite: "traffic", Overview: Overview{Tables: []string{"work"}, Contenders: []string{"a <b>", "peer"}}}
	table := r.AddTable("work", "Work & more", "peer", measure)
	for round, pair := range [][2]float64{{12, 10}, {90, 100}, {1100, 1000}} {
		table.Add(Run{Contender: "a <b>", Round: round, Values: map[string]float64{measure.Name: pair[0]}})
		table.Add(Run{Contender: "peer", Round: round, Values: map[string]float64{measure.Name: pair[1]}})
	}
	table.Add(Run{Contender: "a <b>", Round: 3, Values: map[string]float64{measure.Name: 1e6}, Fault: "the wrong lane"})
	table.Add(Run{Contender: "peer", Round: 3, Values: map[string]float64{measure.Name: 1}})
	return r
}

func TestATargetIsJudgedRoundByRound(t *testing.T) {
	for _, c := range []struct {
		lowerIsBetter  bool
		atLeast        float64
		times, verdict string
	}{
		{false, 0.9, "1.10× (0.90–1.20)", "met"},
		{false, 1, "1.10× (0.90–1.20)", "met, not in every round"},
		{false, 1.25, "1.10× (0.90–1.20)", "**missed**"},
		{true, 1, "0.91× (0.83–1.11)", "**missed**, not in every round"},
	} {
		r := threeRounds(Measure{Name: "figure", LowerIsBetter: c.lowerIsBetter})
		r.Targets = []Target{{Table: "work", Contender: "a <b>", Against: "peer", AtLeast: c.atLeast}, {Table: "not run"}}
		if rows := r.targetRows(); len(rows) != 2 || rows[1][4] != c.times || rows[1][5] != c.verdict {
			t.Errorf("%+v gave %q", c, rows[1:])
		}
	}
}

func TestNumber(t *testing.T) {
	for value, want := range map[float64]string{0: "0", 0.12345: "0.123", 9994: "9990", 9996: "10k", 123_456: "123k",
		999_600: "1M"} {
		if got := Number(value); got != want {
			t.Errorf("%v is written %q, want %q", value, got, want)
		}
	}
}

func TestPublishReplacesOnlyItsPart(t *testing.T) {
	dir, r := t.TempDir(), threeRounds(Measure{Name: "figure"})
	page := filepath.Join(dir, "speed.md")
	publish := func(text string) (string, error) {
		if err := os.WriteFile(page, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		err := r.Publish(page)
		after, _ := os.ReadFile(page)
		return string(after), err
	}
	if text, err := publish("no markers"); err == nil || text != "no markers" {
		t.Errorf("a page with no markers became %q, with %v", text, err)
	}
	text, err := publish("before\n<!-- begin traffic -->\nstale\n<!-- end traffic -->\nafter\n")
	if err != nil || !strings.HasPrefix(text, "before\n") || !strings.HasSuffix(text, "-->\nafter\n") ||
		strings.Contains(text, "stale") || !strings.Contains(text, "the wrong lane") {
		t.Errorf("the page became %q, with %v", text, err)
	}
	svg, _ := os.ReadFile(filepath.Join(dir, "speed", "traffic.svg"))
	if err := xml.Unmarshal(svg, new(struct{})); err != nil {
		t.Errorf("the chart is no XML: %v", err)
	}
}
