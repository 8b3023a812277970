package resilience

import (
	"fmt"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

// The endpoints' policy denies two pods, which keep trying.
func TestDeniedClientsCondemnNoEndpointForOthers(t *testing.T) {
	for name, c := range map[string]struct {
		lane, verdict string
		daemon        bool
	}{
		"relay/drop":        {"relay", "drop", true},
		"relay/reject":      {"relay", "reject with tcp reset", true},
		"direct/drop":       {"direct", "drop", true},
		"direct/reject":     {"direct", "reject with tcp reset", true},
		"daemonless/drop":   {"direct", "drop", false},
		"daemonless/reject": {"direct", "reject with tcp reset", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, lab.Options{})
			six := s.Service("six")
			for i := range 6 {
				six.Endpoints = append(six.Endpoints, s.Node2.AddPod(t, fmt.Sprint("six-", i)).Serve(t, 8080).Endpoint())
			}
			s.Apply(t, six)
			denied := []*lab.Pod{s.Node1.AddPod(t, "denied-0"), s.Node1.AddPod(t, "denied-1")}
			s.Node2.Nft(t, fmt.Sprintf("table ip engine { chain forward { type filter hook forward priority 0; ip "+
				"saddr { %s, %s } meta l4proto tcp %s; }; }",
				denied[0].IPv4, denied[1].IPv4, c.verdict))
			if daemon := s.Node1.StartSluice(t, "--default-lane="+c.lane); !c.daemon {
				daemon.Kill()
			}

			to, attempts := six.ClusterIP(lab.IPv4), newLoad(t)
			for i := range 20 {
				attempts.repeat("a denied client", 100*time.Millisecond, func(uint64) error {
					if reply, err := denied[i%2].Probe(lab.TCP, to, 2500*time.Millisecond); err == nil {
						return fmt.Errorf("%s answered", reply.Server)
					}
					return nil
				})
			}
			time.Sleep(2500 * time.Millisecond)
			// Each gets 40 on average, and fewer than 12 once in ten million runs.
			counts := s.client.Tally(t, lab.TCP, to, 240)
			for i := range 6 {
				if counts[fmt.Sprint("six-", i)] < 12 {
					t.Errorf("another pod's connections went to %v", counts)
					break
				}
			}
			attempts.stop()
		})
	}
}
