// The start of a flow, and the packets that make one start again.
#pragma once

#include "balance.h"
#include "decide.h"
#include "ports.h"
#include "refuse.h"
#include "track.h"

// STARTED is no verdict: the packet now has a flow to follow.
#define STARTED -3

// limit_mss predicts the largest segment that the flow's endpoint will take. The
// client is told its MSS before the relay has chosen one.
GLOBAL int limit_mss(struct __sk_buff *skb, struct flow *flow)
{
	struct settings *node = only_entry(&settings);
	struct bpf_fib_lookup route;
	struct endpoint *sample;
	struct service *service;
	struct choice_key key = {};
	__u16 headers;

	if (!flow || !node)
		return 0;
	key.port_id = flow->port_id;
	key.set = flow->set;
	service = find_service(key.port_id);
	if (!service || !service->set_size[flow->set & 1])
		return 0;
	flow->mss_limit = service->mss;
	key.index = bpf_get_prandom_u32() % service->set_size[flow->set & 1];
	sample = find_in(&choices_holder, &key);
	if (!sample)
		return 0;
	// The middle leg does not exist until it has ports, so it can hold the question.
	flow->legs[MIDDLE].src = flow->legs[OUTER].src;
	flow->legs[MIDDLE].dst = sample->address;
	// The kernel tells the MTU only of a route that the packet is too large for.
	if (find_route(skb, &route, &flow->legs[MIDDLE], false, node->turn_ifindex, 0xffff) !=
	    BPF_FIB_LKUP_RET_FRAG_NEEDED)
		return 0;
	headers = sizeof(struct tcp_header) +
		  (is_ipv6(&sample->address) ? sizeof(struct ipv6_header) : sizeof(struct ipv4_header));
	if (!flow->mss_limit || route.mtu_result - headers < flow->mss_limit)
		flow->mss_limit = route.mtu_result - headers;
	return 0;
}

// equip readies a new flow for its lane, and returns why it could not.
INLINE enum reason equip(struct __sk_buff *skb, struct flow *flow, enum verdict verdict)
{
	struct endpoint endpoint = {flow->legs[OUTER].dst, flow->legs[OUTER].dport};

	if (verdict == VERDICT_RELAY) {
		if (protocol_of(flow) == PROTO_TCP)
			limit_mss(skb, flow);
		return REASON_NONE;
	}
	flow->knocked = flow->created;
	flow->carrier = verdict == VERDICT_DIRECT ? CARRIER_DIRECT : CARRIER_REMAPPED;
	flow->legs[OUTER].shadow = verdict == VERDICT_REMAP;
	if (verdict == VERDICT_DIRECT && pick(flow, &endpoint) == UNFIT)
		return REASON_NO_ENDPOINTS;
	return connect_flow(skb, flow, &endpoint) ? REASON_NONE : REASON_NO_SOURCE_PORT;
}

// open_flow carries out a decision to serve the packet, and returns why it could not.
INLINE enum reason open_flow(struct __sk_buff *skb, const struct packet *p, const struct decision *d, __u32 epoch)
{
	struct flow *flow = new_flow(&p->tuple);
	enum reason failure;

	if (!flow)
		return REASON_TABLE_FULL;
	flow->port_id = d->port_id;
	flow->set = d->set;
	flow->masquerade = d->masquerade;
	flow->from_node = p->egress;
	flow->came_in = skb->ifindex;
	flow->epoch = epoch;
	failure = equip(skb, flow, d->verdict);
	// The outer leg comes last, so that no packet meets half a flow. If another CPU
	// was quicker with the same client's next datagram, both use that one's flow.
	if (failure || !index_leg(flow, &flow->legs[OUTER], OUTER)) {
		destroy(flow);
		return failure;
	}
	COUNT(flows[flow->carrier % CARRIERS], 1);
	if (d->reason)
		COUNT(reasons[d->reason % MOST_REASONS], 1);
	return REASON_NONE;
}

// Until when a new daemon is making its last copy of the flow table.
MAP(copying_until, BPF_MAP_TYPE_ARRAY, __u32, __u64, 1);

// must_wait holds a connection back that the copy might miss. Its client sends the SYN again.
INLINE bool must_wait(const struct packet *p)
{
	__u64 *until = only_entry(&copying_until);

	return until && *until && p->tuple.protocol != PROTO_UDP && now() < *until;
}

enum start_flag {
	// The packet's tuple is a leg of someone else's flow.
	START_CLASHES = 1 << 0,
	// The relay did not take up the flow's first packet.
	START_DIRECT = 1 << 1,
};

// start handles a packet that may open a flow and has none.
GLOBAL int start(struct __sk_buff *skb, const struct packet *p, __u32 flags)
{
	struct settings *node = only_entry(&settings);
	// The epoch is read first, so that a change during the decision is not missed.
	__u32 epoch = node ? node->epoch : 0;
	struct decision d = {};
	enum reason failure;

	if (!p)
		return DROP;
	decide(skb, p, skb->ifindex, &d);
	if (d.verdict == VERDICT_RELAY && flags & START_DIRECT)
		conclude(&d, VERDICT_DIRECT, REASON_RELAY_SILENT);
	if (d.verdict == VERDICT_PASS) {
		if (d.reason == REASON_RELAY_CLOSED)
			report_failure(&p->tuple, d.port_id, d.reason);
		if (!(flags & START_CLASHES) && (p->egress || !meets_relay_socket(skb, &p->tuple)))
			return NEXT;
		d = (struct decision){.verdict = VERDICT_REMAP};
	}
	if (d.verdict == VERDICT_REJECT || d.verdict == VERDICT_DROP) {
		report_failure(&p->tuple, d.port_id, d.reason);
		return d.verdict == VERDICT_REJECT ? refuse(skb, p) : DROP;
	}
	if (must_wait(p))
		return DROP;
	failure = open_flow(skb, p, &d, epoch);
	if (failure)
		report_failure(&p->tuple, d.port_id, failure);
	return failure ? DROP : STARTED;
}

