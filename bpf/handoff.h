// Hand-off: the moment at which a relayed TCP connection moves to the kernel, and
// the translation of its numbers afterwards.
//
// Every segment into or out of the relay's two sockets is recorded under the
// flow's lock. The switch happens under that lock too, once each peer has
// acknowledged all that the other has sent. So no byte can be inside the relay
// then, or on its way to it.
#pragma once

#include "track.h"

enum outcome {
	OUTCOME_WAITING,
	OUTCOME_TAKEN,
	OUTCOME_LOCALHOST,
	OUTCOME_HANDSHAKE,
	OUTCOME_MSS,
	OUTCOME_OPTIONS,
	OUTCOME_CLOSING,
};

// agreed returns the flags that both speakers on one side's leg have.
INLINE __u8 agreed(const struct flow *flow, bool side)
{
	return flow->sides[side].peer.flags & flow->sides[side].relay.flags;
}

INLINE __u8 any_stream(const struct flow *flow)
{
	return flow->sides[CLIENT].peer.flags | flow->sides[ENDPOINT].peer.flags | flow->sides[CLIENT].relay.flags |
	       flow->sides[ENDPOINT].relay.flags;
}

// obstacle returns what keeps the connection in the relay for good, or OUTCOME_WAITING.
INLINE enum outcome obstacle(const struct flow *flow)
{
	__u8 outer = agreed(flow, CLIENT), middle = agreed(flow, ENDPOINT);

	if (!(outer & middle & STREAM_SYN) || any_stream(flow) & STREAM_MUDDLED)
		return OUTCOME_HANDSHAKE;
	if ((outer ^ middle) & (STREAM_SACK | STREAM_TIMESTAMPS))
		return OUTCOME_OPTIONS;
	if (flow->sides[CLIENT].relay.mss > flow->sides[ENDPOINT].peer.mss ||
	    flow->sides[ENDPOINT].relay.mss > flow->sides[CLIENT].peer.mss)
		return OUTCOME_MSS;
	if (any_stream(flow) & STREAM_RESET || both_finished(flow))
		return OUTCOME_CLOSING;
	return OUTCOME_WAITING;
}

// try_switch hands the connection off if it has been offered and the relay is empty.
INLINE bool try_switch(struct flow *flow)
{
	if (!flow->offered || undelivered(flow, CLIENT) | undelivered(flow, ENDPOINT))
		return false;
	// The endpoint must have seen its handshake end, and the senders must not run
	// into a closed window that they have not heard of.
	if (!(flow->sides[ENDPOINT].relay.flags & STREAM_ACKS) || !flow->sides[CLIENT].peer.window ||
	    !flow->sides[ENDPOINT].peer.window)
		return false;
	if (any_stream(flow) & (STREAM_RESET | STREAM_MUDDLED) || both_finished(flow))
		return false;
	flow->carrier = CARRIER_HANDOFF;
	return true;
}

// is_held reports whether the side is to be shown a closed window.
INLINE bool is_held(const struct flow *flow, bool side)
{
	bool first = flow->endpoint_first;

	if (!flow->drain[side] || flow->carrier != CARRIER_RELAY)
		return false;
	return !flow->drain[!side] || side == first || !undelivered(flow, !side);
}

// scale_of returns the shift of the windows that one speaker on a side's leg sends.
INLINE __u8 scale_of(const struct flow *flow, const struct stream *speaker, bool side)
{
	return agreed(flow, side) & STREAM_SCALES ? speaker->scale & 0xf : 0;
}

INLINE bool peer_speaks_on(struct flow_entry *entry, const struct packet *p, const struct options *o, bool side)
{
	struct flow *flow = &entry->flow;
	bool relayed, switched = false;

	bpf_spin_lock(&entry->lock);
	relayed = flow->carrier == CARRIER_RELAY;
	if (relayed && flow->offered && (p->flags & (TCP_SYN | TCP_ACK | TCP_RST | TCP_FIN)) == TCP_ACK) {
		// The acknowledgement in hand counts, and its data can be the first to cross.
		note_ack(&flow->sides[side].peer, p);
		switched = try_switch(flow);
	}
	if (relayed && !switched) {
		note_segment(flow, p, side);
		note_options(&flow->sides[side].peer, p, o);
	}
	bpf_spin_unlock(&entry->lock);
	if (switched)
		COUNT(flows[CARRIER_HANDOFF], 1);
	return relayed && !switched;
}

