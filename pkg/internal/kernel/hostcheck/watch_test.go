package hostcheck

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/sluice-proxy/sluice/pkg/internal/kernel/internal/xtables"
)

var iptablesPrograms = map[string]string{ // with the prefix of their chains' names
	"iptables-nft": "ip", "ip6tables-nft": "ip6",
	"iptables-legacy": "iptables-legacy", "ip6tables-legacy": "ip6tables-legacy",
}

// clock moves only when a test moves it, and by step each time that it is read.
type clock struct {
	time time.Time
	step time.Duration
	// onRead, if set, runs once, at the next reading of the clock.
	onRead func()
}

func (c *clock) now() time.Time {
	if f := c.onRead; f != nil {
		c.onRead = nil
		f()
	}
	c.time = c.time.Add(c.step)
	return c.time
}

func (c *clock) pass(d time.Duration) { c.time = c.time.Add(d) }

func newWatch() (*ruleWatch, *clock) {
	c := &clock{time: time.Unix(1, 0)}
	return &ruleWatch{now: c.now}, c
}

// chains returns those that match on sockets.
func (w *ruleWatch) chains() ([]Chain, error) {
	found, err := w.firewall()
	if err != nil {
		return nil, err
	}
	return found.Sockets, nil
}

func outputChain(table, rules string) string {
	return fmt.Sprintf("table %s {\nchain out {\ntype filter hook output priority 0\n%s\n}\n}", table, rules)
}

func TestNftRulesThatMatchOnSockets(t *testing.T) {
	for rule, matches := range map[string]bool{
		"meta skuid 1000 drop":                                        true,
		"meta skgid != 0 drop":                                        true,
		"meta cgroup 7 drop":                                          true,
		`socket cgroupv2 level 1 "." drop`:                            true,
		"socket mark 1 drop":                                          true,
		"meta skuid vmap { 1 : drop, 2 : accept }":                    true,
		"meta mark set meta skuid map { 1 : 2 }":                      true,
		"tcp dport . meta skuid { 80 . 0 } accept":                    true,
		"ipsec out reqid 1 rt mtu 1400 meta skuid 1 drop":             true,
		"meta l4proto tcp ct original proto-dst 80 meta skuid 1 drop": true,
		"socket transparent 1 accept":                                 false,
		"socket wildcard 0 accept":                                    false,
		`meta mark 10 accept comment "owner"`:                         false,
	} {
		t.Run(rule, func(t *testing.T) {
			n := newNode(t)
			n.apply(outputChain("inet wall", rule))
			var want []string
			if matches {
				want = []string{"inet wall out"}
			}
			watch, _ := newWatch()
			expectChains(t, "the watch", inside(n, watch.chains), want...)
			expectChains(t, "the full reading", inside(n, ReadFirewall).Sockets, want...)
		})
	}
}

func TestIptablesRulesThatMatchOnSockets(t *testing.T) {
	for program, prefix := range iptablesPrograms {
		t.Run(program, func(t *testing.T) {
			n := newNode(t)
			watch, _ := newWatch()
			n.apply(
				program+" -N owner",
				program+" -A owner -m comment --comment owner -j ACCEPT",
				program+" -t mangle -A PREROUTING -m socket -j ACCEPT",
			)
			expectChains(t, "harmless rules", inside(n, watch.chains))

			n.apply(
				program+" -A OUTPUT -p tcp --dport 80 -m comment --comment first -m owner --uid-owner 7 -j REJECT",
				program+" -t nat -N mesh",
				program+" -t nat -A mesh -m owner ! --gid-owner 7 -j RETURN",
				program+" -t mangle -A POSTROUTING -m cgroup --cgroup 7",
			)
			want := []string{prefix + " filter OUTPUT", prefix + " mangle POSTROUTING", prefix + " nat mesh"}
			expectChains(t, "the watch", inside(n, watch.chains), want...)
			expectChains(t, "the full reading", inside(n, ReadFirewall).Sockets, want...)

			n.apply(program+" -F OUTPUT", program+" -t nat -F", program+" -t mangle -F")
			expectChains(t, "after a flush", inside(n, watch.chains))
		})
	}
}

