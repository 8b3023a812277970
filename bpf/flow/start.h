// The start of a flow from a pod or an outside client, and what every start shares.
#pragma once

#include "../dns/reply.h"
#include "carry.h"
#include "review.h"

INLINE __u32 current_epoch(void)
{
	struct settings *node = only_entry(&settings);

	return node ? node->epoch : 0;
}

// mind_obstacle changes a decision for the relay if there is an obstacle. The flow goes direct instead, or is refused
// if it needs the relay.
INLINE void mind_obstacle(struct decision *d, enum reason obstacle)
{
	if (!obstacle)
		return;
	d->may_resend = false;
	if (d->verdict == VERDICT_RELAY && d->needs_relay)
		conclude(d, VERDICT_REJECT, d->target.proxy_version ? REASON_NEEDS_RELAY : REASON_NO_ENDPOINTS);
	else if (d->verdict == VERDICT_RELAY)
		conclude(d, VERDICT_DIRECT, obstacle);
}

// open_flow makes the record for a decision, and reports whether there was room.
// The packet has the flow's original tuple.
GLOBAL bool open_flow(struct __sk_buff *skb, struct packet *p, const struct decision *d, __u32 epoch)
{
	struct flow *flow;
	__u32 recent = 0;
	slot_or_none freed = NO_SLOT;
	bool tcp;

	if (!p || !d)
		return false;
	tcp = p->tuple.protocol == PROTO_TCP;
	if (tcp) {
		recent = next_recent();
		freed = retire_recent(recent);
	}
	flow = (tcp ? new_flow_at_home(&p->tuple) : NULL) ?: new_flow(&p->tuple, freed);
	if (!flow)
		return false;
	flow->target = d->target;
	flow->carrier = d->verdict == VERDICT_RELAY ? CARRIER_RELAY : CARRIER_DIRECT;
	flow->dns = d->dns;
	flow->from_node = p->egress;
	flow->dials_from_node = is_loopback(&p->tuple.dst);
	flow->epoch = epoch;
	// A handshake is too short for the coarse clock.
	if (is_metered())
		flow->created = bpf_ktime_get_ns();
	begin_waiting(flow);
	flow->deadline = flow->waiting_since + SHORTEST_TIMEOUT_MS;
	p->place = (struct place){flow->slot, ORIGINAL, CLIENT};
	note_capture(skb, p, flow);
	// Publish last, so that no packet finds a half-filled record. If another CPU has already published a flow with
	// this tuple, for the client's next datagram, both packets use that flow.
	if (!publish(flow)) {
		claim_ending(flow);
		destroy(flow);
		return true;
	}
	if (tcp)
		note_recent(skb, p, flow, recent, d->verdict == VERDICT_DIRECT && d->may_resend && is_bare_segment(p));
	COUNT(flows[flow->carrier % CARRIERS], 1);
	METER(d->target.port_id, flows, 1);
	if (d->reason)
		COUNT(reasons[d->reason % MOST_REASONS], 1);
	return true;
}

INLINE void count_unrecorded(__u64 port_id)
{
	METER(port_id, flows, 1);
	COUNT(flows[CARRIER_DIRECT], 1);
	COUNT(reasons[REASON_NO_RECORD], 1);
}

enum history {
	// The packet will create a conntrack entry, and so pass the nat chains.
	HISTORY_NONE,
	// It belongs to an existing entry, whose endpoint the flow keeps.
	HISTORY_KNOWN,
	// It belongs to the entry of a connection that is not a Service's, and must be left alone.
	HISTORY_FOREIGN,
};

// consult_conntrack checks a decision against any conntrack entry that the packet's tuple already has. A UDP flow keeps
// the entry's endpoint if that still serves. A stale entry is expired, so that the DNAT is made anew.
GLOBAL enum history consult_conntrack(struct __sk_buff *skb, const struct packet *p, struct decision *d)
{
	struct tracking tracking = {};
	struct member *member;

	if (!p || !d || !find_conntrack(skb, &p->tuple, false, &tracking))
		return HISTORY_NONE;
	// The packet only looks like a Service's. It is a reply to a socket whose port number is also a NodePort, or
	// belongs to a data connection that a conntrack helper such as TFTP's expects.
	if (tracking.is_reply || d->reason == REASON_NO_SUCH_PORT)
		return HISTORY_FOREIGN;
	// If the entry has seen a reply, conntrack itself decides whether this SYN reopens the connection. The entry of
	// an abandoned handshake, or of a flow that needs the relay, is expired below. Its old DNAT would override the
	// new choice of endpoint.
	if (p->tuple.protocol == PROTO_TCP && tracking.has_answer && !d->needs_relay)
		return HISTORY_NONE;
	member = find_member(d->target.port_id, &tracking.other.dst, tracking.other.dport);
	if (p->tuple.protocol == PROTO_UDP && member && member->keeps_flows && d->reason != REASON_SOURCE_RANGE) {
		d->target.endpoint = (struct endpoint){tracking.other.dst, tracking.other.dport};
		d->target.number = member->number;
		return HISTORY_KNOWN;
	}
	expire_conntrack(skb, &p->tuple, 0);
	return HISTORY_NONE;
}

// pick_first gives a direct flow its endpoint. If the flow is direct only because its port is busy, and the best
// endpoint found is failing, the flow goes to the relay after all.
INLINE void pick_first(const struct packet *p, struct decision *d)
{
	enum fitness fitness = pick(&d->target, &p->tuple.src, FOR_FLOW);

	if (fitness == UNFIT) {
		conclude(d, VERDICT_REJECT, REASON_NO_ENDPOINTS);
	} else if (fitness == FAILING && d->reason == REASON_BUSY && d->may_resend && relay_is_open(p->ipv6)) {
		d->target.number = 0;
		conclude(d, VERDICT_RELAY, REASON_NONE);
	}
}

// start handles a packet at ingress that may open a flow and has none.
GLOBAL enum action start(struct __sk_buff *skb, struct packet *p)
{
	// The epoch is read first, so that a change during the decision is not missed.
	__u32 epoch = current_epoch();
	struct decision d = {};
	enum history history;
	enum action action;

	if (!p || decide(skb, p, &d) == VERDICT_PASS)
		return NEXT;
	action = d.dns ? answer_query(skb, p, 0) : NEXT;
	if (action != NEXT)
		return action;
	history = consult_conntrack(skb, p, &d);
	if (history == HISTORY_FOREIGN)
		return NEXT;
	mind_obstacle(&d, obstacle_on_path(skb, p));
	if (d.verdict == VERDICT_DIRECT && history == HISTORY_NONE)
		pick_first(p, &d);
	// nftables does the refusing, so that the firewall's earlier rules come first.
	if (d.verdict == VERDICT_REJECT || d.verdict == VERDICT_DROP) {
		if (history == HISTORY_NONE)
			report_failure(&p->tuple, d.target.port_id, d.reason);
		skb->priority = d.verdict == VERDICT_REJECT ? TAG_REFUSE : TAG_DROP;
		return NEXT;
	}
	if (open_flow(skb, p, &d, epoch))
		return STARTED;
	if (d.needs_relay) {
		report_failure(&p->tuple, d.target.port_id, REASON_TABLE_FULL);
		return DROP;
	}
	if (history == HISTORY_NONE)
		count_unrecorded(d.target.port_id);
	if (!d.target.number)
		pick(&d.target, &p->tuple.src, FOR_FLOW);
	tag_endpoint(skb, d.target.number);
	return NEXT;
}