// learn_mss makes later clients of the Service send segments that this endpoint takes.
INLINE void learn_mss(const struct flow *flow, __u16 mss)
{
	const __u16 smallest = 536;
	struct service *service = find_service(flow->port_id);

	if (service && mss >= smallest && (!service->mss || mss < service->mss))
		service->mss = mss;
}

// peer_speaks records a peer's segment of a relayed connection. It reports
// whether the segment is still for the relay.
GLOBAL int peer_speaks(struct __sk_buff *skb, const struct packet *p)
{
	struct flow_entry *entry = p ? entry_at(p->place.slot) : NULL;
	struct options o;

	if (!p || !entry)
		return true;
	read_options(skb, p, &o);
	if (p->place.from == CLIENT) {
		if (p->flags & TCP_SYN)
			decline_ecn(skb, p);
		return peer_speaks_on(entry, p, &o, CLIENT);
	}
	if (p->flags & TCP_SYN)
		learn_mss(&entry->flow, o.mss);
	return peer_speaks_on(entry, p, &o, ENDPOINT);
}

// shape_handshake makes the relay promise each peer no more than the other can keep.
GLOBAL int shape_handshake(struct __sk_buff *skb, const struct packet *p, struct flow *flow, struct options *o)
{
	__u8 outer;

	if (!p || !flow || !o)
		return -1;
	if (clamp_mss(skb, p, o, flow->sides[CLIENT].peer.mss))
		return -1;
	if (p->place.from == ENDPOINT) {
		flow->answered = true;
		return clamp_mss(skb, p, o, flow->mss_limit);
	}
	outer = agreed(flow, CLIENT);
	if (!(outer & STREAM_TIMESTAMPS)) {
		erase_option(skb, p, o->timestamps_at, TIMESTAMPS_SIZE);
		o->timestamps_at = 0;
	}
	if (!(outer & STREAM_SACK)) {
		erase_option(skb, p, o->sack_permitted_at, 2);
		o->sack_permitted_at = 0;
	}
	return decline_ecn(skb, p);
}

// What a segment's numbers gain as it crosses.
struct offsets {
	__u32 seq, ack, timestamp, echo;
	__u8 scale_in, scale_out;
};

INLINE __u32 timestamp_offset(const struct flow *flow, bool side)
{
	return flow->sides[!side].relay.timestamp - flow->sides[side].peer.timestamp;
}

INLINE struct offsets offsets_for(const struct flow *flow, bool side)
{
	return (struct offsets){
		.seq = seq_offset(flow, side),
		.ack = -seq_offset(flow, !side),
		.timestamp = timestamp_offset(flow, side),
		.echo = -timestamp_offset(flow, !side),
		.scale_in = scale_of(flow, &flow->sides[side].peer, side),
		.scale_out = scale_of(flow, &flow->sides[!side].relay, !side),
	};
}

// rescale rounds down, but never closes a window: no update would open it again.
INLINE __u16 rescale(__u32 window, const struct offsets *by)
{
	__u32 scaled = window << by->scale_in >> by->scale_out;

	return scaled ? MIN(scaled, 0xffff) : window != 0;
}

// is_crafted reports whether the daemon made the packet by hand. The socket's type
// would not tell: the kernel sends its own IPv4 resets from a raw socket too.
INLINE bool is_crafted(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;

	sk = sk ? bpf_sk_fullsock(sk) : NULL;
	return sk && sk->protocol == PROTO_RAW;
}

// last_words lets one thing out of a socket after the switch: the acknowledgement
// that it owed its peer, until a segment from the other peer has said the same.
INLINE bool last_words(struct __sk_buff *skb, const struct packet *p, const struct flow *flow, const struct options *o,
		       bool side)
{
	struct offsets by = offsets_for(flow, !side);

	// What the peer sends from now on must fit the other peer's window.
	if (edit16(skb, p, offsetof(struct tcp_header, window), p->window,
		   rescale(flow->sides[!side].peer.window, &by)))
		return false;
	if (is_crafted(skb))
		return true;
	if (flow->crossed[side] || p->flags & TCP_RST || segment_end(p) != p->seq)
		return false;
	// A later timestamp would make the peer discard the segments that follow.
	return !o->timestamps_at ||
	       !shift32(skb, p, o->timestamps_at + 2, flow->sides[side].relay.timestamp - o->timestamp);
}