func TestOnlySluicesOwnTableIsSkipped(t *testing.T) {
	n := newNode(t)
	for _, table := range []string{"inet sluice", "ip sluice", "bridge other"} {
		n.apply(outputChain(table, "meta skuid 1 drop"))
	}
	watch, _ := newWatch()
	expectChains(t, "chains", inside(n, watch.chains), "bridge other out", "ip sluice out")
}

func TestLookingCreatesNoTable(t *testing.T) {
	n := newNode(t)
	n.apply("iptables-legacy -t raw -A OUTPUT")
	watch, _ := newWatch()
	inside(n, watch.chains)
	inside(n, ReadFirewall)
	inside(n, KubeProxyRules)
	if tables := inside(n, xtables.Tables); len(tables) != 1 {
		t.Errorf("want only the raw table, got %v", tables)
	}
}

func TestOneRuleAmongThousandsIsFoundAndThenNotReadAgain(t *testing.T) {
	for _, program := range []string{"iptables-nft", "iptables-legacy"} {
		t.Run(program, func(t *testing.T) {
			const chains, rules = 200, 5000
			var script strings.Builder
			script.WriteString("*filter\n")
			for i := range chains {
				fmt.Fprintf(&script, ":c%d - [0:0]\n", i)
			}
			for i := range rules {
				fmt.Fprintf(&script, "-A c%d -p tcp --dport %d -m comment --comment policy -j ACCEPT\n", i%chains, i+1)
			}
			script.WriteString("-A c99 -m owner --uid-owner 1\nCOMMIT\n")
			n := newNode(t)
			n.run(program+"-restore", script.String())
			watch, clock := newWatch()
			want := iptablesPrograms[program] + " filter c99"
			expectChains(t, "at first", inside(n, watch.chains), want)

			read := clock.time
			clock.pass(time.Second)
			expectChains(t, "a second later", inside(n, watch.chains), want)
			if watch.nft.began.After(read) {
				t.Error("nftables was read again")
			}
			for table, reading := range watch.legacy {
				if reading.began.After(read) {
					t.Errorf("table %v was read again", table)
				}
			}
		})
	}
}

func TestALegacyRuleReplacedByOneOfItsSize(t *testing.T) {
	n := newNode(t)
	n.apply("iptables-legacy -A OUTPUT -m iprange --src-range 10.0.0.1-10.0.0.2")
	filter := inside(n, xtables.Tables)[0]
	before := inside(n, filter.Summary)
	watch, clock := newWatch()
	expectChains(t, "before", inside(n, watch.chains))

	n.apply("iptables-legacy -R OUTPUT 1 -m owner --uid-owner 1 -m mark --mark 1")
	if inside(n, filter.Summary) != before {
		t.Fatal("the summary has changed, so this tests nothing")
	}
	clock.pass(summaryLife)
	expectChains(t, "after", inside(n, watch.chains), "iptables-legacy filter OUTPUT")
}

func TestASlowReadingIsFollowedByARest(t *testing.T) {
	n := newNode(t)
	n.apply("iptables-legacy -A OUTPUT")
	watch, clock := newWatch()
	clock.step = time.Second
	inside(n, watch.chains)

	clock.step = 0
	n.apply("iptables-legacy -A OUTPUT -m owner --uid-owner 1", outputChain("inet wall", "meta skuid 1"))
	expectChains(t, "during the rest", inside(n, watch.chains))
	clock.pass(restFactor * time.Second)
	expectChains(t, "after it", inside(n, watch.chains), "inet wall out", "iptables-legacy filter OUTPUT")
}

func TestADisturbedReadingForgetsNothingAndIsRepeated(t *testing.T) {
	n := newNode(t)
	n.apply(outputChain("inet wall", "meta skuid 1"))
	watch, clock := newWatch()
	inside(n, watch.chains)

	n.apply("table inet sluice")
	clock.onRead = func() { n.apply("delete table inet wall") }
	expectChains(t, "the disturbed reading", inside(n, watch.chains), "inet wall out")
	expectChains(t, "the next", inside(n, watch.chains))
}
