// Headers, and what the hooks know of the packet in hand.
#pragma once

#include "address.h"

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

#define SCTP_INIT 1
#define SCTP_ABORT 6
#define SCTP_SHUTDOWN_COMPLETE 14

struct ipv4_header {
	__u8 version_length, tos;
	__be16 length, id, fragment;
	__u8 ttl, protocol;
	__be16 checksum;
	__be32 src, dst;
};

struct ipv6_header {
	__be32 version_class_label;
	__be16 payload_length;
	__u8 protocol, ttl;
	union address src, dst;
};

struct tcp_header {
	__be16 sport, dport;
	__be32 seq, ack;
	__u8 length, flags;
	__be16 window, checksum, urgent;
};

struct icmp_header {
	__u8 type, code;
	__be16 checksum, unused[2];
};

#define UDP_HEADER_SIZE 8
#define UDP_LENGTH_OFFSET 4
#define UDP_CHECKSUM_OFFSET 6
#define SCTP_HEADER_SIZE 12
#define ECN_BITS 0x03

enum shape {
	SHAPE_WHOLE,
	SHAPE_FIRST_FRAGMENT,
	SHAPE_LATER_FRAGMENT,
	SHAPE_PING,
	// An ICMP error gets the reversed tuple of the packet that it quotes, so it is looked up as a reply to that.
	SHAPE_ERROR,
	SHAPE_TOO_BIG,
};

enum side { CLIENT, ENDPOINT };

// Where a packet stands in its flow, once that has been looked up.
struct place {
	__u32 slot;
	__u8 leg;
	// The side that sent the packet, or in whose name it was sent: CLIENT or ENDPOINT.
	__u8 from;
};

struct packet {
	struct tuple tuple;
	struct place place;
	// For SCTP, seq is the verification tag.
	__u32 seq, ack;
	// The bytes from l4 on.
	__u32 length;
	// Offsets of the headers. In an error, l3 and l4 are the quoted ones.
	__u16 outer_l3, l3, l4;
	__u16 window;
	// The flags of TCP, or the first chunk type of SCTP.
	__u8 flags;
	__u8 tcp_length, ttl, tos, shape;
	bool ipv6;
	// The hook: the flags of its link, and whether it is egress.
	bool egress;
	__u16 link_flags;
};

INLINE bool is_error(const struct packet *p)
{
	return p->shape >= SHAPE_ERROR;
}

INLINE bool is_fragment(const struct packet *p)
{
	return p->shape == SHAPE_FIRST_FRAGMENT || p->shape == SHAPE_LATER_FRAGMENT;
}

INLINE bool has_transport_header(const struct packet *p)
{
	return p->shape <= SHAPE_FIRST_FRAGMENT;
}

INLINE bool is_segment(const struct packet *p)
{
	return p->tuple.protocol == PROTO_TCP && has_transport_header(p);
}

INLINE bool is_syn(const struct packet *p)
{
	return is_segment(p) && (p->flags & (TCP_SYN | TCP_ACK | TCP_RST | TCP_FIN)) == TCP_SYN;
}

INLINE bool is_syn_ack(const struct packet *p)
{
	return is_segment(p) && (p->flags & (TCP_SYN | TCP_ACK | TCP_RST | TCP_FIN)) == (TCP_SYN | TCP_ACK);
}

// is_plain reports whether the packet is whole, with no IP options or extension headers.
INLINE bool is_plain(const struct packet *p)
{
	__u32 size = p->ipv6 ? sizeof(struct ipv6_header) : sizeof(struct ipv4_header);

	return p->shape == SHAPE_WHOLE && p->l4 - p->l3 == size;
}

// may_open reports whether the packet can be a flow's first.
INLINE bool may_open(const struct packet *p)
{
	if (!has_transport_header(p) || !p->tuple.dport)
		return false;
	if (p->tuple.protocol == PROTO_SCTP)
		return p->flags == SCTP_INIT;
	return p->tuple.protocol == PROTO_UDP || is_syn(p);
}

INLINE __u32 payload_size(const struct packet *p)
{
	if (p->tuple.protocol == PROTO_TCP)
		return p->length - p->tcp_length;
	return p->length - (p->tuple.protocol == PROTO_UDP ? UDP_HEADER_SIZE : SCTP_HEADER_SIZE);
}

// segment_end is one past the last sequence number that the segment uses.
INLINE __u32 segment_end(const struct packet *p)
{
	return p->seq + p->length - p->tcp_length + (p->flags & TCP_FIN) + (p->flags & TCP_SYN) / TCP_SYN;
}
