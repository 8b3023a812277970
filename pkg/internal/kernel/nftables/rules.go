package nftables

import (
	"math"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/sluice-proxy/sluice/internal/model"
)

// The base chains come just before the usual priorities, so a Service wins over a hostPort or a network plugin's rule.
const (
	beforeDNAT = -100 - 1
	beforeSNAT = 100 - 1
)

// The regular chains. Every path that changes, drops or rejects a packet passes chainActive first.
const (
	chainActive        = "only-if-active"
	chainTagged        = "tagged"
	chainOwnFrontend   = "node-to-frontend"
	chainOwnNodePort   = "node-to-nodeport"
	chainFrontendPool  = "find-pool"
	chainDraw          = "draw"
	chainTranslate     = "translate"
	chainRefuse        = "refuse"
	chainClusterSource = "cluster-source"
	chainLocalSource   = "local-policy-source"
	chainMasquerade    = "hide-source"
)

// chains returns all the rules, as of the last commit.
func (c *contents) chains() []chain {
	return slices.Concat(
		[]chain{c.preroutingChain(), c.outputChain(), c.postroutingChain(), c.activeChain()},
		c.entryChains(),
		[]chain{c.drawChain(), c.translateChain(), refuseChain()},
		[]chain{c.clusterSourceChain(c.committedPolicy), c.localSourceChain(), masqueradeChain()},
	)
}

func (c *contents) preroutingChain() chain {
	ch := chain{name: "prerouting", hook: &hook{unix.NF_INET_PRE_ROUTING, beforeDNAT}}
	ch.add("sluice chose an endpoint", priorityLike(EndpointTag), goTo(chainTagged))
	ch.add("sluice chose to refuse", priorityIs(Refuse), goTo(chainRefuse))
	ch.add("sluice chose to drop", priorityIs(Drop), goTo(chainTagged))
	for _, f := range c.families {
		ch.add("a cluster IP, from a link without sluice's hook",
			f.matches(), f.frontendKey(), in(f.cluster), goTo(chainFrontendPool))
		for _, external := range []*set[target, none]{f.external, f.externalLocal} {
			ch.add("a connection that conntrack does not know",
				f.matches(), isTCPWithoutSYN(), f.frontendKey(), in(external), goTo(chainRefuse))
		}
		ch.add("another port of a cluster IP", c.toClusterIP(f),
			f.frontendKey(), notIn(f.external), f.frontendKey(), notIn(f.externalLocal), goTo(chainRefuse))
	}
	return ch
}

// outputChain looks at the priority only of a packet for a frontend, since a tunnel's outer packet may have inherited
// the tag of the packet inside it.
func (c *contents) outputChain() chain {
	ch := chain{name: "output", hook: &hook{unix.NF_INET_LOCAL_OUT, beforeDNAT}}
	for _, f := range c.families {
		for _, frontends := range []*set[target, none]{f.cluster, f.external, f.externalLocal} {
			ch.add("a Service's address", f.matches(), f.frontendKey(), in(frontends), goTo(chainOwnFrontend))
		}
		for _, ports := range []*set[target, none]{f.nodePorts, f.nodePortsLocal} {
			ch.add("a NodePort", f.matches(), f.destinationKey(), in(f.nodePortAddresses),
				portKey(register), in(ports), goTo(chainOwnNodePort))
		}
		ch.add("another port of a cluster IP", c.toClusterIP(f), goTo(chainRefuse))
	}
	return ch
}

func (c *contents) toClusterIP(f *family) clause {
	return slices.Concat(f.matches(), f.destinationKey(), in(f.clusterIPs.set), protocol(), in(c.protocols))
}

// activeChain builds a chain that returns to its caller if the marker route exists, and otherwise accepts the packet,
// which skips the rest of the table. The fib expression can only look up an address of the packet, so the chain
// overwrites the source with the marker's address for the lookup, and then restores it from conntrack.
func (c *contents) activeChain() chain {
	ch := chain{name: chainActive}
	// The reset for a rejected packet passes the nat chains as a reply of that packet's flow. restoreSource would give
	// it the source of the original direction, so it must not reach the rules below.
	ch.add("a reply's source could not be restored", isReply(), verdict(expr.VerdictAccept))
	for _, f := range c.families {
		m := markerOf(f.version)
		ch.add("go on if sluice's marker route exists", f.matches(), constant(m.addr.AsSlice()), f.storeSource(),
			sourceTypeIs(uint32(m.kind)), f.restoreSource(), verdict(expr.VerdictReturn))
		ch.add("without it, leave the packet as it was", f.matches(), f.restoreSource(), verdict(expr.VerdictAccept))
	}
	return ch
}

