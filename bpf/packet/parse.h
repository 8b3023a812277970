// Reading a packet's headers.
#pragma once

#include "../maps/node.h"
#include "fragments.h"

INLINE bool read_ipv4(struct __sk_buff *skb, struct packet *p, const struct ipv4_header *ip)
{
	const __u16 more_fragments = 0x2000, fragment_offset = 0x1fff;
	__u32 size = 4 * (ip->version_length & 0xf);
	// A packet of more than 64 KiB, yet to be segmented, states no length.
	__u32 length = bpf_ntohs(ip->length) ?: skb->len - p->l3;

	if (ip->version_length >> 4 != 4 || size < sizeof(*ip) || length < size)
		return false;
	set_ipv4(&p->tuple.src, ip->src);
	set_ipv4(&p->tuple.dst, ip->dst);
	p->tuple.protocol = ip->protocol;
	p->ttl = ip->ttl;
	p->tos = ip->tos;
	p->l4 = p->l3 + size;
	p->length = length - size;
	if (ip->fragment & bpf_htons(fragment_offset))
		p->shape = SHAPE_LATER_FRAGMENT;
	else if (ip->fragment & bpf_htons(more_fragments))
		p->shape = SHAPE_FIRST_FRAGMENT;
	return true;
}

INLINE bool read_ipv6(struct __sk_buff *skb, struct packet *p, const struct ipv6_header *ip)
{
	p->tuple.src = ip->src;
	p->tuple.dst = ip->dst;
	p->tuple.protocol = ip->protocol;
	p->ttl = ip->ttl;
	p->tos = bpf_ntohl(ip->version_class_label) >> 20;
	p->l4 = p->l3 + sizeof(*ip);
	p->length = bpf_ntohs(ip->payload_length) ?: skb->len - p->l4;
	// A mapped address in an IPv6 header could pass for a packet of an IPv4 flow.
	return bpf_ntohl(ip->version_class_label) >> 28 == 6 && is_ipv6(&p->tuple.src) && is_ipv6(&p->tuple.dst);
}

// read_ports takes the ports of any transport header, which has the given size.
INLINE bool read_ports(struct packet *p, const struct tcp_header *header, __u32 size)
{
	p->tuple.sport = bpf_ntohs(header->sport);
	p->tuple.dport = bpf_ntohs(header->dport);
	return size <= p->length;
}

INLINE bool read_tcp(struct packet *p, const struct tcp_header *header)
{
	p->tcp_length = 4 * (header->length >> 4);
	p->seq = bpf_ntohl(header->seq);
	p->ack = bpf_ntohl(header->ack);
	p->window = bpf_ntohs(header->window);
	p->flags = header->flags;
	return p->tcp_length >= sizeof(*header) && read_ports(p, header, p->tcp_length);
}

#define IPV6_HOP_BY_HOP 0
#define IPV6_ROUTING 43
#define IPV6_FRAGMENT 44
#define IPV6_NO_NEXT_HEADER 59
#define IPV6_DESTINATION 60
#define MOST_EXTENSIONS 4

INLINE bool is_extension(__u8 type)
{
	return type == IPV6_HOP_BY_HOP || type == IPV6_ROUTING || type == IPV6_FRAGMENT || type == IPV6_DESTINATION;
}

