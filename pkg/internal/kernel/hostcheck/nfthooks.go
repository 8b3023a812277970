package hostcheck

import "golang.org/x/sys/unix"

// baseChain is a chain that a hook calls.
type baseChain struct {
	nftChain
	hook         uint32
	priority     int32
	isNAT, drops bool
}

func newBaseChain(chain nftChain, description attributes) baseChain {
	const policyDrop = 0 // NF_DROP
	hook := description.find(unix.NFTA_CHAIN_HOOK)
	return baseChain{
		nftChain: chain,
		hook:     hook.number(unix.NFTA_HOOK_HOOKNUM),
		priority: int32(hook.number(unix.NFTA_HOOK_PRIORITY)),
		isNAT:    string(description.text(unix.NFTA_CHAIN_TYPE)) == "nat",
		drops:    description.number(unix.NFTA_CHAIN_POLICY) == policyDrop,
	}
}

func (c baseChain) dropsForwarded() bool {
	return c.isIP() && c.hook == unix.NF_INET_FORWARD && c.drops
}

// seesForwarded reports whether the chain may run for every forwarded packet. A nat chain sees only a flow's first.
func (c baseChain) seesForwarded() bool {
	if !c.isIP() {
		return c.family != unix.NFPROTO_ARP
	}
	return !c.isNAT && c.hook != unix.NF_INET_LOCAL_IN && c.hook != unix.NF_INET_LOCAL_OUT
}

func (c baseChain) isIP() bool {
	return c.family == unix.NFPROTO_IPV4 || c.family == unix.NFPROTO_IPV6 || c.family == unix.NFPROTO_INET
}

// seesTag reports whether the chain runs after tc has tagged a packet and before sluice's table reads the tag.
func (c baseChain) seesTag() bool {
	const inetIngress, dnatPriority = 5, -100 // NF_INET_INGRESS, NF_IP_PRI_NAT_DST
	switch {
	case c.family == unix.NFPROTO_NETDEV:
		return c.hook == unix.NF_NETDEV_INGRESS
	case c.family == unix.NFPROTO_BRIDGE: // It numbers its hooks as IP does.
		return c.hook == unix.NF_INET_PRE_ROUTING || c.hook == unix.NF_INET_LOCAL_IN
	case !c.isIP():
		return false
	case c.hook == unix.NF_INET_PRE_ROUTING || c.hook == unix.NF_INET_LOCAL_OUT:
		// The kernel runs all nat chains from one hook at dnatPriority, ordered by their own priorities, and sluice's
		// is -101. A chain of another type at exactly dnatPriority may run before that hook.
		return c.priority < dnatPriority || c.priority == dnatPriority && !c.isNAT
	}
	return c.hook == inetIngress
}
