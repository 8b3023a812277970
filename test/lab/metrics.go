package lab

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// Metrics is one scrape, as lines of Prometheus's text format.
type Metrics []string

// Metrics scrapes the proxy that runs on the node.
func (n *Node) Metrics(t TB) Metrics {
	t.Helper()
	response, err := succeeded(n.Get(MetricsURL + "/metrics"))
	Must(t, err)
	return strings.Split(response.Body, "\n")
}

// Sum adds up the series of one name that have all the given labels, each
// written as name=value. It is 0 when there are none.
func (m Metrics) Sum(name string, labels ...string) float64 {
	var sum float64
	for _, line := range m.Series(name, labels...) {
		value, _ := strconv.ParseFloat(line[strings.LastIndexByte(line, ' ')+1:], 64)
		sum += value
	}
	return sum
}

// Series returns the lines that Sum adds up.
func (m Metrics) Series(name string, labels ...string) []string {
	var series []string
	for _, line := range m {
		rest, ok := strings.CutPrefix(line, name)
		if !ok || !strings.HasPrefix(rest, "{") && !strings.HasPrefix(rest, " ") {
			continue
		}
		lacks := func(label string) bool {
			key, value, _ := strings.Cut(label, "=")
			return !strings.Contains(","+rest[1:], ","+key+"="+strconv.Quote(value))
		}
		if !slices.ContainsFunc(labels, lacks) {
			series = append(series, line)
		}
	}
	return series
}

// AwaitMetric waits until a Sum has reached at least the given value.
func (n *Node) AwaitMetric(t TB, atLeast float64, name string, labels ...string) {
	t.Helper()
	Eventually(t, fmt.Sprintf("%s%v on %s to reach %v", name, labels, n.Name(), atLeast), func() error {
		if m := n.Metrics(t); m.Sum(name, labels...) < atLeast {
			return fmt.Errorf("its series are %q", m.Series(name))
		}
		return nil
	})
}
