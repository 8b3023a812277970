package differential

import (
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/sluice-proxy/sluice/test/lab"
)

// generator makes rules about a site's links, addresses and ports. None reads or clears kube-proxy's mark.
type generator struct {
	*rand.Rand
	site *site
	// tcpOnly is set for a rule whose action needs TCP, since nft then objects to any mention of UDP.
	tcpOnly bool
}

func pick[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

// randomRules returns the rule set of a seed. It has each kind of rule once, and a few of them again.
func randomRules(s *site, seed uint64) ruleSet {
	g := generator{Rand: rand.New(rand.NewPCG(seed, 1)), site: s}
	kinds := []func() ruleSet{g.drop, g.reject, g.route, g.snat, g.clamp, g.markConnection}
	for range g.IntN(5) {
		kinds = append(kinds, pick(g, g.drop, g.reject, g.route, g.snat, g.clamp, g.markConnection, g.markAndJudge))
	}
	if g.IntN(3) == 0 {
		kinds = append(kinds, g.allowList)
	}
	var rules ruleSet
	for _, i := range g.Perm(len(kinds)) {
		rules = append(rules, kinds[i]()...)
	}
	return rules
}

func (g generator) drop() ruleSet {
	c := pick(g, chains...)
	return ruleSet{{c, g.matches(c, 1+g.IntN(2)).then(either("drop"))}}
}

// reject leaves out the chains that come after DNAT but before kube-proxy's filter chains. There the result would
// depend on which of those two places a proxy picks to drop what a Local policy forbids.
func (g generator) reject() ruleSet {
	c := pick(g, rawPrerouting, manglePrerouting, filterInput, filterForward, filterForward, mangleOutput, filterOutput)
	verdict := "reject"
	if g.IntN(3) == 0 {
		verdict, g.tcpOnly = "reject with tcp reset", true
	}
	return ruleSet{{c, g.matches(c, 1+g.IntN(2)).then(either(verdict))}}
}

// allowList makes a chain drop by default. Most such chains are stateful, as real ones are.
func (g generator) allowList() ruleSet {
	c := pick(g, manglePrerouting, filterInput, filterForward, filterForward, filterOutput, filterPostrouting)
	rules := ruleSet{{c, dropPolicy}}
	if g.IntN(5) != 0 {
		rules = append(rules, rule{c, either("ct state established,related accept")})
	}
	for range 1 + g.IntN(3) {
		rules = append(rules, rule{c, g.matches(c, 1).then(either("accept"))})
	}
	return rules
}

// route marks packets for a routing rule, either directly or by way of their connection's mark.
func (g generator) route() ruleSet {
	c := pick(g, rawPrerouting, manglePrerouting, natPrerouting, filterPrerouting, mangleOutput, rerouteOutput)
	mark, count := sideMark, g.IntN(2)
	if g.IntN(3) == 0 {
		mark, count = blackholeMark, 1+g.IntN(2)
	}
	if !c.tracked() || g.IntN(3) != 0 {
		return ruleSet{{c, g.matches(c, count).then(setBit("meta", mark))}}
	}
	return ruleSet{
		{c, g.matches(c, count).then(setBit("ct", mark))},
		{c, hasBit("ct", mark).then(setBit("meta", mark))},
	}
}

// markAndJudge marks packets in an early chain and drops them in a later one.
func (g generator) markAndJudge() ruleSet {
	early := pick(g, rawPrerouting, manglePrerouting, rawOutput, mangleOutput)
	late := pick(g, filterInput, manglePostrouting, filterPostrouting)
	return ruleSet{
		{early, g.matches(early, 1).then(setBit("meta", plainMark))},
		{late, hasBit("meta", plainMark).then(g.matches(late, g.IntN(2))).then(either("drop"))},
	}
}

// markConnection leaves a trace in the conntrack entry of the packets that a chain has matched.
func (g generator) markConnection() ruleSet {
	c := pick(g, chains...)
	if !c.tracked() {
		c = manglePrerouting
	}
	return ruleSet{{c, g.matches(c, 1).then(setBit("ct", 0x10<<g.IntN(4)))}}
}

func (g generator) snat() ruleSet {
	c := pick(g, earlySNAT, earlySNAT, lateSNAT, lateSNAT, natInput)
	to := pick(g, sideNetwork.Nth(1), g.site.Node1.Addresses)
	action := phrase{fmt.Sprint("meta nfproto ipv4 snat ip to ", to.IPv4), fmt.Sprint("meta nfproto ipv6 snat ip6 to ", to.IPv6)}
	if c != natInput {
		action = pick(g, action, action, either("masquerade"), either("masquerade fully-random"))
	}
	return ruleSet{{c, g.matches(c, 1).then(action)}}
}

func (g generator) clamp() ruleSet {
	c := pick(g, manglePrerouting, mangleInput, mangleForward, mangleForward, mangleOutput, manglePostrouting)
	g.tcpOnly = true
	size := fmt.Sprint(1000 + 10*g.IntN(30))
	if c == mangleForward || c == manglePostrouting {
		size = pick(g, size, size, "rt mtu")
	}
	return ruleSet{{c, g.matches(c, g.IntN(2)).then(either("tcp flags & syn == syn tcp option maxseg size set " + size))}}
}

func setBit(owner string, bit int) phrase {
	return either(fmt.Sprintf("%s mark set %[1]s mark | %#x", owner, bit))
}

func hasBit(owner string, bit int) phrase {
	return either(fmt.Sprintf("%s mark & %#x != 0", owner, bit))
}

// matches returns so many conditions of different kinds, all of which the chain can test.
func (g generator) matches(c chain, count int) phrase {
	kinds := []func() phrase{
		func() phrase { return g.address("%s saddr") },
		func() phrase { return g.address("%s daddr") },
		func() phrase { return g.port(pick(g, "th dport", "th dport", "th sport")) },
	}
	if c.hook != "output" {
		kinds = append(kinds, func() phrase { return g.link("iifname") })
	}
	if c.hook != "prerouting" && c.hook != "input" {
		kinds = append(kinds, func() phrase { return g.link("oifname") })
	}
	if c.tracked() {
		kinds = append(kinds, g.state, g.originalTuple)
	}
	var all phrase
	for _, i := range g.Perm(len(kinds))[:count] {
		all = all.then(kinds[i]())
	}
	return all
}

func (g generator) operator() string { return pick(g, " ", " ", " ", " ", " ", " != ") }

func (g generator) link(field string) phrase {
	name := pick(g, lab.Uplink, lab.Uplink, lab.PodBridge, sideLink, "lo", "veth*", g.site.pods[0].NodeLink, g.site.pods[2].NodeLink)
	return either(fmt.Sprintf("%s%s%q", field, g.operator(), name))
}

// address takes a field with a place for "ip" or "ip6".
func (g generator) address(field string) phrase {
	s := g.site
	choices := pick(g,
		lab.PodNetwork.Strings(), lab.ServiceNetwork.Strings(), lab.ExternalNetwork.Strings(), lab.OutsideNetwork.Strings(),
		s.Node1.Pods.Strings(), s.Node2.Pods.Strings(), s.Node1.Strings(), pick(g, s.pods...).Strings())
	operator := g.operator()
	return phrase{fmt.Sprintf(field, "ip") + operator + choices[0], fmt.Sprintf(field, "ip6") + operator + choices[1]}
}

// port names only ports of Services and endpoints. A wide range would catch masquerading's random ports by chance.
func (g generator) port(field string) phrase {
	var nodePorts, endpointPorts []string
	for _, i := range g.Perm(len(g.site.services))[:len(g.site.services)/2] {
		service := g.site.services[i]
		nodePorts = append(nodePorts, fmt.Sprint(service.Spec.Ports[0].NodePort))
		for _, endpoint := range service.Endpoints {
			endpointPorts = append(endpointPorts, fmt.Sprint(endpoint.Port))
		}
	}
	ports := pick(g, nodePorts, endpointPorts, []string{fmt.Sprint(lab.ServicePort)})
	protocols := pick(g, "{ tcp, udp }", "{ tcp, udp }", "tcp", "udp")
	if g.tcpOnly {
		protocols = "tcp"
	}
	return either(fmt.Sprintf("meta l4proto %s %s%s{ %s }", protocols, field, g.operator(), strings.Join(ports, ", ")))
}

// state leaves out the status "assured", which for UDP depends on the time.
func (g generator) state() phrase {
	return either(pick(g,
		"ct state new", "ct state new", "ct state established", "ct state invalid,untracked", "ct direction reply",
		"ct status dnat", "ct status dnat", "ct status & dnat == 0", "ct status snat", "ct status & seen-reply == 0"))
}

func (g generator) originalTuple() phrase {
	if g.IntN(3) == 0 {
		return g.port("ct original proto-dst")
	}
	return g.address(pick(g, "ct original %s saddr", "ct original %s daddr"))
}
