// Making room in a connection's sequence numbers for a PROXY header.
//
// The client's SYN reaches the endpoint with its number lowered by the header's size. Once the relay's
// socket has sent the header, the endpoint counts the client's bytes just as the client does. So only the
// handshake needs editing, and the connection can be handed off like any other.
//
// This also fails safe. Should the relay not send the header, the endpoint waits for the missing bytes,
// and never takes the client's first bytes for a header.
#pragma once

#include "../flow/flow.h"
#include "../packet/rewrite.h"

// A localhost NodePort needs no lowering, because Go reaches its endpoint over a separate connection from the node.
INLINE bool needs_lowering(const struct packet *p, const struct flow *flow)
{
	return flow->target.proxy_version && p->place.from == CLIENT && is_syn(p) && flow->target.number &&
	       !flow->dials_from_node;
}

// lower_syn edits a client's SYN that is about to go on to the endpoint. It reports whether the packet may go on.
GLOBAL bool lower_syn(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	if (!p || !flow || !flow->target.proxy_size)
		return false;
	return edit32(skb, p, offsetof(struct tcp_header, seq), p->seq, p->seq - flow->target.proxy_size);
}

// raise_quoted_seq edits the SYN that an ICMP error quotes, or the client would take the error for a forgery.
INLINE bool raise_quoted_seq(struct __sk_buff *skb, const struct packet *p, __u32 isn)
{
	const __u32 checksum_at = p->l3 - sizeof(struct icmp_header) + offsetof(struct icmp_header, checksum);
	__be32 seq = bpf_htonl(isn);

	return !bpf_skb_store_bytes(skb, p->l4 + offsetof(struct tcp_header, seq), &seq, sizeof(seq), 0) &&
	       !bpf_l4_csum_replace(skb, checksum_at, bpf_htonl(p->seq), seq, sizeof(seq));
}

// raise_answer edits a SYN-ACK, reset or ICMP error that answers the lowered SYN, so that it matches the client's real
// sequence number. It reports whether the packet may go on.
GLOBAL bool raise_answer(struct __sk_buff *skb, struct packet *p, const struct flow *flow)
{
	__u32 isn, lowered;

	if (!p || !flow)
		return false;
	isn = flow->sides[CLIENT].peer.isn;
	lowered = isn - flow->target.proxy_size;
	// Edit nothing after the hand-off: a stream whose sequence numbers have wrapped could match by chance.
	if (flow->carrier != CARRIER_RELAY)
		return true;
	if (p->shape == SHAPE_ERROR && p->seq == lowered) {
		if (!raise_quoted_seq(skb, p, isn))
			return false;
		p->seq = isn;
	} else if (is_segment(p) && p->flags & (TCP_SYN | TCP_RST) && p->flags & TCP_ACK && p->ack == lowered + 1) {
		if (!edit32(skb, p, offsetof(struct tcp_header, ack), p->ack, isn + 1))
			return false;
		p->ack = isn + 1;
	}
	return true;
}
