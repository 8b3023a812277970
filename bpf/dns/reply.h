// Rewriting a query's packet into the reply that the cache holds for it.
#pragma once

#include "../choice/tag.h"
#include "../maps/counters.h"
#include "../packet/rewrite.h"
#include "lookup.h"

// From a record's TTL to its data: the TTL itself, and the data's length.
#define TTL_TO_DATA 6

// is_size_up_to reports whether a size is from 1 to most. Older verifiers learn no lower bound from a test for
// zero, so this tests the size less one, and the barriers keep the compiler from undoing that.
INLINE bool is_size_up_to(__u64 *size, __u64 most)
{
	__u64 less_one = *size - 1;

	barrier_var(less_one);
	if (less_one >= most)
		return false;
	barrier_var(less_one);
	*size = less_one + 1;
	return true;
}

INLINE __u8 *ttl_of(struct dns_workspace *w, __u32 index)
{
	return w->answer.records + w->answer.ttl_at[index % DNS_MOST_RECORDS];
}

GLOBAL enum nothing count_down_ttls(void)
{
	struct dns_workspace *w = only_entry(&dns_workspaces);
	__u64 time = now();
	__u32 age;

	if (!w || time < w->answer.received)
		return DONE;
	age = MIN((time - w->answer.received) / SECOND, w->answer.seconds);
	for (int i = 0; i < DNS_MOST_RECORDS && i < w->answer.ttl_count; i++) {
		__u8 *place = ttl_of(w, i);
		__be32 ttl;

		__builtin_memcpy(&ttl, place, sizeof(ttl));
		ttl = bpf_htonl(bpf_ntohl(ttl) - age);
		__builtin_memcpy(place, &ttl, sizeof(ttl));
	}
	return DONE;
}

GLOBAL enum nothing swap_addresses(__u32 first, __u32 second)
{
	struct dns_workspace *w = only_entry(&dns_workspaces);
	__u8 *a, *b;

	if (!w)
		return DONE;
	a = ttl_of(w, first) + TTL_TO_DATA;
	b = ttl_of(w, second) + TTL_TO_DATA;
	for (int i = 0; i < sizeof(union address) && i < w->answer.address_size; i++) {
		__u8 byte = a[i];

		a[i] = b[i];
		b[i] = byte;
	}
	return DONE;
}

// finish_records prepares the workspace's answer for sending. It reduces the TTLs by the answer's age, shuffles the
// addresses, and puts in the query's cookie.
GLOBAL enum nothing finish_records(void)
{
	struct dns_workspace *w = only_entry(&dns_workspaces);

	if (!w)
		return DONE;
	count_down_ttls();
	for (int i = 1; i < DNS_MOST_RECORDS && i < w->answer.address_count; i++)
		swap_addresses(w->answer.first_address + i, w->answer.first_address + bpf_get_prandom_u32() % (i + 1));
	if (w->answer.echoes_cookie)
		__builtin_memcpy(w->answer.records + (__u8)(w->answer.size - DNS_COOKIE_SIZE), w->cookie,
				 DNS_COOKIE_SIZE);
	return DONE;
}

// The 16-bit sum of an Internet checksum, or a negative error.
typedef int sum_or_error;

GLOBAL sum_or_error sum_bytes(struct __sk_buff *skb, __u32 offset, __u32 length)
{
	struct dns_workspace *w = only_entry(&dns_workspaces);
	__u64 size = length;

	if (!w || !is_size_up_to(&size, sizeof(w->buffer) - 4) || bpf_skb_load_bytes(skb, offset, w->buffer, size))
		return -1;
	// The helper takes whole words.
	__builtin_memset(w->buffer + size, 0, 3);
	return fold((__u32)bpf_csum_diff(NULL, 0, (__be32 *)w->buffer, (size + 3) & ~3, 0));
}

