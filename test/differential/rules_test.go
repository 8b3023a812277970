package differential

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// Declaring the table first lets the deletion succeed when there is none.
const removeFirewall = "table inet firewall\ndelete table inet firewall\n"

const conntrackPriority, dnatPriority = -200, -100

// A chain is a base chain of the node's firewall.
type chain struct {
	name, kind, hook string
	priority         int
}

// No chain ties with another on its hook, or comes within 10 of the standard priorities for NAT, -100 and 100, since a
// proxy does not promise its place there. kube-proxy and the lab have filter chains at 0, so those here are at 10.
var (
	rawPrerouting     = chain{"raw-prerouting", "filter", "prerouting", -300}
	manglePrerouting  = chain{"mangle-prerouting", "filter", "prerouting", -150}
	natPrerouting     = chain{"nat-prerouting", "nat", "prerouting", -130}
	filterPrerouting  = chain{"filter-prerouting", "filter", "prerouting", 10}
	mangleInput       = chain{"mangle-input", "filter", "input", -150}
	filterInput       = chain{"filter-input", "filter", "input", 10}
	natInput          = chain{"nat-input", "nat", "input", 70}
	mangleForward     = chain{"mangle-forward", "filter", "forward", -150}
	filterForward     = chain{"filter-forward", "filter", "forward", 10}
	rawOutput         = chain{"raw-output", "filter", "output", -300}
	mangleOutput      = chain{"mangle-output", "route", "output", -150}
	natOutput         = chain{"nat-output", "nat", "output", -130}
	rerouteOutput     = chain{"reroute-output", "route", "output", -50}
	filterOutput      = chain{"filter-output", "filter", "output", 10}
	manglePostrouting = chain{"mangle-postrouting", "filter", "postrouting", -150}
	earlySNAT         = chain{"nat-postrouting-early", "nat", "postrouting", 70}
	lateSNAT          = chain{"nat-postrouting-late", "nat", "postrouting", 130}
	filterPostrouting = chain{"filter-postrouting", "filter", "postrouting", 200}

	chains = []chain{
		rawPrerouting, manglePrerouting, natPrerouting, filterPrerouting, mangleInput, filterInput, natInput,
		mangleForward, filterForward, rawOutput, mangleOutput, natOutput, rerouteOutput, filterOutput,
		manglePostrouting, earlySNAT, lateSNAT, filterPostrouting,
	}
)

// tracked reports whether conntrack has seen a packet by the time that the chain does.
func (c chain) tracked() bool { return c.priority > conntrackPriority }

// A phrase is part of a rule, as written for each family.
type phrase struct{ ipv4, ipv6 string }

func either(text string) phrase { return phrase{text, text} }

func (p phrase) then(next phrase) phrase {
	return phrase{strings.TrimSpace(p.ipv4 + " " + next.ipv4), strings.TrimSpace(p.ipv6 + " " + next.ipv6)}
}

// A rule is the unit by which a rule set shrinks. A chain's policy counts as one.
type rule struct {
	chain chain
	phrase
}

var dropPolicy = either("policy drop;")

type ruleSet []rule

// String returns the rules as nft takes them, without those that keep the lab working.
func (s ruleSet) String() string { return s.format(nil) }

// table returns the rules to load. Every chain first accepts what the lab itself needs: neighbour discovery, the
// API server, and the proxy's own ports on localhost.
func (s ruleSet) table(apiServer netip.Addr) string {
	return s.format([]string{
		"icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept",
		fmt.Sprintf("ip saddr { %s, 127.0.0.1 } accept", apiServer),
		fmt.Sprintf("ip daddr %s accept", apiServer),
	})
}

func (s ruleSet) format(exemptions []string) string {
	var text strings.Builder
	text.WriteString("table inet firewall {\n")
	for _, c := range chains {
		if !slices.ContainsFunc(s, func(r rule) bool { return r.chain == c }) {
			continue
		}
		header := fmt.Sprintf("type %s hook %s priority %d;", c.kind, c.hook, c.priority)
		lines := slices.Clone(exemptions)
		for _, r := range s {
			switch {
			case r.chain != c:
			case r.phrase == dropPolicy:
				header += " " + r.ipv4
			default:
				lines = append(lines, slices.Compact([]string{r.ipv4, r.ipv6})...)
			}
		}
		fmt.Fprintf(&text, "  chain %s {\n    %s\n  }\n", c.name,
			strings.Join(append([]string{header}, lines...), "\n    "))
	}
	text.WriteString("}\n")
	return text.String()
}
