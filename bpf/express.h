// The usual packet of a handed-off flow, edited in one piece. The result is that of
// renumber, rewrite and ready_frame, which make some twenty calls to this one's three.
#pragma once

#include "handoff.h"
#include "shortcut.h"

struct headers {
	__u16 padding;
	__u8 macs[2 * ETH_ALEN];
	__be16 type;
	union {
		struct {
			struct ipv4_header ip;
			struct usual_segment transport;
		} v4;
		struct {
			struct ipv6_header ip;
			struct usual_segment transport;
		} v6;
	};
};

// The transport checksum gains one sum through the pseudo-header, and one directly.
struct sums {
	__u64 addresses, transport;
};

INLINE void replace(__be32 *word, __be32 new, __u64 *sum)
{
	*sum += change(*word, new);
	*word = new;
}

INLINE void advance(__be32 *number, __u32 amount, __u64 *sum)
{
	replace(number, bpf_htonl(bpf_ntohl(*number) + amount), sum);
}

INLINE void edit_ipv4(struct ipv4_header *ip, const struct tuple *to, __u64 *sum)
{
	replace(&ip->src, to->src.words[3], sum);
	replace(&ip->dst, to->dst.words[3], sum);
	ip->ttl--;
	ip->checksum = ~fold((__u16)~ip->checksum + *sum + change(bpf_htons(0x0100), 0));
}

INLINE void edit_ipv6(struct __sk_buff *skb, struct ipv6_header *ip, const struct tuple *to, __u64 *sum)
{
	for (int i = 0; i < 4; i++) {
		replace(&ip->src.words[i], to->src.words[i], sum);
		replace(&ip->dst.words[i], to->dst.words[i], sum);
	}
	ip->ttl--;
	// A device's sum of the whole packet takes in both, with no header checksum to cancel them.
	bpf_csum_update(skb, fold(*sum + change(bpf_htons(1), 0)));
}

INLINE void edit_numbers(struct usual_segment *segment, const struct packet *p, const struct flow *flow, __u64 *sum)
{
	struct offsets by = p->place.from == CLIENT ? offsets_for(flow, CLIENT) : offsets_for(flow, ENDPOINT);
	__be16 window = bpf_htons(rescale(p->window, &by));

	advance(&segment->header.seq, by.seq, sum);
	advance(&segment->header.ack, by.ack, sum);
	*sum += change(segment->header.window, window);
	segment->header.window = window;
	advance(&segment->timestamp, by.timestamp, sum);
	if (segment->echo)
		advance(&segment->echo, by.echo, sum);
}

// copy_headers takes those of a datagram or of a usual segment, and returns their size or zero.
INLINE __u32 copy_headers(struct __sk_buff *skb, const struct packet *p, struct headers *h, const __u32 ip_size)
{
	const void *ip = (void *)(long)skb->data + ETH_HLEN, *end = (void *)(long)skb->data_end;
	const struct usual_segment *segment = ip + ip_size;
	const __u32 datagram_size = ip_size + UDP_HEADER_SIZE, segment_size = ip_size + sizeof(*segment);

	if (p->l3 != ETH_HLEN || p->l4 != ETH_HLEN + ip_size || ip + datagram_size > end)
		return 0;
	if (p->tuple.protocol == PROTO_UDP) {
		__builtin_memcpy(&h->v4, (const __be32 *)ip, datagram_size);
		return datagram_size;
	}
	if (ip + segment_size > end || p->tcp_length != sizeof(*segment) || !(p->flags & TCP_ACK) ||
	    segment->options != bpf_htonl(USUAL_OPTIONS))
		return 0;
	__builtin_memcpy(&h->v4, (const __be32 *)ip, segment_size);
	return segment_size;
}

enum express { EXPRESS_DONE, EXPRESS_UNUSUAL, EXPRESS_FAILED };

INLINE enum express express_in(struct __sk_buff *skb, struct packet *p, const struct flow *flow,
			       const struct tuple *leg, const struct hop *hop, const bool ipv6)
{
	struct headers h = {.type = bpf_htons(ipv6 ? ETH_P_IPV6 : ETH_P_IP)};
	struct usual_segment *transport = ipv6 ? &h.v6.transport : &h.v4.transport;
	__u32 size = copy_headers(skb, p, &h, ipv6 ? sizeof(h.v6.ip) : sizeof(h.v4.ip));
	struct sums sums = {};

	if (!size)
		return EXPRESS_UNUSUAL;
	orient(&p->tuple, leg, p->place.from == ENDPOINT);
	// On the way to a neighbour the kernel fills these in.
	if (hop->into_peer)
		__builtin_memcpy(h.macs, hop->macs, sizeof(h.macs));
	if (ipv6)
		edit_ipv6(skb, &h.v6.ip, &p->tuple, &sums.addresses);
	else
		edit_ipv4(&h.v4.ip, &p->tuple, &sums.addresses);
	replace((__be32 *)transport, wire_ports(p->tuple.sport, p->tuple.dport), &sums.transport);
	if (p->tuple.protocol == PROTO_TCP)
		edit_numbers(transport, p, flow, &sums.transport);
	if (bpf_skb_store_bytes(skb, 0, h.macs, ETH_HLEN + size, 0) ||
	    fix_checksum(skb, p, sums.addresses, BPF_F_PSEUDO_HDR) ||
	    (fold(sums.transport) != 0xffff && fix_checksum(skb, p, sums.transport, 0)))
		return EXPRESS_FAILED;
	return EXPRESS_DONE;
}

// express moves a packet that has come in onto the leg, and readies it for the hop.
GLOBAL int express(struct __sk_buff *skb, struct packet *p, const struct flow *flow, const struct tuple *leg,
		   const struct hop *hop)
{
	if (!p || !flow || !leg || !hop)
		return EXPRESS_FAILED;
	return p->ipv6 ? express_in(skb, p, flow, leg, hop, true) : express_in(skb, p, flow, leg, hop, false);
}