// write_reply replaces the query with the workspace's answer, and returns the new size of the datagram, or zero.
// The checksum is adjusted and not made anew, since the sender may have left it for a device to finish.
GLOBAL __u32 write_reply(struct __sk_buff *skb, const struct packet *p)
{
	struct dns_workspace *w = only_entry(&dns_workspaces);
	__u32 start, length;
	sum_or_error before, after;
	__u64 size;

	if (!p || !w)
		return 0;
	start = p->l4 + UDP_HEADER_SIZE;
	size = w->answer.size;
	length = w->question_end + size;
	before = sum_bytes(skb, start, p->length - UDP_HEADER_SIZE);
	if (before < 0 || bpf_skb_change_tail(skb, start + length, 0) || !is_size_up_to(&size, DNS_RECORDS_SIZE))
		return 0;
	// The query keeps its ID, and its question with the client's own letter case.
	if (bpf_skb_store_bytes(skb, start + 2, w->answer.header + 2, DNS_HEADER_SIZE - 2, 0) ||
	    bpf_skb_store_bytes(skb, start + w->question_end, w->answer.records, size, 0))
		return 0;
	after = sum_bytes(skb, start, length);
	return after < 0 || fix_checksum(skb, p, change(before, after), 0) ? 0 : UDP_HEADER_SIZE + length;
}

#define REPLY_TTL 64

INLINE bool reverse_ipv4(struct __sk_buff *skb, const struct packet *p, __u32 length)
{
	struct ipv4_header ip = {
		.version_length = 0x45,
		.length = bpf_htons(sizeof(ip) + length),
		.fragment = bpf_htons(0x4000), // Don't fragment, so it needs no ID.
		.ttl = REPLY_TTL,
		.protocol = PROTO_UDP,
		.src = p->tuple.dst.words[3],
		.dst = p->tuple.src.words[3],
	};

	ip.checksum = ~fold((__u32)bpf_csum_diff(NULL, 0, (__be32 *)&ip, sizeof(ip), 0));
	return !bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0);
}

INLINE bool reverse_ipv6(struct __sk_buff *skb, const struct packet *p, __u32 length)
{
	struct ipv6_header ip = {
		bpf_htonl(6 << 28), bpf_htons(length), PROTO_UDP, REPLY_TTL, p->tuple.dst, p->tuple.src,
	};

	return !bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0);
}

// reverse_headers addresses the packet to its sender. Swapping addresses and ports changes no checksum. The new length
// changes the UDP checksum twice: in the UDP header and in the pseudo-header.
GLOBAL bool reverse_headers(struct __sk_buff *skb, const struct packet *p, __u32 length)
{
	__u8 macs[3 * ETH_ALEN];
	__be16 udp[3];
	__u64 growth;

	if (!p || bpf_skb_load_bytes(skb, 0, macs, 2 * ETH_ALEN))
		return false;
	__builtin_memcpy(macs + 2 * ETH_ALEN, macs, ETH_ALEN);
	udp[0] = bpf_htons(p->tuple.dport);
	udp[1] = bpf_htons(p->tuple.sport);
	udp[2] = bpf_htons(length);
	growth = change(bpf_htons(p->length), udp[2]);
	return !bpf_skb_store_bytes(skb, 0, macs + ETH_ALEN, 2 * ETH_ALEN, 0) &&
	       (p->ipv6 ? reverse_ipv6(skb, p, length) : reverse_ipv4(skb, p, length)) &&
	       !bpf_skb_store_bytes(skb, p->l4, udp, sizeof(udp), 0) && !fix_checksum(skb, p, growth, 0) &&
	       !fix_checksum(skb, p, growth, BPF_F_PSEUDO_HDR);
}

// answer_query answers a pod's packet for a DNS frontend at ingress, or returns NEXT with the packet unchanged.
// answered_at is when a server last replied on the packet's flow, or zero.
GLOBAL enum action answer_query(struct __sk_buff *skb, const struct packet *p, __u32 answered_at)
{
	const __u16 pod_link = LINK_POD | LINK_ETHERNET, plain_peer = LINK_PEER | LINK_PLAIN_EGRESS;
	__u32 length;

	if (!p || p->tuple.protocol != PROTO_UDP || (p->link_flags & pod_link) != pod_link)
		return NEXT;
	if (!is_plain(p) || p->ttl <= 1 || skb->gso_size || !find_answer(skb, p, answered_at))
		return NEXT;
	finish_records();
	length = write_reply(skb, p);
	if (!length || !reverse_headers(skb, p, length))
		return drop_unedited();
	COUNT(dns_hits, 1);
	if ((p->link_flags & plain_peer) == plain_peer) {
		bpf_skb_change_type(skb, PACKET_HOST);
		return bpf_redirect_peer(skb->ifindex, 0);
	}
	set_note(skb, NOTE_LEAVES);
	return bpf_redirect(skb->ifindex, 0);
}