// entryChains lead from the base chains to the chain that picks an endpoint, or straight to the DNAT for a packet that
// is tagged already.
func (c *contents) entryChains() []chain {
	tagged := chain{name: chainTagged}
	tagged.add("", jump(chainActive))
	tagged.add("", goTo(chainTranslate))

	frontend := chain{name: chainOwnFrontend}
	frontend.add("sluice retries with an endpoint that it chose", priorityLike(EndpointTag), goTo(chainTagged))
	frontend.add("", goTo(chainFrontendPool))

	pool := chain{name: chainFrontendPool}
	pool.add("", jump(chainActive))

	nodePort := chain{name: chainOwnNodePort}
	nodePort.add("sluice retries with an endpoint that it chose", priorityLike(EndpointTag), goTo(chainTagged))
	nodePort.add("", jump(chainActive))

	for _, f := range c.families {
		const comment = "the priority now names a pool"
		pool.add(comment, f.matches(), f.frontendKey(), through(f.pools), storePriority(), jump(chainDraw))
		nodePort.add(comment, f.matches(), portKey(register), through(f.nodePortPools),
			storePriority(), jump(chainDraw))
	}
	pool.add("", goTo(chainTranslate))
	// kube-proxy rejects a packet for a NodePort without endpoints in INPUT. A reject here in OUTPUT would make a UDP
	// sender's write fail with EPERM, so let the packet through for the node's own stack to refuse.
	nodePort.add("with no endpoints, the node's own stack refuses", priorityIs(Refuse), clearPriority())
	nodePort.add("", goTo(chainTranslate))
	return []chain{tagged, frontend, nodePort, pool}
}

// drawChain picks an endpoint: it replaces the pool's tag in the priority by a random entry of that pool. The rules do
// not know the pool's size, so each tries a random position below its own modulus. A position past the pool's end
// misses in the map, and the next rule tries. After a hit the priority names no pool, so all later rules miss.
func (c *contents) drawChain() chain {
	ch := chain{name: chainDraw}
	for _, modulus := range moduli() {
		ch.add("", randomChoice(modulus), through(c.choices), storePriority())
	}
	ch.rules[0].comment = "try random positions in ever smaller ranges until the pool has one"
	return ch
}

// moduli descend from 65,536 to 1 in steps of the square root of 2. A draw is uniform unless it misses until the
// modulus is below the pool's size, which favours the first positions. For pools of up to 8,192 endpoints, at most 5%
// of the draws do.
func moduli() []uint32 {
	var all []uint32
	for halfPower := 32; halfPower >= 0; halfPower-- {
		all = append(all, uint32(math.Round(math.Exp2(float64(halfPower)/2))))
	}
	return slices.Compact(all)
}

func (c *contents) translateChain() chain {
	ch := chain{name: chainTranslate}
	for _, f := range c.families {
		for _, match := range f.eachProtocol() {
			ch.add("the priority names the endpoint", match, priority(), through(f.endpoints), f.dnat())
		}
	}
	ch.add("the endpoint has gone", priorityLike(EndpointTag), clause{&expr.Counter{}}, verdict(expr.VerdictDrop))
	ch.add("sluice chose to drop", priorityIs(Drop), verdict(expr.VerdictDrop))
	ch.add("the Service has no endpoints", priorityIs(Refuse), goTo(chainRefuse))
	ch.add("the pool is empty: clear its tag", clearPriority())
	return ch
}

func clearPriority() clause { return slices.Concat(constant(hostOrder(0)), storePriority()) }

func refuseChain() chain {
	ch := chain{name: chainRefuse}
	ch.add("", jump(chainActive))
	ch.add("", protocolIs(model.TCP), clause{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}})
	ch.add("", clause{&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH}})
	return ch
}

