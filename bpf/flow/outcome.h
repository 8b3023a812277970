// What operators are told of a flow: how long its handshake took, which endpoints failed it, and how it ended.
#pragma once

#include "table.h"

// The failures of an endpoint since it last accepted a connection.
struct streak {
	__u64 first, last;
	// The streak is over once the endpoint's answered_at differs from this.
	__u64 answered_at;
	__u32 count, cause;
};

MAP(streaks, BPF_MAP_TYPE_LRU_HASH, struct member_key, struct streak, 4096);

// extend_streak adds a failure to the endpoint's streak. With CAUSE_NONE it does not count one in an existing streak,
// and starts a new streak as CAUSE_TIMED_OUT.
GLOBAL enum nothing extend_streak(const struct target *target, enum cause cause)
{
	struct member_key key = {};
	struct streak *streak, fresh;
	struct member *member;

	if (!target)
		return DONE;
	key.port_id = target->port_id;
	key.endpoint = target->endpoint;
	member = find_in(&members_holder, &key);
	if (!member)
		return DONE;
	streak = bpf_map_lookup_elem(&streaks, &key);
	if (streak && streak->answered_at == member->answered_at) {
		streak->last = now();
		streak->count += cause != CAUSE_NONE;
		streak->cause = cause ?: streak->cause;
		return DONE;
	}
	fresh = (struct streak){now(), now(), member->answered_at, 1, cause ?: CAUSE_TIMED_OUT};
	bpf_map_update_elem(&streaks, &key, &fresh, BPF_ANY);
	return DONE;
}

INLINE enum ending ending_of(const struct flow *flow)
{
	if (flow->sides[CLIENT].peer.flags & STREAM_RESET)
		return ENDING_CLIENT_RESET;
	if (flow->sides[ENDPOINT].peer.flags & STREAM_RESET)
		return ENDING_ENDPOINT_RESET;
	return both_finished(flow) || flow->ended ? ENDING_CLOSED : ENDING_EXPIRED;
}

// log_flow writes a flow into the log of failures or, without a reason, into that of endings.
GLOBAL enum nothing log_flow(const struct flow *flow, enum reason reason, enum cause cause, __u32 handshake_us)
{
	__u32 sequence;
	struct report *report = flow ? begin_report(reason, &sequence) : NULL;
	__u64 end;

	if (!report)
		return DONE;
	report->tuple = flow->legs[ORIGINAL];
	report->port_id = flow->target.port_id;
	report->endpoint = flow->target.endpoint;
	report->reason = reason;
	report->cause = cause;
	report->ending = reason ? ENDING_NONE : ending_of(flow);
	report->carrier = flow->carrier;
	end = reason ? report->time : last_seen(flow);
	report->duration = end > flow->created ? end - flow->created : 0;
	report->bytes[CLIENT] = flow->sides[CLIENT].bytes;
	report->bytes[ENDPOINT] = flow->sides[ENDPOINT].bytes;
	report->handshake_us = handshake_us;
	end_report(report, sequence);
	return DONE;
}

// claim_ending sets END_REPORTED and returns the previous log_state. So of several CPUs that see a flow end, only one
// finds the flag clear and reports the end.
INLINE __u32 claim_ending(const struct flow *flow)
{
	struct flow_entry *entry = entry_at(flow->slot);

	return entry ? __sync_fetch_and_or(&entry->log_state, END_REPORTED) : END_REPORTED;
}

// report_ending logs the end of a flow, unless that or its failure has been logged. It is for a watched node.
GLOBAL enum nothing report_ending(const struct flow *flow)
{
	__u32 state = flow && !flow->branch ? claim_ending(flow) : END_REPORTED;

	return state & END_REPORTED ? DONE : log_flow(flow, REASON_NONE, CAUSE_NONE, state);
}

