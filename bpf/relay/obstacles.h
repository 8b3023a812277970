// What can keep a flow from the relay, whatever its Service's lane. Each function returns the reason, if there is one.
#pragma once

#include "../maps/report.h"
#include "../packet/rewrite.h"

// obstacle_on_node looks at the node's own set-up.
INLINE enum reason obstacle_on_node(const struct packet *p, const struct settings *node)
{
	// A packet that comes back from the relay has lost its secpath, which shows an IPsec policy that it arrived
	// encrypted. And the replies would be ciphertext by the time that they reach tc egress.
	if (node->ipsec && !(p->link_flags & (LINK_POD | LINK_LOOPBACK)))
		return REASON_LINK;
	// The relay retries the node's own SYN from another socket, which such a rule would misjudge.
	if (p->egress && node->socket_rules && p->tuple.protocol == PROTO_TCP)
		return REASON_SOCKET;
	return REASON_NONE;
}

// obstacle_on_path looks at how a client's packet has come. One at egress is the node's own.
INLINE enum reason obstacle_on_path(struct __sk_buff *skb, const struct packet *p)
{
	struct bpf_sock *sk = p->egress ? skb->sk : NULL;

	// A packet on loopback keeps its conntrack entry attached, and would lose it in the relay's namespace. TCP is
	// let through for the sake of retries, which need no entry, and endpoint_accepts hands it off.
	if (p->link_flags & LINK_LOOPBACK && p->tuple.protocol == PROTO_UDP)
		return REASON_LINK;
	// The client's socket is bound to a link, and the raw socket from which Go retries is not.
	if (sk && sk->bound_dev_if)
		return REASON_SOCKET;
	if (is_fragment(p))
		return REASON_FRAGMENTED;
	// A veth between namespaces drops a tunnel's metadata. So the detour would lose it, and a packet that came from
	// a LINK_PEER has none.
	return !(p->link_flags & LINK_PEER) && has_tunnel_key(skb) ? REASON_LINK : REASON_NONE;
}
