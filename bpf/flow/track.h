// Tracking a flow's state from its packets: sequence numbers, windows, options and activity. The inline functions make
// no calls, so they may run under the flow's lock.
#pragma once

#include "../packet/options.h"
#include "flow.h"

INLINE void note_syn(struct stream *stream, const struct packet *p)
{
	if (stream->flags & STREAM_SYN && stream->isn == p->seq)
		return;
	*stream = (struct stream){.flags = STREAM_SYN, .window = p->window};
	stream->isn = p->seq;
	// Data in a SYN may be ignored, and is counted when it is acknowledged or sent again.
	stream->end = p->seq + 1;
}

INLINE void note_ack(struct stream *stream, const struct packet *p)
{
	if (!(p->flags & TCP_ACK) || (stream->flags & STREAM_ACKS && after(stream->acked, p->ack)))
		return;
	// A sender that acknowledges new data is alive, so an earlier reset in its name was not its own.
	if (p->ack != stream->acked)
		stream->flags &= ~STREAM_RESET;
	stream->flags |= STREAM_ACKS;
	stream->acked = p->ack;
	stream->window = p->window;
	stream->past_syn = !(p->flags & TCP_SYN);
}

// No window is larger, so a segment that ends further ahead is an old one.
#define LARGEST_WINDOW (1U << 30)

INLINE void note_data(struct stream *stream, const struct packet *p)
{
	__u32 end = segment_end(p), ahead = end - stream->end;

	if (p->shape != SHAPE_WHOLE)
		stream->flags |= STREAM_FRAGMENTED;
	if (p->flags & TCP_SYN || end == p->seq || ahead > LARGEST_WINDOW)
		return;
	if (ahead)
		stream->flags &= ~STREAM_RESET;
	stream->end = end;
	if (p->flags & TCP_FIN)
		stream->flags |= STREAM_FIN;
}

// receiver_for returns the stream of whoever receives a side's segments: the other peer, or the relay's socket.
INLINE const struct stream *receiver_for(const struct flow *flow, bool side)
{
	return is_spliced(flow) ? &flow->sides[side].relay : &flow->sides[!side].peer;
}

// The window checks allow this margin for bytes that a stream does not count: data in a SYN or in IP fragments.
#define SLACK 65536

// could_be_accepted reports whether a peer's segment begins within the receiver's window, and
// acknowledges only what has been sent. Whoever forges a segment must guess as much.
INLINE bool could_be_accepted(const struct flow *flow, const struct packet *p, bool side)
{
	const struct stream *receiver = receiver_for(flow, side);
	__u32 start = receiver->flags & STREAM_ACKS ? receiver->acked : flow->sides[side].peer.end;
	__u32 window = (__u32)receiver->window << (receiver->past_syn ? scale_of(flow, !side) : 0);

	return !after(p->seq, start + window + SLACK) && !(p->flags & TCP_ACK && after(p->ack, receiver->end + SLACK));
}

// is_true_reset reports whether the receiver could accept a peer's reset. Any other reset is still forwarded, but does
// not close the record, so a blindly forged one cannot end the flow.
INLINE bool is_true_reset(const struct flow *flow, const struct packet *p, bool side)
{
	const struct stream *peer = &flow->sides[side].peer;
	const struct stream *receiver = receiver_for(flow, side);
	__u32 unacked = peer->end - receiver->acked;

	if (!(peer->flags & STREAM_SYN))
		return p->flags & TCP_ACK && p->ack == receiver->isn + 1;
	if (!(receiver->flags & STREAM_ACKS) || unacked > LARGEST_WINDOW)
		unacked = 0;
	return peer->end - p->seq <= unacked + 1;
}

// note_segment records a peer's segment.
INLINE void note_segment(struct flow *flow, const struct packet *p, bool side)
{
	struct stream *peer = &flow->sides[side].peer;

	if (p->flags & TCP_RST) {
		if (is_true_reset(flow, p, side))
			peer->flags |= STREAM_RESET;
		return;
	}
	if (p->flags & TCP_SYN) {
		// A stray SYN must not change the numbers of a connection that is under way.
		if (flow->sides[CLIENT].peer.flags & STREAM_ACKS && peer->flags & STREAM_SYN)
			return;
		note_syn(peer, p);
	} else {
		peer->astray = !could_be_accepted(flow, p, side);
		// Ignore a segment that is out of the window, unless the other peer's latest one was too. Then it is
		// the record that is out of date, as after a map migration, and it must catch up.
		if (peer->astray && (is_spliced(flow) || !flow->sides[!side].peer.astray))
			return;
	}
	note_ack(peer, p);
	note_data(peer, p);
}

// note_options records what the relay needs to know of a segment's options.
INLINE void note_options(struct stream *stream, const struct packet *p, const struct options *o)
{
	const __u16 default_mss = p->ipv6 ? 1220 : 536;

	if (p->flags & TCP_SYN && p->seq == stream->isn && !stream->mss) {
		stream->mss = o->mss ?: default_mss;
		stream->scale = o->scale;
		stream->timestamp = o->timestamp;
		stream->flags |= (o->scales ? STREAM_SCALES : 0) | (o->sack_permitted ? STREAM_SACK : 0) |
				 (o->timestamp_at ? STREAM_TIMESTAMPS : 0);
	} else if (o->timestamp_at && after(o->timestamp, stream->timestamp)) {
		stream->timestamp = o->timestamp;
	}
}

// note_syn_options is for a SYN or SYN-ACK that Go does not see. The windows' scales are in its options.
GLOBAL enum nothing note_syn_options(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	struct options o;

	if (!p || !flow)
		return DONE;
	read_options(skb, p, &o);
	note_options(p->place.from == CLIENT ? &flow->sides[CLIENT].peer : &flow->sides[ENDPOINT].peer, p, &o);
	return DONE;
}

// note_chunk follows an SCTP association. It ends only with a packet that has one of its two verification tags.
INLINE void note_chunk(const struct packet *p, struct flow *flow)
{
	__u32 *client = &flow->sides[CLIENT].peer.isn, *endpoint = &flow->sides[ENDPOINT].peer.isn;
	__u32 *own = p->place.from == CLIENT ? client : endpoint;

	if (!*own)
		*own = p->seq;
	if ((p->flags == SCTP_ABORT || p->flags == SCTP_SHUTDOWN_COMPLETE) && p->seq &&
	    (p->seq == *client || p->seq == *endpoint))
		flow->ended = true;
}

// note_activity keeps the flow alive and counts the packet.
INLINE void note_activity(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	__u32 size = skb->len - p->outer_l3;

	if (is_error(p))
		return;
	COUNT(bytes[flow->carrier % CARRIERS], size);
	if (meters_always && has_transport_header(p))
		meter_at(flow->target.port_id, offsetof(struct meter, payload), payload_size(p));
	if (p->place.from == CLIENT) {
		flow->sides[CLIENT].seen = lately().time;
		flow->sides[CLIENT].bytes += size;
	} else {
		flow->sides[ENDPOINT].seen = lately().time;
		flow->sides[ENDPOINT].bytes += size;
		ENSURE(flow->answered, true);
		ENSURE(flow->waiting_since, 0);
		ENSURE(flow->keepalives, 0);
	}
	if (p->tuple.protocol == PROTO_SCTP)
		note_chunk(p, flow);
}
