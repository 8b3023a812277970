package report

import "fmt"

// Health is what one node has seen of an endpoint since the endpoint last accepted a flow.
type Health struct {
	// Failures counts the attempts that the endpoint has failed in a row. Cause says why the latest failed.
	Failures       int     `json:"failures,omitempty"`
	Cause          string  `json:"cause,omitempty"`
	FailingSeconds float64 `json:"failingSeconds,omitempty"`
	// Avoided is true while every client's new flows avoid the endpoint. AvoidedBy counts the clients that avoid it
	// because of their own failures.
	Avoided   bool `json:"avoided,omitempty"`
	AvoidedBy int  `json:"avoidedByClients,omitempty"`
}

// Describe is empty for an endpoint that is not failing.
func (h Health) Describe() string {
	var text string
	switch {
	case h.Avoided:
		text = "avoided"
	case h.AvoidedBy > 0:
		text = "avoided by " + plural(h.AvoidedBy, "client")
	case h.Failures > 0:
		text = "failing"
	}
	if h.Failures > 0 {
		text += fmt.Sprintf(": %s, %s in a row since %s ago", describeCause(h.Cause), plural(h.Failures, "failure"),
			secondsText(h.FailingSeconds))
	}
	return text
}

func describeCause(cause string) string {
	if words, found := map[string]string{
		"timed-out": "timed out", "reset": "reset after accepting", "blocked": "blocked by the node's firewall",
	}[cause]; found {
		return words
	}
	return cause
}

func plural(count int, noun string) string {
	if count != 1 {
		noun += "s"
	}
	return fmt.Sprint(count, " ", noun)
}
