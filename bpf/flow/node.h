// The start of a flow from one of the node's own sockets.
//
// No tc hook runs before OUTPUT, so the nftables table draws the first endpoint, and
// the firewall judges the translated packet just as under kube-proxy. Egress then
// learns of the flow from the tag that the table has left on it.
#pragma once

#include "start.h"

// The conntrack entry of an unanswered SYN expires just before the client's first retransmission, at 1 s. So the
// retransmission passes the nat chain, and nftables draws an endpoint again.
#define REDRAW_MILLISECONDS 900

// leaves_choice_to_go reports whether a SYN is to be held, although nftables has given it an endpoint.
INLINE bool leaves_choice_to_go(const struct flow *flow)
{
	return protocol_of(flow) == PROTO_TCP &&
	       (flow->target.proxy_version || outdoes_nftables(find_balancing(flow->target.port_id)));
}

// join_flow gives a flow the endpoint and the tuple that netfilter has chosen for it.
GLOBAL enum nothing join_flow(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	struct endpoint endpoint = {};

	if (!p || !flow)
		return DONE;
	endpoint.address = p->tuple.dst;
	endpoint.port = p->tuple.dport;
	if (flow->carrier == CARRIER_DIRECT && flow->target.number) {
		note_silence(flow);
		begin_waiting(flow);
		count_retry(flow);
	}
	aim(&flow->target, &endpoint);
	set_translation(flow, &p->tuple);
	p->place = (struct place){flow->slot, TRANSLATED, CLIENT};
	note_capture(skb, p, flow);
	if (flow->carrier == CARRIER_RELAY && flow->stage == STAGE_HELD && !leaves_choice_to_go(flow)) {
		flow->stage = STAGE_DIALING;
		flow->last_attempt = !has_second_chance(&flow->target);
	}
	if (flow->carrier == CARRIER_DIRECT && is_syn(p) && may_retry(flow))
		expire_conntrack(skb, &flow->legs[ORIGINAL], REDRAW_MILLISECONDS);
	return DONE;
}

// reaches_listener reports whether a socket of the node would receive a packet that must be refused. As under
// kube-proxy, what the node sends to a NodePort without endpoints is left for the stack to refuse, which it does only
// if no socket has that port.
GLOBAL bool reaches_listener(struct __sk_buff *skb, const struct packet *p)
{
	if (!p || is_reply(skb, &p->tuple))
		return false;
	return find_receiver(skb, &p->tuple, false) != RECEIVER_NONE;
}

// report_localhost_refusal is for a localhost NodePort with no relay behind it, whose packets the stack refuses.
GLOBAL enum nothing report_localhost_refusal(const struct packet *p, __u64 port_id)
{
	__u64 index;

	if (!p)
		return DONE;
	index = (p->ipv6 ? 3 : 0) + (p->tuple.protocol == PROTO_SCTP ? 2 : p->tuple.protocol == PROTO_UDP);
	barrier_var(index);
	if (index < LOCALHOST_KINDS)
		COUNT(localhost_refusals[index], 1);
	return report_failure(&p->tuple, port_id, REASON_RELAY_CLOSED);
}

