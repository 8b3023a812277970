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
	// protocols are those that the matches on ports of the rule in hand are for. They must agree with its action.
	protocols string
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
		verdict, g.protocols = "reject with tcp reset", "tcp"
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
	action := phrase{
		fmt.Sprint("meta nfproto ipv4 snat ip to ", to.IPv4), fmt.Sprint("meta nfproto ipv6 snat ip6 to ", to.IPv6),
	}
	if c != natInput {
		action = pick(g, action, action, either("masquerade"), either("masquerade fully-random"))
	}
	return ruleSet{{c, g.matches(c, 1).then(action)}}
}

func (g generator) clamp() ruleSet {
	c := pick(g, manglePrerouting, mangleInput, mangleForward, mangleForward, mangleOutput, manglePostrouting)
	g.protocols = "tcp"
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

// matches returns so many conditions of different kinds. It favours those that some flow meets in that chain.
func (g generator) matches(c chain, count int) phrase {
	if g.protocols == "" {
		g.protocols = pick(g, "{ tcp, udp }", "{ tcp, udp }", "tcp", "udp")
	}
	translated := c.hook != "prerouting" && c.hook != "output" || c.priority > dnatPriority
	kinds := []func() phrase{
		func() phrase { return g.address("%s saddr", g.client()) },
		func() phrase { return g.destination("%s daddr", "th dport", translated) },
	}
	// A NAT chain sees only the first packet of a flow, and so no reply.
	if c.kind != "nat" {
		kinds = append(kinds, func() phrase {
			return pick(g, g.address("%s daddr", g.client()), g.destination("%s saddr", "th sport", true))
		})
	}
	if c.hook != "output" {
		kinds = append(kinds, func() phrase { return g.link("iifname") })
	}
	if c.hook != "prerouting" && c.hook != "input" {
		kinds = append(kinds, func() phrase { return g.link("oifname") })
	}
	if c.tracked() {
		kinds = append(kinds, func() phrase { return g.state(c) }, g.originalTuple)
	}
	var all phrase
	for _, i := range g.Perm(len(kinds))[:count] {
		all = all.then(kinds[i]())
	}
	return all
}

func (g generator) operator() string { return pick(g, " ", " ", " ", " ", " ", " != ") }

func (g generator) link(field string) phrase {
	client, server := g.site.clientPods[0].NodeLink, g.site.serverPods[0].NodeLink
	name := pick(g, lab.Uplink, lab.Uplink, lab.PodBridge, sideLink, "lo", "veth*", client, server)
	return either(fmt.Sprintf("%s%s%q", field, g.operator(), name))
}

// client returns an address or network of each family that holds some of the clients.
func (g generator) client() []string {
	s := g.site
	return pick(g, lab.PodNetwork.Strings(), lab.OutsideNetwork.Strings(), s.Node1.Strings(),
		pick(g, s.clientPods...).Strings())
}

// address takes a field with a place for "ip" or "ip6", and a value of each family.
func (g generator) address(field string, values []string) phrase {
	operator := g.operator()
	return phrase{fmt.Sprintf(field, "ip") + operator + values[0], fmt.Sprintf(field, "ip6") + operator + values[1]}
}

// destination matches the address or the port of some frontends or, if translated is set, of some endpoints. It now
// and then takes the other side, which only a proxy that translates at the wrong place would meet.
func (g generator) destination(addressField, portField string, translated bool) phrase {
	s := g.site
	if g.IntN(6) == 0 {
		translated = !translated
	}
	// Ports are named one by one, since a wide range would catch masquerading's random ports by chance.
	var nodePorts, endpointPorts []string
	for _, i := range g.Perm(len(s.services))[:len(s.services)/2] {
		nodePorts = append(nodePorts, fmt.Sprint(s.services[i].Spec.Ports[0].NodePort))
		for _, endpoint := range s.services[i].Endpoints {
			endpointPorts = append(endpointPorts, fmt.Sprint(endpoint.Port))
		}
	}
	ports := pick(g, nodePorts, []string{fmt.Sprint(lab.ServicePort)})
	addresses := pick(g, lab.ServiceNetwork.Strings(), lab.ExternalNetwork.Strings(), s.Node1.Strings())
	if translated {
		ports = endpointPorts
		addresses = pick(g, s.Node1.Pods.Strings(), s.Node2.Pods.Strings(), s.Node1.Strings(),
			pick(g, s.serverPods...).Strings())
	}
	if g.IntN(2) == 0 {
		return g.address(addressField, addresses)
	}
	return either(fmt.Sprintf("meta l4proto %s %s%s{ %s }", g.protocols, portField, g.operator(),
		strings.Join(ports, ", ")))
}

// state leaves out the status "assured", which for UDP depends on the time.
func (g generator) state(c chain) phrase {
	states := []string{"ct state new", "ct status dnat", "ct status dnat", "ct status & dnat == 0"}
	if c.kind != "nat" {
		states = append(states, "ct state new", "ct state established", "ct state invalid,untracked",
			"ct direction reply", "ct status snat", "ct status & seen-reply == 0")
	}
	return either(pick(g, states...))
}

func (g generator) originalTuple() phrase {
	if g.IntN(4) == 0 {
		return g.address("ct original %s saddr", g.client())
	}
	return g.destination("ct original %s daddr", "ct original proto-dst", false)
}
