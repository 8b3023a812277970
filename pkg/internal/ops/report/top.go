package report

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
)

// Top is one screen of `sluice top`.
type Top struct {
	// HandshakeBounds are the upper bounds, in seconds, of the buckets in each Service's Handshakes. The last bucket
	// has no bound.
	HandshakeBounds []float64 `json:"handshakeBounds"`
	Services        []Load    `json:"services"`
	// Rows is the most Services that the text shows.
	Rows int `json:"-"`
}

// Load is one Service's traffic and failures in an interval. Rates are per second.
type Load struct {
	Service string  `json:"service"`
	Flows   float64 `json:"flowRate"`
	// Failures are what clients felt: failed flows, refusals and drops. FailedDials include those that a retry hid.
	Failures    float64  `json:"failureRate"`
	FailedDials float64  `json:"failedDialRate"`
	Handshakes  []uint64 `json:"handshakes"`
	// HandshakeP99 is the upper bound, in seconds, of the bucket that holds the 99th percentile. It is the last bound
	// if the percentile lies beyond that.
	HandshakeP99 float64 `json:"handshakeP99Seconds"`
	// Suspects are the endpoints that failed or were slowest, the worst first.
	Suspects []Suspect `json:"suspects"`
}

// Suspect is an endpoint that stands out.
type Suspect struct {
	Address string `json:"address"`
	Owner
	// FailedDials counts the failed dials of the interval. Cause is set even without any, if the endpoint failed its
	// latest attempt before the interval began.
	FailedDials      int     `json:"failedDials,omitempty"`
	Cause            string  `json:"cause,omitempty"`
	HandshakeSeconds float64 `json:"handshakeSeconds,omitempty"`
}

// Add counts in the load of another port of the Service, or of another node. Call Rank afterwards.
func (t *Top) Add(load Load) {
	at, found := slices.BinarySearchFunc(t.Services, load.Service,
		func(l Load, name string) int { return cmp.Compare(l.Service, name) })
	if !found {
		t.Services = slices.Insert(t.Services, at, Load{
			Service: load.Service, Handshakes: make([]uint64, len(t.HandshakeBounds)+1),
		})
	}
	sum := &t.Services[at]
	sum.Flows += load.Flows
	sum.Failures += load.Failures
	sum.FailedDials += load.FailedDials
	for i := range min(len(load.Handshakes), len(sum.Handshakes)) {
		sum.Handshakes[i] += load.Handshakes[i]
	}
	for _, suspect := range load.Suspects {
		sum.addSuspect(suspect)
	}
}

func (l *Load) addSuspect(suspect Suspect) {
	// A pod is one suspect, on whichever port and in whichever family.
	at := slices.IndexFunc(l.Suspects, func(s Suspect) bool {
		return s.Address == suspect.Address || s.Pod != "" && s.Pod == suspect.Pod
	})
	if at < 0 {
		l.Suspects = append(l.Suspects, suspect)
		return
	}
	known := &l.Suspects[at]
	known.FailedDials += suspect.FailedDials
	known.Cause, known.HandshakeSeconds = cmp.Or(suspect.Cause, known.Cause),
		max(known.HandshakeSeconds, suspect.HandshakeSeconds)
}

// Rank works out the percentiles, and puts the Services and endpoints with the most trouble first.
func (t *Top) Rank() {
	const mostSuspects = 5
	for i := range t.Services {
		load := &t.Services[i]
		load.HandshakeP99 = percentile(t.HandshakeBounds, load.Handshakes, 0.99)
		slices.SortStableFunc(load.Suspects, func(a, b Suspect) int {
			return cmp.Or(cmp.Compare(b.FailedDials, a.FailedDials), cmp.Compare(b.Cause, a.Cause),
				cmp.Compare(b.HandshakeSeconds, a.HandshakeSeconds))
		})
		load.Suspects = append([]Suspect{}, load.Suspects[:min(len(load.Suspects), mostSuspects)]...)
	}
	slices.SortStableFunc(t.Services, func(a, b Load) int {
		return cmp.Or(cmp.Compare(b.Failures, a.Failures), cmp.Compare(b.FailedDials, a.FailedDials),
			cmp.Compare(b.Flows, a.Flows))
	})
}

func percentile(bounds []float64, counts []uint64, share float64) float64 {
	var total, below uint64
	for _, count := range counts {
		total += count
	}
	for i, bound := range bounds {
		below += counts[i]
		if total > 0 && (float64(below) >= share*float64(total) || i == len(bounds)-1) {
			return bound
		}
	}
	return 0
}

// OK implements Report.
func (*Top) OK() bool { return true }

// WriteText implements Report.
func (t *Top) WriteText(table *Table) {
	table.Row("SERVICE", "NEW/S", "FAILED/S", "FAILED DIALS/S", "HANDSHAKE P99", "WORST ENDPOINT")
	for i := range min(len(t.Services), t.Rows) {
		load := &t.Services[i]
		table.Row(load.Service, rateText(load.Flows), rateText(load.Failures), rateText(load.FailedDials),
			t.p99Text(load), load.worst())
	}
	if more := len(t.Services) - t.Rows; more > 0 {
		table.Row(fmt.Sprintf("(and %d more)", more))
	}
}

func rateText(rate float64) string { return strconv.FormatFloat(rate, 'f', 1, 64) }

func millisecondsText(seconds float64) string { return fmt.Sprintf("%.2f ms", 1000*seconds) }

func (t *Top) p99Text(load *Load) string {
	switch {
	case load.HandshakeP99 == 0:
		return "-"
	case load.HandshakeP99 == slices.Max(t.HandshakeBounds):
		return "> " + millisecondsText(load.HandshakeP99/2)
	}
	return "< " + millisecondsText(load.HandshakeP99)
}

func (l *Load) worst() string {
	if len(l.Suspects) == 0 {
		return "-"
	}
	s := &l.Suspects[0]
	if s.FailedDials > 0 {
		return fmt.Sprintf("%s: %s, %s", s.Label(s.Address), plural(s.FailedDials, "failure"), describeCause(s.Cause))
	}
	if s.Cause != "" {
		return s.Label(s.Address) + ": failing, " + describeCause(s.Cause)
	}
	return s.Label(s.Address) + ": " + millisecondsText(s.HandshakeSeconds)
}
