// The way past netfilter, for handed-off flows and the node's own.
#pragma once

#include "route.h"

// Where one direction of a flow leaves the node.
struct hop {
	// What it was looked up for, and when.
	__u32 generation, tick;
	__u16 size;
	bool resolved, into_peer, needs_route;
	// An IPv4 route may lead to an IPv6 neighbour.
	__u8 family;
	__u32 ifindex;
	union {
		// A peer's frames get these: the destination, then the source.
		__u8 macs[2 * ETH_ALEN];
		union address neighbour;
	};
};

// A route lookup costs as much as all the rest, so a busy flow makes one in each
// tick of the clock. That is also the longest that it can follow an old route.
#define RECENT_HOPS 256

MAP(hops, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, struct hop, RECENT_HOPS);

// wire_size is the size of the largest IP packet that this one will become.
INLINE __u16 wire_size(struct __sk_buff *skb, const struct packet *p)
{
	__u32 headers = p->l4 - p->l3;

	if (!skb->gso_size)
		return headers + p->length;
	return headers + (p->tcp_length ?: UDP_HEADER_SIZE) + skb->gso_size;
}

// may_enter_peer reports whether the packet may skip the link's egress as well,
// and appear at once in the namespace behind it.
INLINE bool may_enter_peer(const struct packet *p, __u32 ifindex)
{
	const __u16 open_peer = LINK_PEER | LINK_PLAIN_EGRESS;

	return !p->egress && p->link_flags & LINK_ETHERNET && (flags_of_link(ifindex) & open_peer) == open_peer;
}

INLINE bool is_bare(__u32 ifindex)
{
	__u16 flags = flags_of_link(ifindex);

	return flags && !(flags & LINK_ETHERNET);
}

// look_up_hop fills in the way along a leg, and reports whether there is one.
GLOBAL int look_up_hop(struct __sk_buff *skb, const struct packet *p, const struct tuple *leg, struct hop *hop)
{
	struct settings *node = only_entry(&settings);
	struct bpf_fib_lookup route;
	long result;
	__u32 in;

	if (!p || !leg || !hop || !node || node->ipsec)
		return false;
	in = p->egress ? node->turn_ifindex : routed_ifindex(p, skb->ifindex);
	result = find_route(skb, &route, leg, p->place.from == ENDPOINT, in, wire_size(skb, p));
	if (!is_routed(result))
		return false;
	hop->ifindex = route.ifindex;
	hop->family = route.family;
	hop->needs_route = is_bare(route.ifindex);
	hop->resolved = result == BPF_FIB_LKUP_RET_SUCCESS;
	hop->into_peer = hop->resolved && may_enter_peer(p, route.ifindex);
	if (hop->into_peer) {
		__builtin_memcpy(hop->macs, route.dmac, ETH_ALEN);
		__builtin_memcpy(hop->macs + ETH_ALEN, route.smac, ETH_ALEN);
	} else {
		__builtin_memcpy(&hop->neighbour, route.ipv6_dst, sizeof(hop->neighbour));
	}
	return !hop->needs_route || !has_tunnel_key(skb);
}

// find_hop returns the way for the packet once it is on the leg. There is none for
// one that needs the stack, to be fragmented or answered with an ICMP error.
INLINE const struct hop *find_hop(struct __sk_buff *skb, const struct packet *p, const struct flow *flow,
				  const struct tuple *leg)
{
	__u32 index = (2 * flow->slot + p->place.from) % RECENT_HOPS, tick = bpf_jiffies64();
	struct hop *hop = bpf_map_lookup_elem(&hops, &index);
	__u16 size = wire_size(skb, p);

	if (!hop || p->shape != SHAPE_WHOLE || (!p->egress && p->ttl <= 1))
		return NULL;
	// A SYN that comes again may be for another endpoint.
	if (hop->generation == flow->generation && hop->tick == tick && size <= hop->size && flow->answered)
		return hop;
	hop->generation = 0;
	if (!look_up_hop(skb, p, leg, hop))
		return NULL;
	hop->generation = flow->generation;
	hop->tick = tick;
	hop->size = size;
	return hop;
}

INLINE long spend_hop(struct __sk_buff *skb, const struct packet *p)
{
	__u8 ttl = p->ttl - 1;

	if (p->ipv6)
		return bpf_skb_store_bytes(skb, p->l3 + offsetof(struct ipv6_header, ttl), &ttl, 1,
					   BPF_F_RECOMPUTE_CSUM);
	if (bpf_skb_store_bytes(skb, p->l3 + offsetof(struct ipv4_header, ttl), &ttl, 1, 0))
		return -1;
	return bpf_l3_csum_replace(skb, p->l3 + offsetof(struct ipv4_header, checksum), bpf_htons(0x0100), 0, 2);
}

// ready_frame does what a router would to a translated packet.
INLINE long ready_frame(struct __sk_buff *skb, const struct packet *p, const struct hop *hop)
{
	if ((!p->egress && spend_hop(skb, p)) || ensure_ethernet(skb, p))
		return -1;
	return hop->into_peer ? bpf_skb_store_bytes(skb, 0, hop->macs, sizeof(hop->macs), 0) : 0;
}

INLINE int take_hop(struct __sk_buff *skb, const struct hop *hop)
{
	struct bpf_redir_neigh next = {.nh_family = hop->family};

	if (hop->into_peer) {
		if (skb->pkt_type != PACKET_HOST)
			bpf_skb_change_type(skb, PACKET_HOST);
		return bpf_redirect_peer(hop->ifindex, 0);
	}
	skb->tc_index = TRANSLATED;
	if (hop->needs_route)
		return send_routed(hop->ifindex);
	__builtin_memcpy(next.ipv6_nh, &hop->neighbour, sizeof(next.ipv6_nh));
	return bpf_redirect_neigh(hop->ifindex, &next, sizeof(next), 0);
}

// The node's own packet still carries its route to the frontend. That would mislead a
// tunnel, or the queue in which it waits for a neighbour. A detour parts the two.
INLINE bool needs_detour(const struct packet *p, const struct hop *hop)
{
	return p->egress && (hop->needs_route || !hop->resolved);
}

INLINE int begin_detour(struct __sk_buff *skb)
{
	skb->tc_index = DETOURED;
	return enter_afresh();
}

INLINE int end_detour(struct __sk_buff *skb)
{
	struct packet p = {.egress = true, .link_flags = LINK_ETHERNET};
	struct hop hop = {};

	return parse(skb, &p) && look_up_hop(skb, &p, &p.tuple, &hop) ? take_hop(skb, &hop) : DROP;
}
