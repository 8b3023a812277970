// The ways out of a hook, other than straight on.
#pragma once

#include "rewrite.h"

// What one hook tells the next, in tc_index.
enum note {
	// The packet has been through a hook, although it came from a socket of the node.
	TRANSLATED = 0x51ce,
	// Ingress has left egress nothing to do.
	FINISHED,
	// It turns round only to lose its route, and is to be sent straight on.
	DETOURED,
};

INLINE long ensure_ethernet(struct __sk_buff *skb, const struct packet *p)
{
	__be16 type = skb->protocol;

	if (p->link_flags & LINK_ETHERNET)
		return 0;
	return bpf_skb_change_head(skb, ETH_HLEN, 0) ?: bpf_skb_store_bytes(skb, 2 * ETH_ALEN, &type, sizeof(type), 0);
}

// enter_afresh makes a frame enter the node on a link that accepts any source.
// That also parts it from its route and its conntrack entry.
INLINE int enter_afresh(void)
{
	struct settings *node = only_entry(&settings);

	return node ? bpf_redirect(node->turn_ifindex, BPF_F_INGRESS) : DROP;
}

// turn_round is enter_afresh for a packet from any kind of link.
GLOBAL int turn_round(struct __sk_buff *skb, const struct packet *p)
{
	return !p || ensure_ethernet(skb, p) ? DROP : enter_afresh();
}

// has_tunnel_key finds metadata that some kernels leak when they give the packet a route.
GLOBAL int has_tunnel_key(struct __sk_buff *skb)
{
	struct bpf_tunnel_key key;

	return !bpf_skb_get_tunnel_key(skb, &key, sizeof(key), 0) ||
	       !bpf_skb_get_tunnel_key(skb, &key, sizeof(key), BPF_F_TUNINFO_IPV6);
}

// send_routed has the kernel look the frame's route up, and leave it with the frame.
// A tunnel may take its far end from there, as IPIP does.
INLINE int send_routed(__u32 ifindex)
{
	return bpf_redirect_neigh(ifindex, NULL, 0, 0);
}

// take_frame makes the node route a frame that its bridge would only switch.
INLINE int take_frame(struct __sk_buff *skb, const struct packet *p)
{
	struct link *link = p->link_flags & LINK_BRIDGED ? find_link(skb->ifindex) : NULL;

	if (!link)
		return NEXT;
	if (bpf_skb_store_bytes(skb, 0, link->bridge_mac, ETH_ALEN, 0) || bpf_skb_change_type(skb, PACKET_HOST))
		return DROP;
	return NEXT;
}

// find_route looks up the way along a tuple, for a packet of the given size that
// came in on ifindex. A size of zero is that of the packet in hand.
INLINE long find_route(struct __sk_buff *skb, struct bpf_fib_lookup *route, const struct tuple *tuple, bool reversed,
		       __u32 ifindex, __u16 size)
{
	const union address *src = reversed ? &tuple->dst : &tuple->src;
	const union address *dst = reversed ? &tuple->src : &tuple->dst;

	__builtin_memset(route, 0, sizeof(*route));
	route->l4_protocol = tuple->protocol;
	route->sport = bpf_htons(reversed ? tuple->dport : tuple->sport);
	route->dport = bpf_htons(reversed ? tuple->sport : tuple->dport);
	route->tot_len = size;
	route->ifindex = ifindex;
	if (is_ipv6(dst)) {
		route->family = AF_INET6;
		__builtin_memcpy(route->ipv6_src, src, sizeof(*src));
		__builtin_memcpy(route->ipv6_dst, dst, sizeof(*dst));
	} else {
		route->family = AF_INET;
		route->ipv4_src = src->words[3];
		route->ipv4_dst = dst->words[3];
	}
	return bpf_fib_lookup(skb, route, sizeof(*route), 0);
}

INLINE bool is_routed(long result)
{
	return result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH;
}

// routed_ifindex is the link that the stack would take the packet to have come in on.
INLINE __u32 routed_ifindex(const struct packet *p, __u32 ifindex)
{
	struct link *link = p->link_flags & LINK_BRIDGED ? find_link(ifindex) : NULL;

	return link ? link->bridge_ifindex : ifindex;
}
