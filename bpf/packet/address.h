// Addresses of either family, and pairs of them.
#pragma once

#include "../base.h"

// An IPv4 address is held in its IPv4-mapped form.
union address {
	__u8 bytes[16];
	__be32 words[4];
};

// Ports are in host byte order everywhere but in packets.
struct endpoint {
	union address address;
	__u16 port;
	__u16 unused;
};

struct tuple {
	union address src, dst;
	__u16 sport, dport;
	__u8 protocol;
	__u8 unused[3];
} __attribute__((aligned(8)));

#define MAPPED_PREFIX bpf_htonl(0xffff)

INLINE void set_ipv4(union address *address, __be32 ipv4)
{
	*address = (union address){.words = {0, 0, MAPPED_PREFIX, ipv4}};
}

INLINE bool is_ipv6(const union address *a)
{
	return (a->words[0] | a->words[1] | (a->words[2] ^ MAPPED_PREFIX)) != 0;
}

INLINE bool same_address(const union address *a, const union address *b)
{
	return ((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1]) | (a->words[2] ^ b->words[2]) |
		(a->words[3] ^ b->words[3])) == 0;
}

INLINE bool is_loopback(const union address *a)
{
	if (!is_ipv6(a))
		return a->bytes[12] == 127;
	return (a->words[0] | a->words[1] | a->words[2] | (a->words[3] ^ bpf_htonl(1))) == 0;
}

INLINE bool same_endpoint(const struct endpoint *a, const struct endpoint *b)
{
	return a->port == b->port && same_address(&a->address, &b->address);
}

// ends_match compares two tuples' ends crosswise or straight, eight bytes at a time.
INLINE bool ends_match(const struct tuple *a, const struct tuple *b, const bool crosswise)
{
	const __u64 *x = (const __u64 *)a, *y = (const __u64 *)b;
	const int src = crosswise ? 2 : 0, dst = 2 - src;

	if (a->sport != (crosswise ? b->dport : b->sport) || a->dport != (crosswise ? b->sport : b->dport))
		return false;
	return ((x[0] ^ y[src]) | (x[1] ^ y[src + 1]) | (x[2] ^ y[dst]) | (x[3] ^ y[dst + 1])) == 0;
}

INLINE bool same_tuple(const struct tuple *a, const struct tuple *b)
{
	return ends_match(a, b, false);
}

INLINE bool is_reverse_of(const struct tuple *a, const struct tuple *b)
{
	return ends_match(a, b, true);
}

// orient copies a tuple, turned round if reversed is set. The two may not overlap.
INLINE void orient(struct tuple *to, const struct tuple *from, bool reversed)
{
	*to = *from;
	if (reversed) {
		to->src = from->dst;
		to->dst = from->src;
		to->sport = from->dport;
		to->dport = from->sport;
	}
}

// socket_tuple fills in the kernel's form of a tuple, and returns its size.
INLINE __u32 socket_tuple(struct bpf_sock_tuple *to, const struct tuple *from, bool reversed)
{
	const union address *src = reversed ? &from->dst : &from->src;
	const union address *dst = reversed ? &from->src : &from->dst;
	__be16 sport = bpf_htons(reversed ? from->dport : from->sport);
	__be16 dport = bpf_htons(reversed ? from->sport : from->dport);

	if (is_ipv6(src)) {
		__builtin_memcpy(to->ipv6.saddr, src, sizeof(*src));
		__builtin_memcpy(to->ipv6.daddr, dst, sizeof(*dst));
		to->ipv6.sport = sport;
		to->ipv6.dport = dport;
		return sizeof(to->ipv6);
	}
	to->ipv4.saddr = src->words[3];
	to->ipv4.daddr = dst->words[3];
	to->ipv4.sport = sport;
	to->ipv4.dport = dport;
	return sizeof(to->ipv4);
}
