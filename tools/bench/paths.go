package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sluice-proxy/sluice/test/lab"
	"github.com/sluice-proxy/sluice/tools/bench/internal/results"
)

// path is the way from the client to the server.
type path struct {
	name, title                      string
	family                           lab.Family
	acrossNodes, fromOutside, policy bool
}

// withinNode is between two pods of one node.
var withinNode = path{family: lab.IPv4}

var otherPaths = []path{
	{name: "ipv6", title: "IPv6", family: lab.IPv6},
	{name: "vxlan", title: "Across two nodes over VXLAN", family: lab.IPv4, acrossNodes: true},
	{name: "nodeport", title: "From outside, by a NodePort", family: lab.IPv4, fromOutside: true},
	{name: "policy", title: "Under a policy engine's rules", family: lab.IPv4, policy: true},
}

// measurePaths repeats the main comparisons with kube-proxy on the other paths.
func measurePaths(t lab.TB, r *results.Results) {
	noteVersions(t, r)
	r.TargetsOnly = true
	order := slices.DeleteFunc(choose(contenders), func(c contender) bool {
		return c.rival || c.name != nftables && c.name != sluice && c.name != sluiceDirect
	})
	for _, way := range otherPaths {
		all := addPathTables(r, way)
		if len(all) == 0 {
			continue
		}
		playRounds(t, r, order, func(t lab.TB, number int) {
			round := newRound(t, number, all, way, order)
			round.raceWorkloads(t)
		})
	}
}

// addPathTables returns the tables by the names of their workloads.
func addPathTables(r *results.Results, way path) map[string]*results.Table {
	all := map[string]*results.Table{}
	// One UDP workload is enough. Debian's sockperf has no IPv6.
	otherUDP := "udp-packets"
	if way.family == lab.IPv6 {
		otherUDP = "udp-round-trips"
	}
	for _, w := range workloads {
		name, title := way.name+"-"+w.name, way.title+": "+w.title
		if w.name == "round-trips-1" || w.name == otherUDP || !tables.MatchString(name) {
			continue
		}
		all[w.name] = r.AddTable(name, title, nftables, w.measures[0], cpuMeasure)
		for _, contender := range []string{sluice, sluiceDirect} {
			r.Targets = append(r.Targets, results.Target{
				Title: title, Table: name, Contender: contender, Against: nftables, AtLeast: min(w.target, 1),
			})
		}
	}
	return all
}

// policyRules imitates an engine such as Calico on a node of fifty pods. A packet's link leads to its pod's chain,
// which accepts known connections first, and has a policy mark the new ones that it allows.
func policyRules(client, server *lab.Pod) string {
	const otherPods, otherRules = 48, 10
	var from, to, policy strings.Builder
	for i := range otherPods {
		fmt.Fprintf(&from, "iifname \"other%d\" drop\n", i)
		fmt.Fprintf(&to, "oifname \"other%d\" drop\n", i)
	}
	for _, pod := range []*lab.Pod{client, server} {
		fmt.Fprintf(&from, "iifname %q goto pod\n", pod.NodeLink)
		fmt.Fprintf(&to, "oifname %q goto pod\n", pod.NodeLink)
	}
	for i := range otherRules {
		fmt.Fprintf(&policy, "ip saddr 10.250.%d.0/24 tcp dport %d counter meta mark set mark | 0x10000 return\n", i,
			9000+i)
	}
	return fmt.Sprintf(`table inet engine {
		set allowed { type ipv4_addr; elements = { %s, %s }; }
		chain allowing {
			%s
			ip saddr @allowed ip daddr @allowed counter meta mark set mark | 0x10000
		}
		chain pod {
			ct state established,related counter accept
			ct state invalid counter drop
			meta mark set mark & 0xfffeffff
			jump allowing
			meta mark & 0x10000 == 0 counter drop
		}
		chain from_pods {
			%s
		}
		chain to_pods {
			%s
		}
		chain forward {
			type filter hook forward priority 0
			meta mark set mark & 0xfff1ffff
			jump from_pods
			jump to_pods
		}
	}`, client.IPv4, server.IPv4, &policy, &from, &to)
}