// report_fault counts and logs what has gone wrong with a flow. The cause is for an endpoint's
// fault. Every reason but REASON_DIAL_FAILED ends the flow for its client, and is reported once.
GLOBAL enum nothing report_fault(const struct flow *flow, enum reason reason, enum cause cause)
{
	bool final = reason != REASON_DIAL_FAILED;
	__u32 state = flow && final ? claim_ending(flow) : 0;

	if (!flow || state & END_REPORTED)
		return DONE;
	log_flow(flow, reason, cause, state);
	if (cause) {
		COUNT(dial_failures[cause % CAUSES], 1);
		METER(flow->target.port_id, dial_failures[cause % CAUSES], 1);
	}
	// A firewall that keeps a client out is doing its job.
	if (cause == CAUSE_BLOCKED)
		return DONE;
	if (cause && cause != CAUSE_RESET)
		extend_streak(&flow->target, cause);
	if (final && cause)
		COUNT(failed_flows[cause % CAUSES], 1);
	if (final)
		count_failure(flow->target.port_id, reason);
	return DONE;
}

// cause_of_refusal reads a reset or an ICMP error.
GLOBAL enum cause cause_of_refusal(struct __sk_buff *skb, const struct packet *p)
{
	const __u16 port_unreachable = p && p->ipv6 ? 1 << 8 | 4 : 3 << 8 | 3;
	__be16 type_and_code = 0;

	if (!p || !is_error(p))
		return CAUSE_REFUSED;
	bpf_skb_load_bytes(skb, p->l3 - sizeof(struct icmp_header), &type_and_code, sizeof(type_and_code));
	return bpf_ntohs(type_and_code) == port_unreachable ? CAUSE_REFUSED : CAUSE_UNREACHABLE;
}

// time_handshake records how long the client has waited for a SYN-ACK, over all attempts. It is for a metered node.
GLOBAL enum nothing time_handshake(__u32 slot)
{
	struct flow_entry *entry = entry_at(slot);
	__u64 time = bpf_ktime_get_ns(), took;
	struct member *member;
	__u32 bucket = 0;

	if (!entry || time < entry->flow.created)
		return DONE;
	took = MIN((time - entry->flow.created) / 1000 + 1, END_REPORTED - 1);
	entry->log_state = took;
	// Count the bounds that are below took: for each, the subtraction wraps and sets the top bit. A branch would
	// multiply the paths that the verifier must check.
	for (int i = 0; i < HANDSHAKE_BUCKETS - 1; i++)
		bucket += (((__u64)FIRST_BOUND_US << i) - took) >> 63;
	meter_at(entry->flow.target.port_id, __builtin_offsetof(struct meter, handshakes[bucket]), 1);
	meter_at(entry->flow.target.port_id, offsetof(struct meter, handshakes_us), took);
	// After a retry, most of the time was another endpoint's.
	member = entry->flow.retries || entry->flow.attempt > 1 ? NULL : member_of(&entry->flow.target);
	if (member)
		member->handshake_us = member->handshake_us ? (7ULL * member->handshake_us + took) / 8 : took;
	return DONE;
}

// is_reset_unheard reports whether the endpoint has reset a connection that it had accepted, before
// it sent any data and while the client still wanted some.
INLINE bool is_reset_unheard(const struct flow *flow)
{
	const struct stream *endpoint = &flow->sides[ENDPOINT].peer;

	return (endpoint->flags & (STREAM_SYN | STREAM_RESET)) == (STREAM_SYN | STREAM_RESET) &&
	       endpoint->end == endpoint->isn + 1 && !(flow->sides[CLIENT].peer.flags & (STREAM_FIN | STREAM_RESET));
}

// note_outcome reports the end or the failure that a flow's latest packet has brought, if any.
GLOBAL enum nothing note_outcome(const struct flow *flow)
{
	if (!flow || protocol_of(flow) != PROTO_TCP)
		return DONE;
	if (is_reset_unheard(flow) && !flow->branch)
		return report_fault(flow, REASON_ENDPOINT_FAILED, CAUSE_RESET);
	return is_watched() && ending_of(flow) != ENDING_EXPIRED ? report_ending(flow) : DONE;
}

// mind_outcome calls note_outcome only for a reset, or for a FIN while a tool watches, so most packets cost no call.
INLINE void mind_outcome(const struct packet *p, const struct flow *flow)
{
	if (p->flags & TCP_RST || (p->flags & TCP_FIN && is_watched()))
		note_outcome(flow);
}
