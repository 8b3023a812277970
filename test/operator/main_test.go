// Package operator tests what an operator on call uses, with real packets through a real daemon.
package operator

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var lanes = []string{"relay", "direct"}

// site has a client on the first node, and a pod on each node to serve.
type site struct {
	*lab.Lab
	client, good, bad *lab.Pod
	server            *lab.Server
}

func newSite(t *testing.T) *site {
	s := &site{Lab: lab.New(t, lab.Options{})}
	s.client, s.good, s.bad = s.Node1.AddPod(t, "client"), s.Node1.AddPod(t, "good"), s.Node2.AddPod(t, "bad")
	s.server = s.good.Serve(t, 8080)
	return s
}

// event is a failure of `flows --failed`, or a line of `flows --follow`.
type event struct {
	Event, Node, Service, Protocol      string
	Client, ClientPod, ClientNode       string
	Endpoint, EndpointPod, EndpointNode string
	Reason, Cause, End, Carrier         string
	Lost, Sample, BytesOut, BytesIn     int
	HandshakeSeconds, DurationSeconds   float64
}

func failures(t *testing.T, node *lab.Node, filters ...string) []event {
	t.Helper()
	return lab.Inspect[struct{ Failures []event }](t, node, append([]string{"flows", "--failed"}, filters...)...).Failures
}

// parseEvents leaves out a last line that is still being written.
func parseEvents(t *testing.T, text string) (events []event) {
	t.Helper()
	for line := range strings.Lines(text) {
		if strings.HasSuffix(line, "\n") {
			var e event
			if err := json.Unmarshal([]byte(line), &e); err != nil {
				t.Fatalf("%q: %v", line, err)
			}
			events = append(events, e)
		}
	}
	return events
}

func spawnTool(t *testing.T, node *lab.Node, args ...string) *lab.Process {
	return node.Spawn(t, lab.Binary(t), append(args, "--state-dir="+node.StateDir, "--bpffs="+node.BPFFS)...)
}