// skip_extensions fails at a routing header that has segments left, since the packet is on its way elsewhere.
INLINE bool skip_extensions(struct __sk_buff *skb, struct packet *p, __u32 *fragment_id)
{
	for (int i = 0; i < MOST_EXTENSIONS && p->shape != SHAPE_LATER_FRAGMENT; i++) {
		__u8 type = p->tuple.protocol;
		struct {
			__u8 next, length;
			union {
				__be16 fragment;
				struct {
					__u8 routing_type, segments_left;
				};
			};
			__u32 id;
		} header;
		__u32 size = sizeof(header);

		if (!is_extension(type))
			break;
		if (bpf_skb_load_bytes(skb, p->l4, &header, sizeof(header)))
			return false;
		if (type == IPV6_ROUTING && header.segments_left) {
			p->tuple.protocol = IPV6_NO_NEXT_HEADER;
			return false;
		}
		if (type == IPV6_FRAGMENT) {
			p->shape = header.fragment & bpf_htons(~7) ? SHAPE_LATER_FRAGMENT : SHAPE_FIRST_FRAGMENT;
			*fragment_id = header.id;
		} else {
			size += 8 * header.length;
		}
		if (size > p->length)
			return false;
		p->tuple.protocol = header.next;
		p->l4 += size;
		p->length -= size;
	}
	return true;
}

GLOBAL bool parse_network(struct __sk_buff *skb, struct packet *p, __u32 *fragment_id)
{
	union {
		struct ipv4_header v4;
		struct ipv6_header v6;
	} ip;

	if (!p || !fragment_id)
		return false;
	if (p->ipv6)
		return !bpf_skb_load_bytes(skb, p->l3, &ip, sizeof(ip.v6)) && read_ipv6(skb, p, &ip.v6) &&
		       skip_extensions(skb, p, fragment_id);
	if (bpf_skb_load_bytes(skb, p->l3, &ip, sizeof(ip.v4)))
		return false;
	*fragment_id = ip.v4.id;
	return read_ipv4(skb, p, &ip.v4);
}

INLINE bool parse_transport(struct __sk_buff *skb, struct packet *p)
{
	struct tcp_header header;

	switch (p->tuple.protocol) {
	case PROTO_TCP:
		return !bpf_skb_load_bytes(skb, p->l4, &header, sizeof(header)) && read_tcp(p, &header);
	case PROTO_UDP:
		return !bpf_skb_load_bytes(skb, p->l4, &header, UDP_HEADER_SIZE) &&
		       read_ports(p, &header, UDP_HEADER_SIZE);
	case PROTO_SCTP:
		if (bpf_skb_load_bytes(skb, p->l4, &header, SCTP_HEADER_SIZE + 1))
			return false;
		p->seq = header.seq;
		p->flags = ((__u8 *)&header)[SCTP_HEADER_SIZE];
		return read_ports(p, &header, SCTP_HEADER_SIZE + 1);
	}
	return false;
}

// icmp_shape returns SHAPE_WHOLE for a message of no interest.
INLINE enum shape icmp_shape(const struct icmp_header *icmp, bool ipv6)
{
	if (ipv6) {
		if (icmp->type == 128)
			return SHAPE_PING;
		if (icmp->type == 2)
			return SHAPE_TOO_BIG;
		return icmp->type >= 1 && icmp->type <= 4 ? SHAPE_ERROR : SHAPE_WHOLE;
	}
	switch (icmp->type) {
	case 3:
		return icmp->code == 4 ? SHAPE_TOO_BIG : SHAPE_ERROR;
	case 8:
		return SHAPE_PING;
	case 11:
	case 12:
		return SHAPE_ERROR;
	}
	return SHAPE_WHOLE;
}

GLOBAL bool parse_icmp(struct __sk_buff *skb, struct packet *p)
{
	struct {
		__be16 sport, dport;
		__be32 seq;
	} quote;
	struct icmp_header icmp;
	union address receiver;
	enum shape shape;
	__u32 id = 0;

	if (!p || p->shape != SHAPE_WHOLE || bpf_skb_load_bytes(skb, p->l4, &icmp, sizeof(icmp)))
		return false;
	shape = icmp_shape(&icmp, p->ipv6);
	if (shape < SHAPE_ERROR) {
		p->shape = shape;
		return shape == SHAPE_PING;
	}
	receiver = p->tuple.dst;
	p->l3 = p->l4 + sizeof(icmp);
	if (!parse_network(skb, p, &id) || p->shape == SHAPE_LATER_FRAGMENT ||
	    !same_address(&receiver, &p->tuple.src) || bpf_skb_load_bytes(skb, p->l4, &quote, sizeof(quote)))
		return false;
	p->tuple.src = p->tuple.dst;
	p->tuple.dst = receiver;
	p->tuple.sport = bpf_ntohs(quote.dport);
	p->tuple.dport = bpf_ntohs(quote.sport);
	p->seq = bpf_ntohl(quote.seq);
	p->shape = shape;
	return true;
}

