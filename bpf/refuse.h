// Refusals. The packet itself is rebuilt into the answer and sent back.
#pragma once

#include "route.h"

#define ANSWER_TTL 64
#define QUOTED_TRANSPORT 8

INLINE __u32 ip_header_size(const struct packet *p)
{
	return p->ipv6 ? sizeof(struct ipv6_header) : sizeof(struct ipv4_header);
}

INLINE __u64 pseudo_header_sum(const struct packet *p, __u8 protocol, __u16 length)
{
	__u64 addresses = p->ipv6 ? sum_words(&p->tuple, 2 * sizeof(union address))
				  : (__u64)p->tuple.src.words[3] + p->tuple.dst.words[3];

	return addresses + bpf_htons(protocol) + bpf_htons(length);
}

// begin_answer sizes the packet and gives it an IP header that points back.
GLOBAL int begin_answer(struct __sk_buff *skb, const struct packet *p, __u32 protocol, __u32 length)
{
	if (!p || bpf_skb_change_tail(skb, p->l4 + length, 0))
		return -1;
	if (p->ipv6) {
		struct ipv6_header ip = {
			.version_class_label = bpf_htonl(6 << 28),
			.payload_length = bpf_htons(length),
			.protocol = protocol,
			.ttl = ANSWER_TTL,
			.src = p->tuple.dst,
			.dst = p->tuple.src,
		};

		return bpf_skb_store_bytes(skb, p->l3, &ip, sizeof(ip), 0);
	}
	struct ipv4_header ip = {
		.version_length = 0x45,
		.length = bpf_htons(sizeof(ip) + length),
		.fragment = bpf_htons(0x4000),
		.ttl = ANSWER_TTL,
		.protocol = protocol,
		.src = p->tuple.dst.words[3],
		.dst = p->tuple.src.words[3],
	};

	ip.checksum = ~fold(sum_words(&ip, sizeof(ip)));
	return bpf_skb_store_bytes(skb, p->l3, &ip, sizeof(ip), 0);
}

// seal fills a zeroed checksum field. The packet may be marked for a device to
// finish its checksum, which cannot be read or undone from here. The two steps
// give the right field either way.
INLINE long seal(struct __sk_buff *skb, __u32 offset, __u64 pseudo_header, __u64 body)
{
	return bpf_l4_csum_replace(skb, offset, 0, fold(pseudo_header), BPF_F_PSEUDO_HDR)
		       ?: bpf_l4_csum_replace(skb, offset, 0, fold(body), 0);
}

GLOBAL int become_reset(struct __sk_buff *skb, const struct packet *p)
{
	struct tcp_header tcp = {.length = sizeof(tcp) << 2, .flags = TCP_RST};

	if (!p)
		return -1;
	tcp.sport = bpf_htons(p->tuple.dport);
	tcp.dport = bpf_htons(p->tuple.sport);
	if (p->flags & TCP_ACK) {
		tcp.seq = bpf_htonl(p->ack);
	} else {
		tcp.ack = bpf_htonl(segment_end(p));
		tcp.flags |= TCP_ACK;
	}
	if (begin_answer(skb, p, PROTO_TCP, sizeof(tcp)) || bpf_skb_store_bytes(skb, p->l4, &tcp, sizeof(tcp), 0))
		return -1;
	return seal(skb, p->l4 + offsetof(struct tcp_header, checksum), pseudo_header_sum(p, PROTO_TCP, sizeof(tcp)),
		    sum_words(&tcp, sizeof(tcp)));
}

GLOBAL int become_unreachable(struct __sk_buff *skb, const struct packet *p)
{
	struct {
		struct icmp_header icmp;
		__u8 quote[sizeof(struct ipv6_header) + QUOTED_TRANSPORT];
	} __attribute__((aligned(4))) message = {};
	const __u32 shorter = sizeof(struct ipv6_header) - sizeof(struct ipv4_header);
	__u64 pseudo_header = 0;

	if (!p)
		return -1;
	if (p->ipv6) {
		message.icmp = (struct icmp_header){.type = 1, .code = 4};
		pseudo_header = pseudo_header_sum(p, PROTO_ICMP6, sizeof(message));
		if (bpf_skb_load_bytes(skb, p->l3, message.quote, sizeof(message.quote)) ||
		    begin_answer(skb, p, PROTO_ICMP6, sizeof(message)))
			return -1;
	} else {
		message.icmp = (struct icmp_header){.type = 3, .code = 3};
		if (bpf_skb_load_bytes(skb, p->l3, message.quote, sizeof(message.quote) - shorter) ||
		    begin_answer(skb, p, PROTO_ICMP, sizeof(message) - shorter))
			return -1;
	}
	message.icmp.checksum = ~fold(pseudo_header + sum_words(&message, sizeof(message)));
	if (bpf_skb_store_bytes(skb, p->l4, &message, p->ipv6 ? sizeof(message) : sizeof(message) - shorter, 0))
		return -1;
	// A device that was to finish a UDP checksum must find that there is nothing to add.
	return p->ipv6 ? seal(skb, p->l4 + UDP_CHECKSUM_OFFSET, pseudo_header, sum_words(&message, sizeof(message)))
		       : 0;
}

INLINE long swap_macs(struct __sk_buff *skb)
{
	__u8 macs[2 * ETH_ALEN];

	if (bpf_skb_load_bytes(skb, 0, macs, sizeof(macs)))
		return -1;
	return bpf_skb_store_bytes(skb, 0, macs + ETH_ALEN, ETH_ALEN, 0)
		       ?: bpf_skb_store_bytes(skb, ETH_ALEN, macs, ETH_ALEN, 0);
}

// refuse answers TCP with a reset, and all else with "port unreachable".
GLOBAL int refuse(struct __sk_buff *skb, const struct packet *p)
{
	if (!p || is_multicast(&p->tuple.src))
		return DROP;
	// Nothing listens there, so the stack gives the same answer.
	if (p->egress && is_loopback(&p->tuple.dst))
		return NEXT;
	// With options or extension headers, a device would put its checksum elsewhere.
	if (p->l4 - p->l3 != ip_header_size(p) || is_error(p) || p->shape == SHAPE_LATER_FRAGMENT)
		return DROP;
	if (is_segment(p) ? p->flags & TCP_RST || become_reset(skb, p) : become_unreachable(skb, p))
		return DROP;
	if (p->egress)
		return turn_round(skb, p);
	if (p->link_flags & LINK_ETHERNET)
		return swap_macs(skb) ? DROP : bpf_redirect(skb->ifindex, 0);
	return has_tunnel_key(skb) || ensure_ethernet(skb, p) ? DROP : send_routed(skb->ifindex);
}
