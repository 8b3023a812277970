// The handshake of a relayed TCP connection. It is made of the peers' own packets.
//
//     client --SYN--> held; Go picks an endpoint and sends it on --> endpoint
//                     Go hears of a refusal, or of nothing, and picks another
//     client <-- Go makes a socket for each peer, and sends it on <--SYN-ACK--
//     client --ACK--------------------------------------------------> endpoint
//
// The sockets take the peers' sequence numbers and options, so nothing is ever renumbered.
#pragma once

#include "../choice/pick.h"
#include "../flow/conntrack.h"
#include "../flow/outcome.h"
#include "../flow/track.h"
#include "detour.h"
#include "proxy.h"
#include "sockets.h"

enum event_kind {
	EVENT_SYN,
	EVENT_SYN_ACK,
	EVENT_REFUSED,
	// The endpoint has answered, and the kernel carries the connection already.
	EVENT_TAKEN,
	// The SYN of a direct flow has had no SYN-ACK, and Go is to see the handshake through.
	EVENT_RESCUE,
};

#define LARGEST_TCP_HEADER 60

struct event {
	struct flow flow;
	__u8 kind, header_size;
	__u8 unused[2];
	__u8 header[LARGEST_TCP_HEADER];
};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 2 << 20);
} handshakes SEC(".maps");

// tell_relay queues an event with the flow and the segment's header, and reports whether there was room.
GLOBAL bool tell_relay(struct __sk_buff *skb, const struct packet *p, const struct flow *flow, enum event_kind kind)
{
	struct event *event = p && flow ? bpf_ringbuf_reserve(&handshakes, sizeof(*event), 0) : NULL;
	__u64 size;

	if (!event)
		return false;
	event->flow = *flow;
	event->kind = kind;
	size = MIN(p->tcp_length, sizeof(event->header));
	// Linux 6.1 must see the upper bound and the lower one in tests of their own.
	barrier_var(size);
	if (size < sizeof(struct tcp_header) || bpf_skb_load_bytes(skb, p->l4, event->header, size))
		size = 0;
	event->header_size = size;
	bpf_ringbuf_submit(event, 0);
	return true;
}

// A SYN that comes again sooner than this is a duplicate, not a sign of silence.
#define SHORTEST_TIMEOUT_MS 500

// leave_relay takes a flow that Go has not spliced out of the relay lane. One that needs a PROXY
// header cannot go direct. It ends instead, and the client's next SYN begins a new flow.
GLOBAL enum nothing leave_relay(struct flow *flow, enum reason reason)
{
	if (!flow)
		return DONE;
	if (flow->target.proxy_version) {
		flow->ended = true;
		claim_ending(flow);
		return report_failure(&flow->legs[ORIGINAL], flow->target.port_id, REASON_NEEDS_RELAY);
	}
	flow->carrier = CARRIER_DIRECT;
	if (reason && !flow->rescued) {
		COUNT(flows[CARRIER_DIRECT], 1);
		COUNT(reasons[reason % MOST_REASONS], 1);
	}
	return DONE;
}

// ensure_endpoint picks for a flow that has left the relay without an endpoint. It reports whether the flow can go on.
INLINE bool ensure_endpoint(struct flow *flow)
{
	return !flow->ended && (flow->target.number || pick(&flow->target, &flow->legs[ORIGINAL].src, FOR_FLOW));
}

// is_bare_segment reports whether Go can pass a SYN or SYN-ACK on from its TCP header alone.
INLINE bool is_bare_segment(const struct packet *p)
{
	return is_plain(p) && p->length == p->tcp_length;
}

INLINE bool can_relay_segment(const struct packet *p, const struct options *o)
{
	return is_bare_segment(p) && !o->end_to_end;
}

// What becomes of a segment in a handshake.
enum step { STEP_PASS, STEP_HOLD, STEP_REFUSE };

// step_without_relay is for a segment whose flow has just left the relay.
INLINE enum step step_without_relay(const struct flow *flow)
{
	return flow->ended ? STEP_HOLD : STEP_PASS;
}

INLINE enum step client_sends_syn(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	bool first = !flow->sides[CLIENT].peer.flags;
	struct options o;

	if (flow->stage == STAGE_REFUSED)
		return STEP_REFUSE;
	read_options(skb, p, &o);
	// Go cannot relay a SYN with data, IP options or an end-to-end option, so the flow goes direct. One that needs
	// a PROXY header ends instead, and the client soon tries again without Fast Open's data or MPTCP.
	if (first && !is_localhost(flow) && !can_relay_segment(p, &o)) {
		leave_relay(flow, REASON_END_TO_END);
		return step_without_relay(flow);
	}
	if (first) {
		note_syn(&flow->sides[CLIENT].peer, p);
		note_options(&flow->sides[CLIENT].peer, p, &o);
	}
	// Go dials for a localhost NodePort first, and then sends this SYN to its own listener.
	// Each copy is reported, since a daemon that has restarted knows nothing of the first.
	if (is_localhost(flow)) {
		if (flow->stage == STAGE_SPLICED || flow->ended)
			return STEP_PASS;
		tell_relay(skb, p, flow, EVENT_SYN);
		return STEP_HOLD;
	}
	if (!flow->rescued)
		decline_ecn(skb, p);
	if (!first && flow->stage != STAGE_HELD)
		return STEP_PASS;
	// The copies of a held SYN are reported too, for a daemon that has restarted meanwhile.
	if (!first)
		begin_waiting(flow);
	if (!tell_relay(skb, p, flow, EVENT_SYN) && first)
		leave_relay(flow, REASON_TOO_MANY_HELD);
	return flow->carrier == CARRIER_RELAY && flow->stage == STAGE_HELD ? STEP_HOLD : step_without_relay(flow);
}

