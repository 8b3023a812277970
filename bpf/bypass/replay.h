// Doing to a packet what netfilter and routing did to its flow's probe.
#pragma once

#include "../choice/tag.h"
#include "../flow/flow.h"
#include "../packet/rewrite.h"

// All that a replay edits lies side by side, so one call writes it.
struct headers {
	__u16 padding;
	__u8 macs[2 * ETH_ALEN];
	__be16 type;
	union {
		struct {
			struct ipv4_header ip;
			__be32 ports;
		} v4;
		struct {
			struct ipv6_header ip;
			__be32 ports;
		} v6;
	};
};

// replace changes a word, and adds to sum what a checksum over it gains.
INLINE void replace(__be32 *word, __be32 new, __u64 *sum)
{
	*sum += change(*word, new);
	*word = new;
}

INLINE void edit_ipv4(struct ipv4_header *ip, const struct tuple *to, bool routed, __u64 *sum)
{
	replace(&ip->src, to->src.words[3], sum);
	replace(&ip->dst, to->dst.words[3], sum);
	ip->ttl -= routed;
	ip->checksum = ~fold((__u16)~ip->checksum + *sum + (routed ? change(bpf_htons(0x0100), 0) : 0));
}

INLINE void edit_ipv6(struct __sk_buff *skb, struct ipv6_header *ip, const struct tuple *to, bool routed, __u64 *sum)
{
	for (int i = 0; i < 4; i++) {
		replace(&ip->src.words[i], to->src.words[i], sum);
		replace(&ip->dst.words[i], to->dst.words[i], sum);
	}
	ip->ttl -= routed;
	// With CHECKSUM_COMPLETE, skb->csum covers the addresses and the hop limit. IPv6 has no header checksum whose
	// change would cancel theirs, so skb->csum must be updated.
	bpf_csum_update(skb, fold(*sum + (routed ? change(bpf_htons(1), 0) : 0)));
}

// edit_headers gives the packet p's tuple and the hop's frame.
INLINE bool edit_headers(struct __sk_buff *skb, const struct packet *p, const struct hop *hop, const bool ipv6)
{
	const void *ip = (void *)(long)skb->data + ETH_HLEN, *end = (void *)(long)skb->data_end;
	struct headers h = {.type = bpf_htons(ipv6 ? ETH_P_IPV6 : ETH_P_IP)};
	const __u32 size = ipv6 ? sizeof(h.v6) : sizeof(h.v4);
	__u64 addresses = 0, ports = 0;

	if (ip + size <= end)
		__builtin_memcpy(&h.v6, (const __be32 *)ip, size);
	else if (bpf_skb_load_bytes(skb, ETH_HLEN, &h.v6, size))
		return false;
	__builtin_memcpy(h.macs, hop->macs, sizeof(h.macs));
	if (ipv6)
		edit_ipv6(skb, &h.v6.ip, &p->tuple, hop->was_routed, &addresses);
	else
		edit_ipv4(&h.v4.ip, &p->tuple, hop->was_routed, &addresses);
	replace(ipv6 ? &h.v6.ports : &h.v4.ports, bpf_htonl((__u32)p->tuple.sport << 16 | p->tuple.dport), &ports);
	if (bpf_skb_store_bytes(skb, 0, h.macs, ETH_HLEN + size, 0) ||
	    fix_checksum(skb, p, addresses, BPF_F_PSEUDO_HDR))
		return false;
	return fold(ports) == 0xffff || !fix_checksum(skb, p, ports, 0);
}

// translate rewrites a packet's addresses, ports, TTL and MAC addresses to those with which its side's probe left.
GLOBAL bool translate(struct __sk_buff *skb, struct packet *p, const struct flow *flow)
{
	const struct hop *hop;

	if (!p || !flow)
		return false;
	if (p->place.from == CLIENT) {
		hop = &flow->hops[CLIENT];
		p->tuple = flow->legs[TRANSLATED];
	} else {
		hop = &flow->hops[ENDPOINT];
		orient(&p->tuple, &flow->legs[ORIGINAL], true);
	}
	return p->ipv6 ? edit_headers(skb, p, hop, true) : edit_headers(skb, p, hop, false);
}

// forward sends a translated packet where the probe went.
INLINE enum action forward(struct __sk_buff *skb, const struct hop *hop)
{
	if (hop->into_peer) {
		if (skb->pkt_type != PACKET_HOST)
			bpf_skb_change_type(skb, PACKET_HOST);
		return bpf_redirect_peer(hop->out_ifindex, 0);
	}
	skb->priority = hop->priority;
	set_note(skb, NOTE_LEAVES);
	return bpf_redirect(hop->out_ifindex, 0);
}
