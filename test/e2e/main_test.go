// Package e2e sends real packets through a real daemon, in the namespace lab.
package e2e

import (
	"flag"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/test/lab"
)

func TestMain(m *testing.M) { lab.Main(m) }

var shortConnections = flag.Int("short-connections", 3000, "how many connections the test of port reuse makes")

// eachKind calls visit for each protocol in each family.
func eachKind(visit func(protocol lab.Protocol, family lab.Family)) {
	for _, protocol := range lab.Protocols {
		for _, family := range lab.Families {
			visit(protocol, family)
		}
	}
}

func expectOutcome(t *testing.T, from *lab.Host, protocol lab.Protocol, to netip.AddrPort, want lab.Outcome) {
	t.Helper()
	timeout := lab.Patience
	if want == lab.Dropped {
		timeout = lab.Brief
	}
	if _, err := from.Probe(protocol, to, timeout); lab.OutcomeOf(err) != want {
		t.Errorf("%s from %s to %s: %s, want %s", protocol, from.Name(), to, lab.OutcomeOf(err), want)
	}
}

// keepTalking makes round trips until the flow is old and busy enough to be handed off.
func keepTalking(conn *lab.Conn, want lab.Reply) error {
	for range 8 {
		time.Sleep(10 * time.Millisecond)
		if got, err := conn.Ask(); err != nil || got != want {
			return fmt.Errorf("a later round trip gave %+v, want %+v: %w", got, want, err)
		}
	}
	return nil
}

func expectMetric(t *testing.T, node *lab.Node, want float64, name string, labels ...string) {
	t.Helper()
	if metrics := node.Metrics(t); metrics.Sum(name, labels...) != want {
		t.Errorf("%s%v is %v, want %v: %v", name, labels, metrics.Sum(name, labels...), want, metrics.Series(name))
	}
}

// divertedByStalls counts the flows that rightly went direct because the daemon stalled, as it may under emulation.
// More than a fifth of all the flows fail the test.
func divertedByStalls(t *testing.T, node *lab.Node, flows int) (stalled float64) {
	t.Helper()
	metrics := node.Metrics(t)
	for _, reason := range []string{"relay-closed", "relay-silent"} {
		stalled += metrics.Sum("sluice_diverted_flows_total", "reason="+reason)
	}
	if stalled > float64(flows)/5 {
		t.Errorf("%v of %d flows found the relay stalled", stalled, flows)
	} else if stalled > 0 {
		t.Logf("%v of %d flows found the relay stalled", stalled, flows)
	}
	return stalled
}
