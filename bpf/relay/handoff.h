// A spliced TCP connection, and its hand-off to the kernel.
//
// Every segment into or out of the relay's two sockets is recorded under the flow's
// lock. The switch happens under that lock too, once each peer has acknowledged all
// that the other has sent. No byte can be inside the relay then, or on its way to it,
// so the detour simply ends.
#pragma once

#include "../flow/table.h"
#include "../flow/track.h"

enum outcome { OUTCOME_WAITING, OUTCOME_TAKEN, OUTCOME_LOCALHOST, OUTCOME_FRAGMENTED, OUTCOME_CLOSING };

// splice_side starts the record of a peer, and of the socket that speaks in its name.
INLINE void splice_side(struct flow *flow, bool side)
{
	struct stream *peer = &flow->sides[side].peer;

	// The window of a SYN is not scaled, and all later ones are.
	peer->window = peer->window >> scale_of(flow, side) ?: 1;
	peer->past_syn = true;
	// Count the SYN-ACK as acknowledged, although the client has not had it yet. If the client never answers, a
	// hand-off can then still happen, and frees the sockets.
	peer->acked = flow->sides[!side].peer.end;
	flow->sides[!side].relay = *peer;
	flow->sides[!side].relay.flags |= STREAM_ACKS;
	flow->sides[!side].relay.widest = peer->window;
	flow->sides[!side].relay.shown_wider = false;
}

// splice_flow starts the records of both sides. A PROXY header counts as bytes of the client's
// that are yet to be delivered, so no hand-off can come before it.
INLINE void splice_flow(struct flow *flow)
{
	struct half *endpoint = &flow->sides[ENDPOINT];

	splice_side(flow, CLIENT);
	splice_side(flow, ENDPOINT);
	endpoint->peer.acked -= flow->target.proxy_size;
	endpoint->relay.end -= flow->target.proxy_size;
	flow->stage = STAGE_SPLICED;
}

// obstacle returns what keeps the connection in the relay for good, or OUTCOME_WAITING.
INLINE enum outcome obstacle(const struct flow *flow)
{
	__u8 flags = flow->sides[CLIENT].peer.flags | flow->sides[ENDPOINT].peer.flags |
		     flow->sides[CLIENT].relay.flags | flow->sides[ENDPOINT].relay.flags;

	if (flags & STREAM_FRAGMENTED)
		return OUTCOME_FRAGMENTED;
	return flags & STREAM_RESET || both_finished(flow) ? OUTCOME_CLOSING : OUTCOME_WAITING;
}

// limit_window returns the window that the relay may advertise in a peer's name. After a hand-off, the other peer goes
// by that window until it hears from this one. A conntrack on the way, such as that of the endpoint's node, has seen
// only this peer's own windows. If more than the widest of them is in flight, it ignores this peer's segments, finds
// their acknowledgements invalid, and may stall the connection for good.
INLINE __u32 limit_window(struct stream *socket, const struct stream *peer, __u32 window)
{
	if (peer->window > socket->widest)
		socket->widest = peer->window;
	if (window <= socket->widest)
		return window;
	if (handoff_enabled)
		return socket->widest;
	// A connection that stays in Go keeps its wide window, which a distant sender needs.
	socket->shown_wider = true;
	return window;
}

// may_overshoot reports whether a hand-off could make this node's conntrack reject a peer's segments, which would then
// get no NAT and be answered with a reset. It can if the connection began under a daemon with hand-off turned off.
INLINE bool may_overshoot(const struct flow *flow)
{
	return !flow->loosened && (flow->sides[CLIENT].relay.shown_wider || flow->sides[ENDPOINT].relay.shown_wider);
}

// try_switch hands the connection off if it has been offered and the relay is empty.
INLINE bool try_switch(struct flow *flow)
{
	if (!flow->offered || undelivered(flow, CLIENT) | undelivered(flow, ENDPOINT))
		return false;
	// Wait while a peer's window is closed. Only the relay's socket has seen that, so the other peer would send
	// into the closed window.
	if (!flow->sides[CLIENT].peer.window || !flow->sides[ENDPOINT].peer.window || obstacle(flow) != OUTCOME_WAITING)
		return false;
	if (may_overshoot(flow))
		return false;
	flow->carrier = CARRIER_HANDOFF;
	return true;
}

// is_throttled reports whether the side is to be shown a closed window, so that the relay can drain. If both sides are
// to drain, the second is throttled only once the first one's bytes are delivered, or an echo would stall.
INLINE bool is_throttled(const struct flow *flow, bool side)
{
	bool first = flow->endpoint_first;

	if (!flow->drain[side] || flow->carrier != CARRIER_RELAY)
		return false;
	return !flow->drain[!side] || side == first || !undelivered(flow, !side);
}

// ends_handshake reports whether the segment is the client's bare ACK of the SYN-ACK. The endpoint needs that to
// complete its handshake, so it goes past the relay. With a PROXY header, the header's segment completes it instead.
INLINE bool ends_handshake(const struct packet *p, const struct flow *flow)
{
	const struct stream *client = &flow->sides[CLIENT].peer, *endpoint = &flow->sides[ENDPOINT].peer;

	return p->place.from == CLIENT && !flow->target.proxy_size && p->flags == TCP_ACK &&
	       p->length == p->tcp_length && p->seq == client->isn + 1 && p->ack == endpoint->isn + 1 &&
	       endpoint->end == p->ack;
}

