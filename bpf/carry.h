// The path of a peer's packet, from whichever hook sees it first. That is ingress,
// unless the peer is a socket of the node.
#pragma once

#include "express.h"
#include "start.h"

INLINE bool relay_takes_datagram(const struct packet *p, const struct flow *flow)
{
	if (!has_leg(flow, MIDDLE) || is_loopback(&flow->legs[OUTER].src))
		return true;
	// An error about a datagram is for the other peer. Only the size is the relay's concern.
	if (is_error(p) && p->shape != SHAPE_TOO_BIG)
		return false;
	return relay_is_open(p);
}

// is_for_relay reports whether the packet goes to a socket of the relay. For TCP
// this is where a hand-off may happen.
INLINE bool is_for_relay(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	bool relayed = flow->carrier == CARRIER_RELAY;

	if (p->tuple.protocol != PROTO_UDP)
		return relayed && (!is_segment(p) || peer_speaks(skb, p));
	relayed = relayed && relay_takes_datagram(p, flow);
	return is_fragment(p) ? share_way(p, relayed) : relayed;
}

// missed_reset reports whether a peer still talks to a socket that the relay has
// reset. The stack cannot repeat the reset, since the address is not the node's.
INLINE bool missed_reset(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	if (!is_segment(p) || is_syn(p))
		return false;
	if (p->place.from == CLIENT)
		return flow->sides[CLIENT].relay.flags & STREAM_RESET &&
		       find_receiver(skb, &flow->legs[OUTER], false) != RECEIVER_CONNECTED;
	return flow->sides[ENDPOINT].relay.flags & STREAM_RESET &&
	       find_receiver(skb, &flow->legs[MIDDLE], true) != RECEIVER_CONNECTED;
}

// steer marks the packet, so that a routing rule delivers it to the node whatever
// its address. The socket lookup then finds the relay.
INLINE int steer(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	bool unmasks = p->place.leg == WIRE && !flow->foreign_nat;

	note_activity(skb, p, flow);
	if (unmasks && rewrite(skb, p, &flow->legs[MIDDLE]))
		return DROP;
	if (p->link_flags & LINK_LOOPBACK && !unmasks)
		return NEXT;
	skb->mark |= relay_mark;
	return p->egress ? turn_round(skb, p) : take_frame(skb, p);
}

// note_crossing records a packet that passes from one leg to the other, and reports whether it may.
INLINE bool note_crossing(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (is_segment(p) && p->place.from == CLIENT) {
		note_segment(flow, p, CLIENT);
	} else if (is_segment(p)) {
		if (flow->carrier == CARRIER_DIRECT && !flow->answered) {
			if (p->flags & TCP_RST && hides_refusal(p, flow))
				return false;
			if (p->flags & TCP_SYN)
				vouch(flow);
		}
		note_segment(flow, p, ENDPOINT);
	}
	if (is_segment(p) && flow->carrier == CARRIER_HANDOFF)
		ENSURE(flow->crossed[~p->place.from & 1], true);
	note_activity(skb, p, flow);
	return true;
}

// translate gives a packet the numbers, addresses and ports of the leg.
INLINE long translate(struct __sk_buff *skb, struct packet *p, struct flow *flow, const struct tuple *leg)
{
	if (flow->carrier == CARRIER_HANDOFF && p->tuple.protocol == PROTO_TCP && renumber(skb, p, flow))
		return -1;
	return rewrite(skb, p, leg);
}

INLINE long cross(struct __sk_buff *skb, struct packet *p, struct flow *flow, const struct tuple *leg)
{
	return note_crossing(skb, p, flow) ? translate(skb, p, flow, leg) : -1;
}

// may_skip_netfilter is true of handed-off flows, which no NetworkPolicy governs.
// It is not where the CNI's masquerade entry must be kept alive, or another tc
// program would miss the packet.
INLINE bool may_skip_netfilter(const struct packet *p, const struct flow *flow)
{
	return flow->carrier == CARRIER_HANDOFF && flow->answered && !flow->foreign_nat &&
	       p->link_flags & LINK_PLAIN_INGRESS;
}

// UNROUTED is no verdict: the packet is untouched, and must go through the stack.
#define UNROUTED -2

// short_cut translates the packet all the way to the leg, and sends it on.
GLOBAL int short_cut(struct __sk_buff *skb, struct packet *p, struct flow *flow, const struct tuple *leg)
{
	enum express outcome = EXPRESS_UNUSUAL;
	const struct hop *hop;

	if (!p || !flow || !leg)
		return DROP;
	hop = find_hop(skb, p, flow, leg);
	if (!hop)
		return UNROUTED;
	if (!note_crossing(skb, p, flow))
		return DROP;
	if (flow->carrier == CARRIER_HANDOFF && !p->egress)
		outcome = express(skb, p, flow, leg, hop);
	if (outcome == EXPRESS_UNUSUAL ? translate(skb, p, flow, leg) || ready_frame(skb, p, hop)
				       : outcome == EXPRESS_FAILED)
		return DROP;
	return needs_detour(p, hop) ? begin_detour(skb) : take_hop(skb, hop);
}

