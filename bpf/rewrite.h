// Changing a packet's addresses and ports. Every edit goes through the kernel's
// helpers, which know whether a checksum is complete or still left to the device.
#pragma once

#include "checksum.h"
#include "parse.h"

#define SCTP_CHECKSUM_OFFSET 8

// fix_checksum accounts for a change in the checksum that covers the packet's
// transport header. The flags are BPF_F_PSEUDO_HDR for a change of address.
INLINE long fix_checksum(struct __sk_buff *skb, const struct packet *p, __u64 sum, __u64 flags)
{
	__u32 offset;

	if (is_error(p)) {
		offset = p->icmp + offsetof(struct icmp_header, checksum);
	} else if (p->tuple.protocol == PROTO_TCP) {
		offset = p->l4 + offsetof(struct tcp_header, checksum);
	} else {
		offset = p->l4 + UDP_CHECKSUM_OFFSET;
		flags |= BPF_F_MARK_MANGLED_0;
	}
	return bpf_l4_csum_replace(skb, offset, 0, fold(sum), flags);
}

// edit16 replaces two bytes of the transport header, given in host order.
GLOBAL int edit16(struct __sk_buff *skb, const struct packet *p, __u32 offset, __u32 old, __u32 new)
{
	__be16 value = bpf_htons(new);
	// An option may lie at an odd offset, where its bytes count the other way round.
	__u64 sum = change(bpf_htons(old), value) << 8 * (offset & 1);

	if (!p || old == new)
		return 0;
	return bpf_skb_store_bytes(skb, p->l4 + offset, &value, sizeof(value), 0) ?: fix_checksum(skb, p, sum, 0);
}

// shift32 adds to a number in the transport header.
GLOBAL int shift32(struct __sk_buff *skb, const struct packet *p, __u32 offset, __u32 amount)
{
	__be32 old, new;

	if (!p || bpf_skb_load_bytes(skb, p->l4 + offset, &old, sizeof(old)))
		return -1;
	new = bpf_htonl(bpf_ntohl(old) + amount);
	return bpf_skb_store_bytes(skb, p->l4 + offset, &new, sizeof(new), 0)
		       ?: fix_checksum(skb, p, change(old, new) << 8 * (offset & 1), 0);
}

// set_addresses gives the IP header at l3 the tuple's addresses. It returns what
// their sum gained, or a negative error.
GLOBAL int set_addresses(struct __sk_buff *skb, __u32 l3, const struct tuple *to)
{
	__be32 old[8], new[2];
	__u64 sum = 0;

	if (!to)
		return -1;
	if (is_ipv6(&to->src)) {
		l3 += offsetof(struct ipv6_header, src);
		if (bpf_skb_load_bytes(skb, l3, old, sizeof(old)))
			return -1;
		sum = (__u32)bpf_csum_diff(old, sizeof(old), (__be32 *)to, sizeof(old), 0);
		return bpf_skb_store_bytes(skb, l3, to, sizeof(old), 0) ?: fold(sum);
	}
	new[0] = to->src.words[3];
	new[1] = to->dst.words[3];
	if (bpf_skb_load_bytes(skb, l3 + offsetof(struct ipv4_header, src), old, sizeof(new)))
		return -1;
	sum = fold(change(old[0], new[0]) + change(old[1], new[1]));
	if (bpf_skb_store_bytes(skb, l3 + offsetof(struct ipv4_header, src), new, sizeof(new), 0))
		return -1;
	return bpf_l3_csum_replace(skb, l3 + offsetof(struct ipv4_header, checksum), 0, sum, 0) ?: sum;
}

// readdress sets the addresses of the outermost header.
INLINE long readdress(struct __sk_buff *skb, const struct packet *p, const struct tuple *to)
{
	int sum = set_addresses(skb, p->outer_l3, to);

	if (sum < 0)
		return sum;
	// A device's sum of the whole packet takes in the addresses, and IPv6 has no
	// header checksum to cancel them.
	if (p->ipv6)
		bpf_csum_update(skb, sum);
	if (is_error(p) ? !p->ipv6 : p->shape == SHAPE_LATER_FRAGMENT || p->tuple.protocol == PROTO_SCTP)
		return 0;
	return fix_checksum(skb, p, sum, BPF_F_PSEUDO_HDR);
}

INLINE long fix_crc(struct __sk_buff *skb, const struct packet *p, __u32 flipped)
{
	__u32 crc;

	if (bpf_skb_load_bytes(skb, p->l4 + SCTP_CHECKSUM_OFFSET, &crc, sizeof(crc)))
		return -1;
	// Zero means that the device will fill it in.
	if (!crc)
		return 0;
	// The length of a fragmented packet is unknown here.
	if (p->shape != SHAPE_WHOLE)
		return -1;
	crc ^= crc_change(flipped, p->length);
	return bpf_skb_store_bytes(skb, p->l4 + SCTP_CHECKSUM_OFFSET, &crc, sizeof(crc), BPF_F_RECOMPUTE_CSUM);
}

INLINE __be32 wire_ports(__u16 first, __u16 second)
{
	return bpf_htonl((__u32)first << 16 | second);
}