// start_original decides on a first packet from a socket of the node, and opens its flow. p has the original tuple. If
// translated is set, nftables has already made the DNAT, and find_original has restored that tuple.
GLOBAL enum action start_original(struct __sk_buff *skb, struct packet *p, bool translated)
{
	__u32 epoch = current_epoch();
	struct decision d = {};

	// A macvlan pod's packets leave by the node's link too, and are none of the node's.
	if (!p || decide(skb, p, &d) == VERDICT_PASS || !(address_flags(&p->tuple.src) & ADDRESS_LOCAL)) {
		if (p && d.verdict == VERDICT_PASS && d.reason == REASON_RELAY_CLOSED)
			report_localhost_refusal(p, d.target.port_id);
		return NEXT;
	}
	if (translated || d.needs_relay)
		mind_obstacle(&d, obstacle_on_path(skb, p));
	if (d.verdict == VERDICT_DROP) {
		// A real host may have an address in the Service range, and the node's servers may answer it.
		if (!translated && is_reply(skb, &p->tuple))
			return NEXT;
		// Expire the conntrack entry, or it would keep the flow from getting a DNAT once the rules allow one.
		expire_conntrack(skb, &p->tuple, 0);
		report_failure(&p->tuple, d.target.port_id, d.reason);
		return swallow();
	}
	if (d.verdict == VERDICT_REJECT) {
		bool for_relay = d.needs_relay && !is_loopback(&p->tuple.dst);

		if (for_relay && !translated)
			return refuse_from_egress(skb, p);
		if (!for_relay && !reaches_listener(skb, p))
			return NEXT;
		report_failure(&p->tuple, d.target.port_id, d.reason);
		return DROP;
	}
	// The packet got no DNAT: its conntrack entry is older than the Service, or it met the nftables table just as
	// that was replaced. Expire the entry, so that the next packet is translated. A SYN is kept back, or the stack
	// would refuse it. One without an entry has been exempted from conntrack, and goes on as under kube-proxy.
	if (!translated && !d.needs_relay && !is_loopback(&p->tuple.dst)) {
		bool had_entry = expire_conntrack(skb, &p->tuple, 0);

		return had_entry && p->tuple.protocol == PROTO_TCP ? swallow_for(REASON_RESTARTED) : NEXT;
	}
	if (open_flow(skb, p, &d, epoch))
		return STARTED;
	// Neither a localhost NodePort nor a connection that needs the relay can do without a record.
	if (!translated || d.needs_relay) {
		report_failure(&p->tuple, d.target.port_id, REASON_TABLE_FULL);
		return DROP;
	}
	count_unrecorded(d.target.port_id);
	return NEXT;
}

// find_original replaces p's translated tuple with the original one from conntrack, and stores the translated one in
// wire. It leaves the skb alone, and fails for a packet with no conntrack entry.
GLOBAL bool find_original(struct __sk_buff *skb, struct packet *p, struct tuple *wire)
{
	struct tracking tracking = {};

	if (!p || !wire || !find_conntrack(skb, &p->tuple, true, &tracking) || !tracking.is_reply)
		return false;
	*wire = p->tuple;
	p->tuple = tracking.other;
	return true;
}

GLOBAL __u32 mark_of_socket(struct __sk_buff *skb)
{
	struct bpf_sock *sk = skb->sk;

	sk = sk ? bpf_sk_fullsock(sk) : NULL;
	return sk ? sk->mark : 0;
}

// start_translated handles a first packet of the node that nftables has just translated.
INLINE enum action start_translated(struct __sk_buff *skb, struct packet *p)
{
	struct tuple wire;
	struct flow *flow;

	if (!may_open(p) || !find_original(skb, p, &wire))
		return NEXT;
	flow = find_flow(&p->tuple, &p->place);
	// A SYN that comes again is a retry, by the client or by the relay.
	if (!flow || !is_syn(p) || p->seq != flow->sides[CLIENT].peer.isn || flow->answered || flow->ended) {
		enum action action;

		if (flow)
			destroy(flow);
		action = start_original(skb, p, true);
		flow = action == STARTED ? find_flow(&p->tuple, &p->place) : NULL;
		if (!flow)
			return action == STARTED ? NEXT : action;
		flow->socket_mark = mark_of_socket(skb);
	}
	p->tuple = wire;
	join_flow(skb, p, flow);
	return carry(skb, p, flow);
}

// judge_refusal handles a reset or an ICMP error on loopback, which may be nftables refusing one of the node's own
// clients. The request never reached a tc hook, so the refusal is counted here. nftables does not know the source
// ranges, so if they exclude the client, the refusal is dropped.
GLOBAL enum action judge_refusal(struct __sk_buff *skb, const struct packet *answer)
{
	struct packet request = {.egress = true};
	struct decision d = {.hypothetical = true};

	if (!answer)
		return NEXT;
	orient(&request.tuple, &answer->tuple, true);
	request.ipv6 = answer->ipv6;
	if (decide(skb, &request, &d) == VERDICT_REJECT || d.verdict == VERDICT_DROP)
		report_failure(&request.tuple, d.target.port_id, d.reason);
	return d.verdict == VERDICT_DROP ? DROP : NEXT;
}