INLINE bool relay_speaks_to(struct __sk_buff *skb, const struct packet *p, struct flow_entry *entry,
			    const struct options *o, bool side)
{
	struct flow *flow = &entry->flow;
	struct stream *relay = &flow->sides[side].relay;
	__u32 window = p->window;
	bool relayed;

	bpf_spin_lock(&entry->lock);
	relayed = flow->carrier == CARRIER_RELAY;
	if (relayed && p->flags & TCP_RST) {
		relay->flags |= STREAM_RESET;
	} else if (relayed) {
		if (p->flags & TCP_SYN)
			note_syn(relay, p);
		note_ack(relay, p);
		note_data(relay, p);
		note_options(relay, p, o);
		if (is_held(flow, side)) {
			// The peer may send again what it has sent before, and nothing new.
			window = (flow->sides[side].peer.end - p->ack) >> scale_of(flow, relay, side);
			flow->clamped[side] = true;
		}
	}
	bpf_spin_unlock(&entry->lock);
	if (!relayed)
		return last_words(skb, p, flow, o, side);
	return window >= p->window || !edit16(skb, p, offsetof(struct tcp_header, window), p->window, window);
}

// relay_speaks records a segment from one of the relay's sockets, and reports
// whether it may leave.
GLOBAL int relay_speaks(struct __sk_buff *skb, const struct packet *p)
{
	struct flow_entry *entry = p ? entry_at(p->place.slot) : NULL;
	struct options o;

	if (!p || !entry)
		return true;
	read_options(skb, p, &o);
	if (p->flags & TCP_SYN && shape_handshake(skb, p, &entry->flow, &o))
		return false;
	if (p->place.from == CLIENT)
		return relay_speaks_to(skb, p, entry, &o, ENDPOINT);
	if (p->flags & TCP_RST && !(entry->flow.sides[ENDPOINT].peer.flags & STREAM_SYN) &&
	    !(entry->flow.sides[CLIENT].relay.flags & STREAM_RESET))
		report_failure(&entry->flow.legs[OUTER], entry->flow.port_id, REASON_RELAY_FAILED);
	return relay_speaks_to(skb, p, entry, &o, CLIENT);
}

INLINE int renumber_options(struct __sk_buff *skb, const struct packet *p, const struct offsets *by)
{
	struct options o;

	read_options(skb, p, &o);
	if (o.timestamps_at) {
		__be32 old[2] = {bpf_htonl(o.timestamp), bpf_htonl(o.echo)};
		// An echo of zero means that there is none.
		__be32 new[2] = {bpf_htonl(o.timestamp + by->timestamp), o.echo ? bpf_htonl(o.echo + by->echo) : 0};
		__u64 sum = (change(old[0], new[0]) + change(old[1], new[1])) << 8 * (o.timestamps_at & 1);

		if (bpf_skb_store_bytes(skb, p->l4 + o.timestamps_at + 2, new, sizeof(new), 0) ||
		    fix_checksum(skb, p, sum, 0))
			return -1;
	}
	for (__u32 i = 0; i < o.sack_edges && i < MOST_SACK_EDGES; i++)
		if (shift32(skb, p, o.sack_at + 2 + sizeof(__u32) * i, by->ack))
			return -1;
	return 0;
}

// renumber makes a packet of one leg of a handed-off connection fit the other.
GLOBAL int renumber(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	struct offsets by;
	__be32 numbers[2];
	__u64 sum;

	if (!p || !flow)
		return -1;
	by = p->place.from == CLIENT ? offsets_for(flow, CLIENT) : offsets_for(flow, ENDPOINT);
	// The number that an error quotes is the other side's, as an acknowledgement is.
	if (is_error(p))
		return shift32(skb, p, offsetof(struct tcp_header, seq), by.ack);
	if (!is_segment(p))
		return 0;
	numbers[0] = bpf_htonl(p->seq + by.seq);
	numbers[1] = bpf_htonl(p->flags & TCP_ACK ? p->ack + by.ack : p->ack);
	sum = change(bpf_htonl(p->seq), numbers[0]) + change(bpf_htonl(p->ack), numbers[1]);
	if (bpf_skb_store_bytes(skb, p->l4 + offsetof(struct tcp_header, seq), numbers, sizeof(numbers), 0) ||
	    fix_checksum(skb, p, sum, 0) ||
	    edit16(skb, p, offsetof(struct tcp_header, window), p->window, rescale(p->window, &by)))
		return -1;
	return p->tcp_length > sizeof(struct tcp_header) ? renumber_options(skb, p, &by) : 0;
}
