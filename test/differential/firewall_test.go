package differential

import (
	"flag"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/test/lab"
)

const defaultRuleSets = 12

var (
	ruleSetCount = flag.Int("rule-sets", defaultRuleSets, "how many random firewalls to compare under")
	probeFilter  = flag.String("probes", "", "under each firewall, run only the probes whose names match this expression")
)

// timeouts are those of the first look and of each retry. A difference counts only if every look finds it, so a slow
// answer is not taken for a drop. They lie between whole seconds, at which a client sends its SYN again.
var timeouts = []time.Duration{400 * time.Millisecond, 1500 * time.Millisecond, 3500 * time.Millisecond}

// maxFailures ends a lane early, since each failure takes many seconds to confirm and shrink.
const maxFailures = 3

// sites are the two worlds' sites.
type sites struct{ reference, subject *site }

// A comparison holds what one probe came to under kube-proxy, and under the proxy being tested.
type comparison struct {
	probe     int
	want, got observation
}

// compareFirewalls checks that the node cannot tell sluice from kube-proxy, whatever its firewall does.
func (w *twins) compareFirewalls(t *testing.T) {
	s := sites{newSite(t, w.reference), newSite(t, w.subject)}
	filter, err := regexp.Compile(*probeFilter)
	lab.Must(t, err)
	var probes []int
	for i, p := range s.reference.probes {
		if filter.MatchString(p.name) {
			probes = append(probes, i)
		}
	}
	if len(probes) == 0 {
		t.Fatalf("no probe matches %q; one is named %q", filter, s.reference.probes[0].name)
	}
	w.reference.Node1.StartKubeProxy(t, lab.NFTables)
	for _, lane := range lanes {
		t.Run(lane, func(t *testing.T) {
			w.startSubject(t, lane)
			s.compareLane(t, probes)
			if lane == "relay" && !*control && *probeFilter == "" {
				w.subject.Node1.AwaitMetric(t, float64(len(probes)/4), "sluice_handoffs_total")
			}
		})
	}
}

func (s sites) compareLane(t *testing.T, probes []int) {
	unfiltered, agreed := s.check(t, "no rules (-rule-sets 0)", nil, probes)
	failures := 0
	if !agreed {
		failures++
	}
	effects := coverage{}
	for i := range uint64(*ruleSetCount) {
		seed := *firstSeed + i
		name := fmt.Sprintf("seed %d (-seed %[1]d -rule-sets 1)", seed)
		filtered, agreed := s.check(t, name, randomRules(s.reference, seed), probes)
		effects.add(unfiltered, filtered)
		if !agreed {
			failures++
		}
		if failures == maxFailures {
			t.Fatalf("gave up at seed %d", seed)
		}
	}
	t.Logf("%d rule sets of %d probes; %s", *ruleSetCount, len(probes), effects)
	// A replay of a few rule sets or probes cannot be expected to show everything.
	if *ruleSetCount >= defaultRuleSets && *probeFilter == "" {
		effects.expectEnough(t)
	}
}

// check compares the probes under one rule set, and reports those that differ. It returns the latest look at each.
func (s sites) check(t *testing.T, name string, rules ruleSet, probes []int) (latest map[int]comparison, agreed bool) {
	latest = map[int]comparison{}
	var differing []comparison
	for retry, timeout := range timeouts {
		if retry == 1 {
			t.Logf("%s: looking again at %d probes, such as %s", name, len(probes), s.describe(differing[0]))
		}
		comparisons := s.look(t, rules, probes, timeout)
		differing, probes = nil, nil
		for _, c := range comparisons {
			latest[c.probe] = c
			if !s.agree(rules, c) {
				differing, probes = append(differing, c), append(probes, c.probe)
			}
		}
		if len(differing) == 0 {
			return latest, true
		}
	}
	s.report(t, name, rules, differing)
	return latest, false
}

// look runs the probes in both worlds at once.
func (s sites) look(t *testing.T, rules ruleSet, probes []int, timeout time.Duration) []comparison {
	s.reference.load(t, rules)
	s.subject.load(t, rules)
	var want, got []observation
	var group errgroup.Group
	group.Go(func() (err error) {
		want, err = s.reference.observe(probes, timeout)
		return err
	})
	group.Go(func() (err error) {
		got, err = s.subject.observe(probes, timeout)
		return err
	})
	lab.Must(t, group.Wait())
	comparisons := make([]comparison, len(probes))
	for i, probe := range probes {
		comparisons[i] = comparison{probe, want[i], got[i]}
	}
	return comparisons
}

// agree allows for how a Service without endpoints is refused. Under both proxies the client must have reached nothing.
//
// kube-proxy refuses in the filter hooks, and sluice at DNAT time, so a rule may drop the request or the refusal under
// only one of them. A SYN from the node also leaves an untranslated entry, unless a reset gets through to end it.
func (s sites) agree(rules ruleSet, c comparison) bool {
	p := s.reference.probes[c.probe]
	if c.want == c.got || p.endpoint.IsValid() {
		return c.want == c.got
	}
	translated := strings.Contains(c.want.entries+c.got.entries, "dnat")
	if p.client == s.reference.Node1.Host && p.protocol == unix.IPPROTO_TCP && !translated {
		c.want.entries, c.got.entries = "", ""
	}
	refused, dropped := observation{outcome: lab.Refused}, observation{outcome: lab.Dropped}
	swapped := c.want == refused && c.got == dropped || c.want == dropped && c.got == refused
	return c.want == c.got || swapped && len(rules) > 0
}

// report gives one example of each kind of difference, and shrinks the rule set for one of them.
func (s sites) report(t *testing.T, name string, rules ruleSet, differing []comparison) {
	kinds := map[string][]comparison{}
	for _, c := range differing {
		kind := strings.Join(c.want.differences(c.got), ", ")
		if c.want.outcome != c.got.outcome {
			kind = fmt.Sprintf("outcome (%s, not %s)", c.got.outcome, c.want.outcome)
		}
		kinds[kind] = append(kinds[kind], c)
	}
	var text strings.Builder
	fmt.Fprintf(&text, "%s: %d probes differ under\n%s", name, len(differing), rules)
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		fmt.Fprintf(&text, "%d differ in %s, such as %s\n", len(kinds[kind]), kind, s.describe(kinds[kind][0]))
	}
	if len(rules) > 0 {
		// A wrong outcome matters most.
		wrongOutcome := slices.IndexFunc(differing, func(c comparison) bool { return c.want.outcome != c.got.outcome })
		c := differing[max(wrongOutcome, 0)]
		fmt.Fprintf(&text, "shrunk for %s\n%s", s.describe(c), s.shrink(t, rules, c))
	}
	t.Error(text.String())
}

// shrink leaves out each rule in turn, and keeps it out if the probe still comes to the same two outcomes and differs.
func (s sites) shrink(t *testing.T, rules ruleSet, original comparison) ruleSet {
	for i := len(rules) - 1; i >= 0; i-- {
		fewer := slices.Delete(slices.Clone(rules), i, i+1)
		c := s.look(t, fewer, []int{original.probe}, timeouts[0])[0]
		if c.want.outcome == original.want.outcome && c.got.outcome == original.got.outcome && !s.agree(fewer, c) {
			rules = fewer
		}
	}
	return rules
}

func (s sites) describe(c comparison) string {
	return fmt.Sprintf("%s\n\tkube-proxy: %s\n\tsluice:     %s", s.reference.probes[c.probe].name, c.want, c.got)
}