// is_for_socket reports whether a peer's segment is for the relay's socket, or else for the other peer.
INLINE bool is_for_socket(const struct packet *p, struct flow *flow, bool side)
{
	// A retransmitted SYN or SYN-ACK goes straight to the other peer. If the endpoint answers with a new initial
	// sequence number, the relay's sockets no longer match the connection, so it is handed off.
	if (p->flags & TCP_SYN) {
		if (side == ENDPOINT && !flow->target.proxy_size && p->ack == flow->sides[CLIENT].peer.isn + 1 &&
		    p->seq != flow->sides[ENDPOINT].peer.isn && !(flow->sides[CLIENT].peer.flags & STREAM_ACKS))
			flow->carrier = CARRIER_HANDOFF;
		return false;
	}
	// The relay's socket has been reset or has closed. Let the segment through, so that the other peer repeats the
	// reset or the last acknowledgement.
	if (flow->sides[side].relay.flags & STREAM_RESET || has_closed_in_order(flow))
		return false;
	if (flow->offered && (p->flags & (TCP_ACK | TCP_RST | TCP_FIN)) == TCP_ACK &&
	    could_be_accepted(flow, p, side)) {
		// This segment's acknowledgement may be the one that allows the hand-off. Its data then goes straight
		// to the other peer.
		note_ack(&flow->sides[side].peer, p);
		if (try_switch(flow))
			return false;
	}
	return !ends_handshake(p, flow);
}

INLINE bool peer_speaks_on(struct flow_entry *entry, const struct packet *p, const struct options *o, bool side)
{
	struct flow *flow = &entry->flow;
	bool relayed, for_socket = false, switched;

	bpf_spin_lock(&entry->lock);
	relayed = flow->carrier == CARRIER_RELAY;
	if (relayed) {
		for_socket = is_for_socket(p, flow, side);
		// Record the timestamp even if the segment goes past the relay. The relay's segments are given this
		// value, and the receiver would discard an older one (PAWS).
		note_options(&flow->sides[side].peer, p, o);
	}
	if (for_socket)
		note_segment(flow, p, side);
	switched = relayed && flow->carrier != CARRIER_RELAY;
	bpf_spin_unlock(&entry->lock);
	if (switched)
		COUNT(flows[CARRIER_HANDOFF], 1);
	return for_socket;
}

// peer_speaks records a peer's segment of a spliced connection. It reports whether
// the segment is for the relay.
GLOBAL bool peer_speaks(struct __sk_buff *skb, const struct packet *p)
{
	struct flow_entry *entry = p ? entry_at(p->place.slot) : NULL;
	struct options o;

	if (!entry)
		return false;
	read_options(skb, p, &o);
	if (is_syn(p))
		decline_ecn(skb, p);
	if (p->place.from == CLIENT ? !peer_speaks_on(entry, p, &o, CLIENT) : !peer_speaks_on(entry, p, &o, ENDPOINT))
		return false;
	// Clear the echoed timestamp. It is from the other peer's clock and not the socket's, so the socket would
	// compute a wrong round-trip time from it.
	set_timestamps(skb, p, &o, o.timestamp, 0);
	return true;
}

// relay_speaks_to records a segment from the socket that faces a side, and reports whether it may leave.
INLINE bool relay_speaks_to(struct __sk_buff *skb, const struct packet *p, struct flow_entry *entry,
			    const struct options *o, bool side)
{
	struct flow *flow = &entry->flow;
	struct stream *socket = &flow->sides[side].relay;
	const struct stream *receiver = &flow->sides[side].peer, *sender = &flow->sides[!side].peer;
	__u32 window = p->window;
	bool relayed;

	bpf_spin_lock(&entry->lock);
	relayed = flow->carrier == CARRIER_RELAY;
	if (relayed && p->flags & TCP_RST) {
		socket->flags |= STREAM_RESET;
	} else if (relayed) {
		note_ack(socket, p);
		note_data(socket, p);
		window = limit_window(socket, sender, window);
		if (is_throttled(flow, side)) {
			// The peer may send again what it has sent before, and nothing new.
			window = MIN(window, (receiver->end - p->ack) >> scale_of(flow, !side));
			flow->clamped[side] = true;
		}
	}
	bpf_spin_unlock(&entry->lock);
	if (!relayed) {
		// After the hand-off the socket may send only a bare ACK, and only until a segment has come straight
		// from the other peer. The ACK advertises that peer's window, since the data that follows goes there.
		if (flow->crossed[side] || p->flags & TCP_RST || segment_end(p) != p->seq)
			return false;
		window = sender->window;
	}
	// Give the segment the latest timestamp of the peer that the socket stands in for. The socket's own clock could
	// run ahead, and after the hand-off the receiver would discard that peer's segments as old (PAWS).
	return edit16(skb, p, offsetof(struct tcp_header, window), p->window, window) &&
	       set_timestamps(skb, p, o, sender->timestamp, o->echo ?: receiver->timestamp);
}

// relay_speaks records a segment from one of the relay's sockets, and reports whether it may leave.
GLOBAL bool relay_speaks(struct __sk_buff *skb, const struct packet *p)
{
	struct flow_entry *entry = p ? entry_at(p->place.slot) : NULL;
	struct options o;

	// Every segment from a socket has ACK set. A reset without it is the stack's answer to a late segment for a
	// socket that has closed in order, and must not reset the peer.
	if (!entry || entry->flow.stage != STAGE_SPLICED || !(p->flags & TCP_ACK))
		return false;
	read_options(skb, p, &o);
	if (p->place.from == CLIENT)
		return relay_speaks_to(skb, p, entry, &o, ENDPOINT);
	return relay_speaks_to(skb, p, entry, &o, CLIENT);
}