GLOBAL bool parse_any(struct __sk_buff *skb, struct packet *p)
{
	__u32 id = 0;

	if (!p || !parse_network(skb, p, &id) || p->l4 + p->length > skb->len)
		return false;
	if (p->tuple.protocol == (p->ipv6 ? PROTO_ICMP6 : PROTO_ICMP))
		return parse_icmp(skb, p);
	if (p->shape != SHAPE_LATER_FRAGMENT && !parse_transport(skb, p))
		return false;
	return p->shape == SHAPE_WHOLE || share_ports(p, id);
}

// parse_common reads in place what nearly every packet is: whole TCP or UDP,
// straight after a plain IP header. That saves a handful of calls on each.
INLINE bool parse_common(struct __sk_buff *skb, struct packet *p)
{
	const void *start = (void *)(long)skb->data + ETH_HLEN, *end = (void *)(long)skb->data_end;
	const struct ipv4_header *ipv4 = start;
	const struct ipv6_header *ipv6 = start;
	const struct tcp_header *header;

	if (p->ipv6) {
		header = (void *)(ipv6 + 1);
		if ((void *)header + UDP_HEADER_SIZE > end || !read_ipv6(skb, p, ipv6))
			return false;
	} else {
		header = (void *)(ipv4 + 1);
		if ((void *)header + UDP_HEADER_SIZE > end || ipv4->version_length != 0x45 || !read_ipv4(skb, p, ipv4))
			return false;
	}
	if (p->shape != SHAPE_WHOLE || p->l4 + p->length > skb->len)
		return false;
	if (p->tuple.protocol == PROTO_UDP)
		return read_ports(p, header, UDP_HEADER_SIZE);
	return p->tuple.protocol == PROTO_TCP && (void *)(header + 1) <= end && read_tcp(p, header);
}

// kept_ethernet reports whether a packet begins with an Ethernet header although its link has none. This happens after
// IPsec decryption, which keeps the encrypted packet's MAC header.
GLOBAL bool kept_ethernet(struct __sk_buff *skb)
{
	__u64 network, first, after_ethernet;

	return !bpf_skb_load_bytes_relative(skb, 0, &network, sizeof(network), BPF_HDR_START_NET) &&
	       !bpf_skb_load_bytes(skb, 0, &first, sizeof(first)) && first != network &&
	       !bpf_skb_load_bytes(skb, ETH_HLEN, &after_ethernet, sizeof(after_ethernet)) && after_ethernet == network;
}

// parse fills in p, in which the caller has set only link_flags and egress. It reports whether the packet could concern
// a Service.
INLINE bool parse(struct __sk_buff *skb, struct packet *p)
{
	if (skb->protocol != bpf_htons(ETH_P_IP) && skb->protocol != bpf_htons(ETH_P_IPV6))
		return false;
	// A frame with a VLAN tag passes this hook again on the VLAN's own link, and is handled there.
	if (skb->vlan_present && skb->vlan_tci & 0xfff)
		return false;
	p->ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6);
	if (!(p->link_flags & LINK_ETHERNET) && !p->egress && kept_ethernet(skb))
		p->link_flags |= LINK_ETHERNET;
	if (p->link_flags & LINK_ETHERNET) {
		p->outer_l3 = p->l3 = ETH_HLEN;
		if (parse_common(skb, p))
			return true;
	}
	return parse_any(skb, p);
}
