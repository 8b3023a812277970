// TCP options.
#pragma once

#include "rewrite.h"

#define OPTION_END 0
#define OPTION_NOP 1
#define OPTION_MSS 2
#define OPTION_SCALE 3
#define OPTION_SACK_PERMITTED 4
#define OPTION_TIMESTAMPS 8
#define OPTION_MD5 19
#define OPTION_AUTHENTICATION 29
#define OPTION_MULTIPATH 30

#define TIMESTAMPS_SIZE 10
#define MOST_OPTION_BYTES 40
#define LARGEST_SCALE 14

// Most segments have timestamps alone, laid out as RFC 7323 suggests.
#define USUAL_OPTIONS (OPTION_NOP << 24 | OPTION_NOP << 16 | OPTION_TIMESTAMPS << 8 | TIMESTAMPS_SIZE)

struct usual_segment {
	struct tcp_header header;
	__be32 options, timestamp, echo;
};

struct options {
	__u32 timestamp, echo;
	__u16 mss;
	__u8 scale;
	// The offset of the timestamp in the TCP header, or zero if there is none.
	__u8 timestamp_at;
	bool scales, sack_permitted;
	// The segment has MD5, TCP-AO or MPTCP. Each ties the connection to its two peers, so it cannot be relayed.
	bool end_to_end;
	// The offset of the next option to read.
	__u8 next;
};

// load_number reads four bytes in network order. It uses direct packet access if they are in the skb's linear data, as
// they nearly always are, and a helper otherwise.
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
GLOBAL bool read_option(struct __sk_buff *skb, const struct packet *p, struct options *o)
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
		o->timestamp_at = at + 2;
		o->timestamp = load_number(skb, p->l4 + at + 2);
		o->echo = load_number(skb, p->l4 + at + 6);
	} else if (kind == OPTION_MSS && size == 4) {
		o->mss = load_number(skb, p->l4 + at);
	} else if (kind == OPTION_SCALE && size == 3) {
		o->scales = true;
		o->scale = MIN(load_number(skb, p->l4 + at - 1) & 0xff, LARGEST_SCALE);
	} else if (kind == OPTION_SACK_PERMITTED && size == 2) {
		o->sack_permitted = true;
	} else if (kind == OPTION_MD5 || kind == OPTION_AUTHENTICATION || kind == OPTION_MULTIPATH) {
		o->end_to_end = true;
	}
	o->next += size;
	return o->next < p->tcp_length;
}

// read_linux_syn takes the options in the order that Linux gives them in a SYN or a SYN-ACK:
// MSS, SACK permitted, timestamps, padding and scale. It reports whether they were those.
GLOBAL bool read_linux_syn(struct __sk_buff *skb, const struct packet *p, struct options *o)
{
	__u8 b[20];

	if (!p || !o || p->tcp_length != sizeof(struct tcp_header) + sizeof(b) ||
	    bpf_skb_load_bytes(skb, p->l4 + sizeof(struct tcp_header), b, sizeof(b)))
		return false;
	if (b[0] != OPTION_MSS || b[1] != 4 || b[4] != OPTION_SACK_PERMITTED || b[5] != 2 ||
	    b[6] != OPTION_TIMESTAMPS || b[7] != TIMESTAMPS_SIZE || b[16] != OPTION_NOP || b[17] != OPTION_SCALE ||
	    b[18] != 3)
		return false;
	o->mss = b[2] << 8 | b[3];
	o->timestamp_at = sizeof(struct tcp_header) + 8;
	o->timestamp = b[8] << 24 | b[9] << 16 | b[10] << 8 | b[11];
	o->echo = b[12] << 24 | b[13] << 16 | b[14] << 8 | b[15];
	o->scale = MIN(b[19], LARGEST_SCALE);
	o->scales = o->sack_permitted = true;
	return true;
}

INLINE void read_options(struct __sk_buff *skb, const struct packet *p, struct options *o)
{
	const __u32 first = p->l4 + sizeof(struct tcp_header);

	*o = (struct options){.next = sizeof(struct tcp_header)};
	if (p->tcp_length == sizeof(struct usual_segment) && load_number(skb, first) == USUAL_OPTIONS) {
		o->timestamp_at = offsetof(struct usual_segment, timestamp);
		o->timestamp = load_number(skb, first + 4);
		o->echo = load_number(skb, first + 8);
		return;
	}
	if (p->flags & TCP_SYN && read_linux_syn(skb, p, o))
		return;
	for (int i = 0; i < MOST_OPTION_BYTES && read_option(skb, p, o); i++)
		;
}

// set_timestamps replaces the two values of the option, if the segment has it.
INLINE bool set_timestamps(struct __sk_buff *skb, const struct packet *p, const struct options *o, __u32 timestamp,
			   __u32 echo)
{
	if (!o->timestamp_at)
		return true;
	return edit32(skb, p, o->timestamp_at, o->timestamp, timestamp) &&
	       edit32(skb, p, o->timestamp_at + sizeof(timestamp), o->echo, echo);
}

// decline_ecn takes the request for ECN out of a SYN. The relay's sockets are made
// by TCP repair, which cannot turn ECN on, so the peers must not agree on it.
INLINE bool decline_ecn(struct __sk_buff *skb, const struct packet *p)
{
	const __u16 ecn_flags = 0x01c0;
	const __u32 at = offsetof(struct tcp_header, length);
	__u16 word = load_number(skb, p->l4 + at) >> 16;

	return edit16(skb, p, at, word, word & ~ecn_flags);
}
