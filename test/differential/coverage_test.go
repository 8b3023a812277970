package differential

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/sluice-proxy/sluice/test/lab"
)

// coverage counts what the rule sets did under kube-proxy, so that rules which match nothing, or drop everything,
// cannot pass for agreement. It takes only the probes that are answered without rules.
type coverage map[string]int

const allFlows = "flows"

// leastShares is the percentage of flows that must show each effect.
var leastShares = map[string]float64{
	"answered": 25, "dropped": 5, "refused": 2, "rerouted": 0.5, "given another source": 2, "clamped": 2, "marked": 2,
}

func (c coverage) add(unfiltered, filtered map[int]comparison) {
	count := func(effect string, shown bool) {
		if shown {
			c[effect]++
		}
	}
	for probe, comparison := range filtered {
		before, after := unfiltered[probe].want, comparison.want
		if before.outcome != lab.Answered {
			continue
		}
		c[allFlows]++
		count("answered", after.outcome == lab.Answered)
		count("dropped", after.outcome == lab.Dropped)
		count("refused", after.outcome == lab.Refused)
		count("rerouted", strings.Contains(after.links, sideLink))
		count("marked", strings.Contains(after.entries, "mark"))
		if after.outcome == lab.Answered {
			count("given another source", after.source != before.source)
			count("clamped", after.clientMSS < before.clientMSS || after.endpointMSS < before.endpointMSS)
		}
	}
}

func (c coverage) share(effect string) float64 {
	return 100 * float64(c[effect]) / float64(max(c[allFlows], 1))
}

func (c coverage) String() string {
	var shares []string
	for _, effect := range slices.Sorted(maps.Keys(leastShares)) {
		shares = append(shares, fmt.Sprintf("%.1f%% %s", c.share(effect), effect))
	}
	return fmt.Sprintf("of %d flows that would be answered without rules: %s", c[allFlows], strings.Join(shares, ", "))
}

func (c coverage) expectEnough(t *testing.T) {
	for effect, least := range leastShares {
		if c.share(effect) < least {
			t.Errorf("the rule sets prove too little: %.1f%% of flows were %s, want at least %v%%", c.share(effect),
				effect, least)
		}
	}
}