// postroutingChain decides which flows are masqueraded. It finds the frontend in conntrack's original tuple and cannot
// use the tag, because IPv4 forwarding has overwritten the priority by now.
func (c *contents) postroutingChain() chain {
	ch := chain{name: "postrouting", hook: &hook{unix.NF_INET_POST_ROUTING, beforeSNAT}}
	ch.add("not a Service's flow", isUntranslated(), verdict(expr.VerdictAccept))
	for _, f := range c.families {
		for _, match := range f.eachProtocol() {
			addSourceRules(&ch, f, match)
		}
	}
	return ch
}

// addSourceRules sends each flow that matches to the chain that decides on masquerading for its kind of frontend.
func addSourceRules(ch *chain, f *family, match clause) {
	frontend := slices.Concat(match, f.originalFrontendKey())
	ch.add("a cluster IP", frontend, in(f.cluster), goTo(chainClusterSource))
	ch.add("externalTrafficPolicy Cluster", frontend, in(f.external), goTo(chainMasquerade))
	ch.add("externalTrafficPolicy Local", frontend, in(f.externalLocal), goTo(chainLocalSource))
	nodePort := slices.Concat(match, f.originalDestinationKey(), in(f.nodePortAddresses), originalPortKey(register))
	ch.add("externalTrafficPolicy Cluster", nodePort, in(f.nodePorts), goTo(chainMasquerade))
	ch.add("externalTrafficPolicy Local", nodePort, in(f.nodePortsLocal), goTo(chainLocalSource))
}

func (c *contents) addHairpinRules(ch *chain) {
	for _, f := range c.families {
		ch.add("an endpoint reached itself", f.matches(), f.pairKey(), in(f.hairpins.set), goTo(chainMasquerade))
	}
}

// clusterSourceChain is the only chain that depends on the node's settings.
func (c *contents) clusterSourceChain(policy sourcePolicy) chain {
	ch := chain{name: chainClusterSource}
	c.addHairpinRules(&ch)
	switch pods := policy.pods; {
	case policy.all:
		ch.add("masqueradeAll", goTo(chainMasquerade))
	case pods.Bridge != "":
		name := make([]byte, unix.IFNAMSIZ)
		copy(name, pods.Bridge)
		addPodLinkRules(&ch, name)
	case pods.InterfacePrefix != "":
		addPodLinkRules(&ch, []byte(pods.InterfacePrefix))
	default:
		for _, f := range c.families {
			addPodRangeRules(&ch, f, pods.Ranges)
		}
	}
	return ch
}

// addPodRangeRules adds nothing for a family without a range, whose clients all keep their addresses.
func addPodRangeRules(ch *chain, f *family, ranges []netip.Prefix) {
	before := len(ch.rules)
	for _, prefix := range ranges {
		if model.FamilyOf(prefix.Addr()) == f.version {
			ch.add("from a pod", f.matches(), f.sourceIn(prefix), verdict(expr.VerdictAccept))
		}
	}
	if len(ch.rules) > before {
		ch.add("not from a pod", f.matches(), goTo(chainMasquerade))
	}
}

func addPodLinkRules(ch *chain, prefix []byte) {
	ch.add("from a pod", linkNameStarts(expr.MetaKeyIIFNAME, prefix), verdict(expr.VerdictAccept))
	// br_netfilter gives this hook no input link, but a bridged packet came in on the bridge that it leaves by. The
	// node's own packets have no input link either.
	ch.add("from a pod, across its bridge", hasNoInputLink(), linkNameStarts(expr.MetaKeyOIFNAME, prefix),
		sourceTypeIsNot(unix.RTN_LOCAL), verdict(expr.VerdictAccept))
	ch.add("not from a pod", goTo(chainMasquerade))
}

func (c *contents) localSourceChain() chain {
	ch := chain{name: chainLocalSource}
	c.addHairpinRules(&ch)
	ch.add("from the node", sourceTypeIs(unix.RTN_LOCAL), goTo(chainMasquerade))
	return ch
}

func masqueradeChain() chain {
	ch := chain{name: chainMasquerade}
	ch.add("", jump(chainActive))
	ch.add("", clause{&expr.Masq{FullyRandom: true}})
	return ch
}