// is_refusal reports whether a packet from the endpoint's side makes the client's connect() fail.
INLINE bool is_refusal(const struct packet *p, const struct flow *flow)
{
	__u32 isn = flow->sides[CLIENT].peer.isn;

	if (is_error(p))
		return p->shape == SHAPE_ERROR && p->seq == isn;
	return is_segment(p) && (p->flags & (TCP_RST | TCP_ACK)) == (TCP_RST | TCP_ACK) && p->ack == isn + 1;
}

// is_of_earlier_attempt finds a SYN-ACK that passed conntrack just as Go moved on to another endpoint.
GLOBAL bool is_of_earlier_attempt(struct __sk_buff *skb, const struct flow *flow)
{
	struct tracking tracking = {};

	// For a client on the node, the SYN-ACK reaches tc ingress before conntrack. It still has the endpoint's
	// address, so one from an earlier endpoint does not match the flow.
	if (!flow || flow->from_node || flow->attempt < 2)
		return false;
	return !find_conntrack(skb, &flow->legs[ORIGINAL], false, &tracking) || !tracking.has_answer;
}

INLINE void note_accepted(const struct flow *flow)
{
	trust_endpoint(&flow->target);
	if (is_metered())
		time_handshake(flow->slot);
}

GLOBAL enum step endpoint_accepts(struct __sk_buff *skb, const struct packet *p)
{
	struct flow_entry *entry = p ? entry_at(p->place.slot) : NULL;
	struct flow *flow;
	struct options o;
	bool first;

	if (!entry)
		return STEP_PASS;
	flow = &entry->flow;
	read_options(skb, p, &o);
	bpf_spin_lock(&entry->lock);
	first = flow->stage == STAGE_DIALING;
	if (first) {
		flow->stage = STAGE_ANSWERED;
		note_segment(flow, p, ENDPOINT);
		note_options(&flow->sides[ENDPOINT].peer, p, &o);
	}
	bpf_spin_unlock(&entry->lock);
	if (!first)
		return STEP_HOLD;
	note_capture(skb, p, flow);
	note_accepted(flow);
	if (flow->rescued) {
		flow->carrier = CARRIER_DIRECT;
		tell_relay(skb, p, flow, EVENT_TAKEN);
		return STEP_PASS;
	}
	flow->deadline = now_ms() + SHORTEST_TIMEOUT_MS;
	// Hold the SYN-ACK for Go to splice, or else hand the connection off now. Loopback rules out a splice, because
	// its packets keep their conntrack entry attached, and would lose it in the relay's namespace.
	if (!(p->link_flags & LINK_LOOPBACK) && can_relay_segment(p, &o) && !has_tunnel_key(skb) &&
	    tell_relay(skb, p, flow, EVENT_SYN_ACK))
		return STEP_HOLD;
	if (flow->target.proxy_version) {
		leave_relay(flow, REASON_NONE);
		return STEP_HOLD;
	}
	flow->carrier = CARRIER_HANDOFF;
	COUNT(flows[CARRIER_HANDOFF], 1);
	tell_relay(skb, p, flow, EVENT_TAKEN);
	return STEP_PASS;
}

// endpoint_refuses keeps a refusal from the client, unless no attempt is left.
INLINE enum step endpoint_refuses(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	bool last = flow->last_attempt;

	// This comes first, because Go may give the flow another endpoint as soon as it hears.
	report_fault(flow, last ? REASON_RELAY_FAILED : REASON_DIAL_FAILED, cause_of_refusal(skb, p));
	if (tell_relay(skb, p, flow, EVENT_REFUSED) && !last)
		return STEP_HOLD;
	flow->ended = true;
	return STEP_PASS;
}

// shake_hands handles a packet of a relayed connection that Go has not spliced.
GLOBAL enum step shake_hands(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (!p || !flow)
		return STEP_PASS;
	if (p->place.from == CLIENT)
		return is_syn(p) ? client_sends_syn(skb, p, flow) : STEP_PASS;
	if (is_localhost(flow) || flow->stage == STAGE_REFUSED)
		return STEP_PASS;
	// A held flow may have been at an endpoint before, whose late refusal must not reach the client.
	if (flow->stage == STAGE_HELD)
		return flow->attempt ? STEP_HOLD : STEP_PASS;
	if (!relay_is_running(p->ipv6) || (flow->stage == STAGE_ANSWERED && after(now_ms(), flow->deadline))) {
		leave_relay(flow, REASON_RELAY_CLOSED);
		return step_without_relay(flow);
	}
	if (is_syn_ack(p) && p->ack == flow->sides[CLIENT].peer.isn + 1)
		return is_of_earlier_attempt(skb, flow) ? STEP_HOLD : endpoint_accepts(skb, p);
	if (flow->stage != STAGE_DIALING || !is_refusal(p, flow))
		return STEP_PASS;
	return endpoint_refuses(skb, p, flow);
}