INLINE int carry_to_endpoint(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	if (flow->aborted) {
		report_failure(&p->tuple, flow->port_id, REASON_ENDPOINT_GONE);
		return refuse(skb, p);
	}
	if (!has_leg(flow, MIDDLE))
		return DROP;
	// The node's own packet has been through OUTPUT, and is not for FORWARD as well.
	if (!flow->to_node && (p->egress || may_skip_netfilter(p, flow))) {
		int verdict = short_cut(skb, p, flow, last_leg(flow));

		if (verdict != UNROUTED)
			return verdict;
		// The stack would refuse to fragment what it took for a forwarded datagram.
		if (p->egress && p->tuple.protocol == PROTO_UDP && !is_error(p) && flow->carrier != CARRIER_REMAPPED) {
			if (can_steer(p))
				return steer(skb, p, flow);
			if (!p->ipv6 && allow_fragments(skb, p))
				return DROP;
		}
	}
	// A packet for the node meets no egress hook, so it is masqueraded here or never.
	if (cross(skb, p, flow, flow->to_node ? last_leg(flow) : &flow->legs[MIDDLE]))
		return DROP;
	if (flow->to_node)
		ENSURE(flow->sent, true);
	else if (flow->sent && !p->egress && !needs_masquerade(flow))
		skb->tc_index = FINISHED;
	return p->egress ? turn_round(skb, p) : take_frame(skb, p);
}

// stage sends a reply through the stack on the middle leg. It crosses on egress.
INLINE int stage(struct __sk_buff *skb, struct packet *p, const struct flow *flow)
{
	if (p->place.leg == WIRE && !flow->foreign_nat && rewrite(skb, p, &flow->legs[MIDDLE]))
		return DROP;
	return take_frame(skb, p);
}

// is_misrouted finds a reply that the stack has routed by the endpoint's address, where
// the frontend's leads back the way the client came. A pod may have an uplink of its
// own, as on EKS, which takes no other source.
GLOBAL int is_misrouted(struct __sk_buff *skb, const struct packet *p, const struct flow *flow)
{
	struct hop hop = {};

	return p && flow && look_up_hop(skb, p, &flow->legs[OUTER], &hop) && hop.ifindex == flow->came_in;
}

INLINE int carry_to_client(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	// Until the relay has closed its socket, the stack would give it the packet.
	bool unsettled = flow->carrier == CARRIER_HANDOFF && !flow->settled;

	if (!p->egress && !flow->from_node) {
		if (unsettled || may_skip_netfilter(p, flow)) {
			int verdict = short_cut(skb, p, flow, &flow->legs[OUTER]);

			if (verdict != UNROUTED)
				return verdict;
		}
		if (!unsettled || is_error(p))
			return stage(skb, p, flow);
	}
	if (cross(skb, p, flow, &flow->legs[OUTER]))
		return DROP;
	if (flow->from_node)
		return turn_round(skb, p);
	if (!p->egress)
		return take_frame(skb, p);
	if (skb->ifindex == flow->came_in || !is_misrouted(skb, p, flow))
		return NEXT;
	return ensure_ethernet(skb, p) ? DROP : begin_detour(skb);
}

GLOBAL int carry(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	if (!p || !flow)
		return DROP;
	// The peers know nothing of the way between them, so advice on it would mislead.
	if (p->shape == SHAPE_REDIRECT)
		return DROP;
	if (is_for_relay(skb, p, flow))
		return missed_reset(skb, p, flow) ? refuse(skb, p) : steer(skb, p, flow);
	return p->place.from == CLIENT ? carry_to_endpoint(skb, p, flow) : carry_to_client(skb, p, flow);
}

// from_client handles a packet that is no reply in any flow. The entry is that of
// the leg that it matched, if any.
INLINE int from_client(struct __sk_buff *skb, struct packet *p, struct flow_entry *entry)
{
	bool clashes = entry && p->place.leg != OUTER;
	__u32 flags = clashes ? START_CLASHES : 0;
	int verdict;

	if (entry && !clashes) {
		enum review outcome = needs_review(p, &entry->flow) ? review(skb, p, &entry->flow) : KEEP;

		if (outcome == KEEP)
			return carry(skb, p, &entry->flow);
		if (outcome == RESTART_DIRECT)
			flags = START_DIRECT;
		if (entry->flow.carrier == CARRIER_REMAPPED)
			flags = START_CLASHES;
		destroy(&entry->flow);
	}
	if (!may_open(p) && p->shape != SHAPE_PING)
		return NEXT;
	// Most datagrams are for no Service, and there is no flow to say so for the next.
	if (!entry && p->tuple.protocol == PROTO_UDP && !may_be_service(&p->tuple.dst))
		return NEXT;
	// A flow that is over need not be worked round.
	if (clashes && may_evict(&entry->flow, ATTEMPTS_BEFORE_CLOSED)) {
		destroy(&entry->flow);
		flags = 0;
	}
	verdict = start(skb, p, flags);
	if (verdict != STARTED)
		return verdict;
	entry = find_flow(&p->tuple, true, &p->place);
	return entry && p->place.leg == OUTER ? carry(skb, p, &entry->flow) : DROP;
}
