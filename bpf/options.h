// TCP options.
#pragma once

#include "rewrite.h"

#define OPTION_END 0
#define OPTION_NOP 1
#define OPTION_MSS 2
#define OPTION_SCALE 3
#define OPTION_SACK_PERMITTED 4
#define OPTION_SACK 5
#define OPTION_TIMESTAMPS 8

#define TIMESTAMPS_SIZE 10
#define MOST_OPTION_BYTES 40
#define MOST_SACK_EDGES 8
#define LARGEST_SCALE 14

// Most segments have timestamps alone, laid out as RFC 7323 suggests.
#define USUAL_OPTIONS (OPTION_NOP << 24 | OPTION_NOP << 16 | OPTION_TIMESTAMPS << 8 | TIMESTAMPS_SIZE)

struct usual_segment {
	struct tcp_header header;
	__be32 options, timestamp, echo;
};

// Each "at" is an option's offset in the TCP header, or zero if it is absent.
struct options {
	__u32 timestamp, echo;
	__u16 mss;
	__u8 scale, sack_edges;
	__u8 mss_at, scale_at, sack_permitted_at, sack_at, timestamps_at;
	__u8 next;
};

// load_number reads in place where it can, as it nearly always can.
INLINE __u32 load_number(struct __sk_buff *skb, __u64 offset)
{
	const __u16 furthest = 1024;
	const __be32 *in_place;
	__be32 value;

	barrier_var(offset);
	if (offset < furthest) {
		in_place = (void *)(long)skb->data + offset;
		if ((void *)(in_place + 1) <= (void *)(long)skb->data_end)
			return bpf_ntohl(*in_place);
	}
	return bpf_skb_load_bytes(skb, offset, &value, sizeof(value)) ? 0 : bpf_ntohl(value);
}

// read_option takes the option at o->next, and reports whether more may follow.
GLOBAL int read_option(struct __sk_buff *skb, const struct packet *p, struct options *o)
{
	__u8 at, kind, size;
	__u16 head;

	if (!p || !o)
		return false;
	at = o->next;
	if (at + sizeof(head) > p->tcp_length)
		return false;
	head = load_number(skb, p->l4 + at - 2);
	kind = head >> 8;
	size = head;
	if (kind == OPTION_NOP) {
		o->next += size == OPTION_NOP ? 2 : 1;
		return true;
	}
	if (kind == OPTION_END || size < sizeof(head) || at + size > p->tcp_length)
		return false;
	if (kind == OPTION_TIMESTAMPS && size == TIMESTAMPS_SIZE) {
		o->timestamps_at = at;
		o->timestamp = load_number(skb, p->l4 + at + 2);
		o->echo = load_number(skb, p->l4 + at + 6);
	} else if (kind == OPTION_SACK) {
		o->sack_at = at;
		o->sack_edges = (size - sizeof(head)) / sizeof(__u32);
	} else if (kind == OPTION_MSS && size == 4) {
		o->mss_at = at;
		o->mss = load_number(skb, p->l4 + at);
	} else if (kind == OPTION_SCALE && size == 3) {
		o->scale_at = at;
		o->scale = MIN(load_number(skb, p->l4 + at - 1) & 0xff, LARGEST_SCALE);
	} else if (kind == OPTION_SACK_PERMITTED && size == 2) {
		o->sack_permitted_at = at;
	}
	o->next += size;
	return o->next < p->tcp_length;
}

INLINE void read_options(struct __sk_buff *skb, const struct packet *p, struct options *o)
{
	const __u32 first = p->l4 + sizeof(struct tcp_header);

	*o = (struct options){.next = sizeof(struct tcp_header)};
	if (p->tcp_length == sizeof(struct usual_segment) && load_number(skb, first) == USUAL_OPTIONS) {
		o->timestamps_at = offsetof(struct usual_segment, timestamp) - 2;
		o->timestamp = load_number(skb, first + 4);
		o->echo = load_number(skb, first + 8);
		return;
	}
	for (int i = 0; i < MOST_OPTION_BYTES && read_option(skb, p, o); i++)
		;
}

// erase_option turns an option of an even size into padding.
GLOBAL int erase_option(struct __sk_buff *skb, const struct packet *p, __u32 at, __u32 size)
{
	if (!p || !at)
		return 0;
	for (__u32 i = 0; i < size && i < TIMESTAMPS_SIZE; i += 2)
		if (edit16(skb, p, at + i, load_number(skb, p->l4 + at + i - 2) & 0xffff, OPTION_NOP << 8 | OPTION_NOP))
			return -1;
	return 0;
}

INLINE int clamp_mss(struct __sk_buff *skb, const struct packet *p, struct options *o, __u16 limit)
{
	__u16 old = o->mss;

	if (!o->mss_at || !limit || old <= limit)
		return 0;
	o->mss = limit;
	return edit16(skb, p, o->mss_at + 2, old, limit);
}

// decline_ecn takes the request for ECN out of a SYN. One leg of a relayed
// connection cannot know whether the other will agree, and a hand-off needs both alike.
INLINE int decline_ecn(struct __sk_buff *skb, const struct packet *p)
{
	const __u16 ecn_flags = 0x01c0;
	const __u32 at = offsetof(struct tcp_header, length);
	__u16 word = load_number(skb, p->l4 + at) >> 16;

	return edit16(skb, p, at, word, word & ~ecn_flags);
}