INLINE long set_ports(struct __sk_buff *skb, const struct packet *p, __be32 old, __be32 new)
{
	if (old == new || p->shape == SHAPE_LATER_FRAGMENT)
		return 0;
	if (p->tuple.protocol == PROTO_SCTP && !is_error(p))
		return bpf_skb_store_bytes(skb, p->l4, &new, sizeof(new), BPF_F_RECOMPUTE_CSUM)
			       ?: fix_crc(skb, p, old ^ new);
	return bpf_skb_store_bytes(skb, p->l4, &new, sizeof(new), 0) ?: fix_checksum(skb, p, change(old, new), 0);
}

// rewrite_error makes an ICMP error quote a packet of the leg. The quoted
// transport checksum is left as it is: no receiver may rely on it.
GLOBAL int rewrite_error(struct __sk_buff *skb, struct packet *p, const struct tuple *leg)
{
	struct tuple to;
	int sum;

	if (!p || !leg)
		return -1;
	orient(&to, leg, p->place.from == CLIENT);
	sum = set_addresses(skb, p->l3, &to);
	// In IPv4 the quoted header's own checksum has made up for the change.
	if (sum < 0 || (p->ipv6 && fix_checksum(skb, p, sum, 0)))
		return -1;
	if (set_ports(skb, p, wire_ports(p->tuple.dport, p->tuple.sport), wire_ports(to.sport, to.dport)))
		return -1;
	orient(&to, leg, p->place.from == ENDPOINT);
	// The reporter keeps its own address, unless it stands behind a translated one.
	if (same_address(&to.src, &p->tuple.src)) {
		if (p->ipv6)
			bpf_skb_load_bytes(skb, p->outer_l3 + offsetof(struct ipv6_header, src), &to.src, 16);
		else
			bpf_skb_load_bytes(skb, p->outer_l3 + offsetof(struct ipv4_header, src), &to.src.words[3], 4);
	}
	if (readdress(skb, p, &to))
		return -1;
	orient(&p->tuple, leg, p->place.from == ENDPOINT);
	return 0;
}

// rewrite_ipv4 edits the header checksum, the addresses and the ports of a plain
// TCP or UDP packet. They lie side by side, so one call writes them all.
INLINE long rewrite_ipv4(struct __sk_buff *skb, struct packet *p, const struct tuple *leg, const struct ipv4_header *ip)
{
	__be32 ports = wire_ports(p->tuple.sport, p->tuple.dport);
	struct {
		__be16 padding, checksum;
		__be32 src, dst, ports;
	} new;
	__u64 sum;

	orient(&p->tuple, leg, p->place.from == ENDPOINT);
	new.src = p->tuple.src.words[3];
	new.dst = p->tuple.dst.words[3];
	new.ports = wire_ports(p->tuple.sport, p->tuple.dport);
	sum = change(ip->src, new.src) + change(ip->dst, new.dst);
	new.checksum = ~fold((__u16)~ip->checksum + sum);
	if (bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct ipv4_header, checksum), &new.checksum,
				sizeof(new) - sizeof(new.padding), 0) ||
	    fix_checksum(skb, p, sum, BPF_F_PSEUDO_HDR))
		return -1;
	return ports == new.ports ? 0 : fix_checksum(skb, p, change(ports, new.ports), 0);
}

// allow_fragments clears the flag of an IPv4 packet that forbids them.
GLOBAL int allow_fragments(struct __sk_buff *skb, const struct packet *p)
{
	const __be16 dont_fragment = bpf_htons(0x4000);
	__be16 old, new;

	if (!p || bpf_skb_load_bytes(skb, p->l3 + offsetof(struct ipv4_header, fragment), &old, sizeof(old)))
		return -1;
	new = old & ~dont_fragment;
	return bpf_skb_store_bytes(skb, p->l3 + offsetof(struct ipv4_header, fragment), &new, sizeof(new), 0)
		       ?: bpf_l3_csum_replace(skb, p->l3 + offsetof(struct ipv4_header, checksum), old, new,
					      sizeof(new));
}

// rewrite moves the packet onto a leg of its flow, in the direction that it has.
GLOBAL int rewrite(struct __sk_buff *skb, struct packet *p, const struct tuple *leg)
{
	const struct ipv4_header *ip = (void *)(long)skb->data + ETH_HLEN;
	__be32 old_ports;

	if (!p || !leg)
		return -1;
	if (is_error(p))
		return rewrite_error(skb, p, leg);
	if (p->l3 == ETH_HLEN && p->l4 == ETH_HLEN + sizeof(*ip) && p->shape == SHAPE_WHOLE &&
	    p->tuple.protocol != PROTO_SCTP && (void *)(ip + 1) <= (void *)(long)skb->data_end)
		return rewrite_ipv4(skb, p, leg, ip);
	old_ports = wire_ports(p->tuple.sport, p->tuple.dport);
	orient(&p->tuple, leg, p->place.from == ENDPOINT);
	return readdress(skb, p, &p->tuple) ?: set_ports(skb, p, old_ports, wire_ports(p->tuple.sport, p->tuple.dport));
}
