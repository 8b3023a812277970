// Whether a packet that could open a flow belongs to the one that it matched.
#pragma once

#include "../choice/decide.h"
#include "retry.h"

// is_outdated reports whether a flow has lost its frontend or its endpoint, or source ranges now exclude
// its client.
GLOBAL bool is_outdated(struct flow *flow)
{
	struct settings *node = only_entry(&settings);
	struct decision current = {};
	struct service *service;
	struct member *member;
	__u32 epoch;

	if (!flow || !node || flow->epoch == node->epoch)
		return false;
	epoch = node->epoch;
	if (!find_frontend(&flow->legs[ORIGINAL], address_flags(&flow->legs[ORIGINAL].dst), &current) ||
	    current.target.port_id != flow->target.port_id)
		return true;
	if (flow->target.number) {
		member = member_of(&flow->target);
		if (!member || !member->keeps_flows)
			return true;
		// An endpoint that has left and come back has a new number.
		flow->target.number = member->number;
	}
	service = find_service(flow->target.port_id);
	if (service && service->has_source_ranges && current.kind == KIND_LOAD_BALANCER &&
	    !is_admitted(&flow->legs[ORIGINAL], flow->target.port_id))
		return true;
	flow->dns = service && service->dns;
	flow->epoch = epoch;
	return false;
}

// stays_held reports whether a flow may go on waiting for Go. If not, it takes the flow out of the relay lane.
INLINE bool stays_held(const struct packet *p, struct flow *flow)
{
	bool running = relay_is_running(p->ipv6);

	if (is_localhost(flow) || (running && after(flow->deadline, now_ms()) && !is_fragment(p)))
		return true;
	leave_relay(flow, !running ? REASON_RELAY_CLOSED : is_fragment(p) ? REASON_FRAGMENTED : REASON_RELAY_SILENT);
	ensure_endpoint(flow);
	return false;
}

INLINE bool datagram_belongs(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (is_outdated(flow)) {
		expire_conntrack(skb, &flow->legs[ORIGINAL], 0);
		return false;
	}
	return flow->target.number || stays_held(p, flow) || flow->target.number;
}

// survives_new_syn reports whether an open connection's record outlasts a SYN with a new sequence number. Such a SYN
// may be forged. If the client really has reconnected, the other end's challenge ACK makes it reset the old connection.
INLINE bool survives_new_syn(struct __sk_buff *skb, struct flow *flow)
{
	bool unanswered = has_waited(flow);
	bool forgotten = !flow->from_node && !was_translated(skb, &flow->legs[ORIGINAL]);

	// That no answer came proves little, since a forged SYN can have a TTL too low to reach the endpoint. So it
	// counts only where the SYN is the node's own, or the connection has lost its conntrack entry or its endpoint.
	if (unanswered && (flow->from_node || forgotten))
		return false;
	// Without an entry, conntrack would make a new DNAT from this record's choice, which must still be valid.
	if ((unanswered || forgotten) && is_outdated(flow))
		return false;
	if (!flow->waiting_since)
		begin_waiting(flow);
	return true;
}

INLINE bool syn_belongs(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	enum flow_state state = state_of(flow);
	bool had_endpoint = flow->target.number;

	if (p->seq != flow->sides[CLIENT].peer.isn) {
		if (state == STATE_OPENING || state == STATE_CLOSED || both_finished(flow))
			return false;
		return survives_new_syn(skb, flow);
	}
	// Go has refused a localhost NodePort by ending its flow, and sends the SYN on to be reset.
	if (is_localhost(flow))
		return flow->stage == STAGE_SPLICED || state_of_relay(p->ipv6) != RELAY_CLOSED;
	if (state == STATE_CLOSED)
		return flow->stage == STAGE_REFUSED;
	if (flow->carrier == CARRIER_RELAY && (flow->stage == STAGE_SPLICED || stays_held(p, flow)))
		return true;
	if (flow->ended)
		return false;
	if (!had_endpoint) {
		begin_waiting(flow);
		return flow->target.number;
	}
	// A SYN from the node has already had its DNAT in OUTPUT, so it is too late to move it to another endpoint.
	return flow->answered || flow->from_node || !has_waited(flow) || move_on(skb, flow);
}

// needs_review reports whether a packet could start a new flow in this one's place. It is false for the usual datagram,
// whose flow is not idle and has seen no change of Services.
INLINE bool needs_review(const struct packet *p, const struct flow *flow)
{
	struct settings *node = only_entry(&settings);

	if (!may_open(p))
		return false;
	return p->tuple.protocol != PROTO_UDP || !node || node->epoch != flow->epoch || !flow->target.number ||
	       flow->branch || lately().time > flow->sides[CLIENT].seen + udp_idle;
}

// belongs reports whether the client's packet is still the flow's. If not, a new flow must start.
GLOBAL bool belongs(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (!p || !flow || (has_expired(flow) && !ends_with_conntrack(flow)))
		return false;
	// The relay opened this branch from the client's address, on a port that was free. Now the client uses that
	// port itself, so the branch gives way.
	if (flow->branch) {
		expire_conntrack(skb, &flow->legs[ORIGINAL], 0);
		return false;
	}
	if (p->tuple.protocol == PROTO_UDP)
		return datagram_belongs(skb, p, flow);
	if (p->tuple.protocol == PROTO_TCP)
		return syn_belongs(skb, p, flow);
	// An SCTP INIT that comes again before any answer keeps its endpoint.
	return !flow->answered;
}

// review returns the flow of a client's packet, or destroys one that the packet replaces.
INLINE struct flow *review(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (!needs_review(p, flow) || belongs(skb, p, flow))
		return flow;
	destroy(flow);
	return NULL;
}