// is_outdated reports whether a UDP flow has lost its frontend or its endpoint.
GLOBAL int is_outdated(struct flow *flow)
{
	struct settings *node = only_entry(&settings);
	struct decision current = {};
	struct member *member;
	__u32 epoch;

	if (!flow || !node || flow->epoch == node->epoch || flow->carrier == CARRIER_REMAPPED)
		return false;
	epoch = node->epoch;
	if (!find_frontend(&flow->legs[OUTER], address_flags(&flow->legs[OUTER].dst), &current) ||
	    current.port_id != flow->port_id)
		return true;
	if (has_leg(flow, MIDDLE)) {
		member = member_of(flow);
		if (!member || !member->keeps_flows)
			return true;
	}
	flow->epoch = epoch;
	return false;
}

// A SYN that comes again sooner than this is a duplicate, not a sign of silence.
#define SHORTEST_TIMEOUT (500 * MILLISECOND)
#define MOST_RETRIES 3

INLINE bool has_waited(const struct flow *flow)
{
	return flow->knocked && now() >= flow->knocked + SHORTEST_TIMEOUT;
}

// move_on gives a direct flow another endpoint, after the first left its SYN unanswered.
INLINE bool move_on(struct __sk_buff *skb, struct flow *flow)
{
	struct endpoint endpoint = {};
	bool departed = !member_of(flow);

	if (flow->sent)
		shun(flow, false);
	flow->knocked = now();
	// An endpoint that is no better is still worth a try: this one had its chance.
	if (pick(flow, &endpoint) == UNFIT || leads_to(&flow->legs[MIDDLE], &endpoint))
		return !departed;
	flow->retries += flow->retries < MOST_RETRIES;
	COUNT(retries, 1);
	return connect_flow(skb, flow, &endpoint);
}

enum review { KEEP, RESTART, RESTART_DIRECT };

// await_relay reviews a flow that the relay has yet to take up. A firewall may hide it.
INLINE enum review await_relay(const struct packet *p, const struct flow *flow)
{
	return now() >= flow->created + SHORTEST_TIMEOUT && !is_loopback(&p->tuple.dst) ? RESTART_DIRECT : KEEP;
}

INLINE enum review review_datagram(const struct packet *p, struct flow *flow)
{
	if (is_outdated(flow))
		return RESTART;
	if (has_leg(flow, MIDDLE))
		return KEEP;
	if (!relay_is_open(p))
		return RESTART;
	// The leg keeps its protocol while the relay moves it to another endpoint.
	return flow->legs[MIDDLE].protocol ? KEEP : await_relay(p, flow);
}

INLINE enum review review_syn(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	bool repeated = flow->sides[CLIENT].peer.flags & STREAM_SYN && p->seq == flow->sides[CLIENT].peer.isn;

	if (!repeated) {
		if (flow_state(flow) == STATE_OPENING || both_finished(flow) || has_waited(flow))
			return RESTART;
		// Anyone can forge a SYN. The other end will set a true client right, and only
		// if that end is silent does the next SYN replace the flow.
		flow->knocked = flow->knocked ?: now();
		return KEEP;
	}
	if (flow->answered)
		return KEEP;
	if (flow->carrier == CARRIER_RELAY)
		return await_relay(p, flow);
	return flow->carrier != CARRIER_DIRECT || !has_waited(flow) || move_on(skb, flow) ? KEEP : RESTART;
}

// needs_review spares the usual datagram: one whose flow is fresh, with nothing changed since.
INLINE bool needs_review(const struct packet *p, const struct flow *flow)
{
	struct settings *node = only_entry(&settings);

	if (!may_open(p))
		return false;
	return p->tuple.protocol != PROTO_UDP || !node || node->epoch != flow->epoch || !has_leg(flow, MIDDLE) ||
	       lately() > flow->sides[CLIENT].seen + udp_idle;
}

// review says whether a packet that could open a flow belongs to the one that it matched.
GLOBAL int review(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (!p || !flow || has_expired(flow))
		return RESTART;
	if (p->tuple.protocol == PROTO_UDP)
		return review_datagram(p, flow);
	if (flow_state(flow) == STATE_CLOSED)
		return RESTART;
	if (p->tuple.protocol == PROTO_TCP)
		return review_syn(skb, p, flow);
	// SCTP: an INIT that comes again before any answer.
	return flow->answered || flow->carrier != CARRIER_DIRECT || !has_waited(flow) || move_on(skb, flow) ? KEEP
													    : RESTART;
}

// hides_refusal reports whether an endpoint's reset of a direct SYN is to be
// dropped, so that the client sends the SYN again and another endpoint gets it.
GLOBAL int hides_refusal(const struct packet *p, struct flow *flow)
{
	struct service *service;
	struct endpoint other;

	if (!p || !flow || !(p->flags & TCP_ACK) || p->ack != flow->sides[CLIENT].peer.isn + 1)
		return false;
	shun(flow, true);
	service = find_service(flow->port_id);
	return service && flow->retries < MOST_RETRIES && draw(flow, service->set_size[flow->set & 1], &other) == FIT;
}
