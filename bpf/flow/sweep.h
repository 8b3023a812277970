// The sweep: the daemon's periodic walk through the flow table. It frees expired records sooner than new flows would,
// and finds the connections whose endpoint may have died.
#pragma once

#include "../maps/balancing.h"
#include "conntrack.h"
#include "destroy.h"

enum task { TASK_NONE, TASK_KEEPALIVE, TASK_ABORT };

// An endpoint that has left its Service keeps its connections while it answers. If it falls silent, the daemon sends
// it TCP keepalives, and at last resets the connection.
#define SILENCE_BEFORE_KEEPALIVE (3 * SECOND)
#define SILENCE_BEFORE_ABORT (10 * SECOND)
#define KEEPALIVES_BEFORE_ABORT 3

INLINE enum task check_endpoint(struct flow *flow)
{
	enum flow_state state = state_of(flow);
	__u64 heard = flow->sides[ENDPOINT].seen, time = now();

	if (state == STATE_OPENING || state == STATE_CLOSED || time < heard + SILENCE_BEFORE_KEEPALIVE ||
	    member_of(&flow->target))
		return TASK_NONE;
	// Over loopback the endpoint is a socket of the node, which cannot vanish without a FIN or a reset. No
	// keepalive could be sent to it either.
	if (flags_of_link(flow->captures[CLIENT].ifindex) & LINK_LOOPBACK)
		return TASK_NONE;
	if (flow->keepalives < KEEPALIVES_BEFORE_ABORT || time < heard + SILENCE_BEFORE_ABORT) {
		flow->keepalives += flow->keepalives < KEEPALIVES_BEFORE_ABORT;
		return TASK_KEEPALIVE;
	}
	// The record stays a little longer, because the daemon's resets need it to reach the peers.
	flow->ended = true;
	flow->sides[CLIENT].seen = time;
	report_fault(flow, REASON_ENDPOINT_GONE, CAUSE_NONE);
	return TASK_ABORT;
}

// inspect returns what the daemon should do for the flow.
GLOBAL enum task inspect(struct flow *flow)
{
	if (!flow || protocol_of(flow) != PROTO_TCP || flow->carrier == CARRIER_RELAY)
		return TASK_NONE;
	return check_endpoint(flow);
}

// A connection counts as failed after this long without a SYN-ACK, even if its client keeps trying.
#define LONGEST_HANDSHAKE (5 * SECOND)

// No packet tells of a connection that gets no answer, so the sweep reports it.
INLINE void report_unanswered(struct __sk_buff *skb, const struct flow_entry *entry)
{
	const struct flow *flow = &entry->flow;
	bool left_node;

	if (protocol_of(flow) != PROTO_TCP || flow->answered || flow->ended || entry->log_state & END_REPORTED)
		return;
	// A held connection has no endpoint to blame. If Go gives up on it, that refusal is reported instead.
	if (now() < flow->created + LONGEST_HANDSHAKE || (!flow->target.number && !is_localhost(flow)))
		return;
	left_node = flow->from_node || was_translated(skb, &flow->legs[ORIGINAL]);
	report_fault(flow, REASON_ENDPOINT_FAILED, left_node ? CAUSE_TIMED_OUT : CAUSE_BLOCKED);
}

struct sweep {
	// The end may lie past the table's size, after a change to a smaller one.
	__u32 next, end, live, task;
	// A thorough sweep ignores flow_slot_bits and looks in every slot, since a map migration may have lost bits.
	__u32 thorough;
	__u32 done;
	// Some port uses least-connection, or did so at the last sweep.
	__u32 recounts, unused;
};

// next_entry moves past a slot, or past the rest of its word if none of those is used.
INLINE struct flow_entry *next_entry(struct sweep *sweep)
{
	__u32 slot = sweep->next++;
	__u64 *word = sweep->thorough ? NULL : word_of_slot(slot);
	struct flow_entry *entry;

	if (is_home(slot))
		return entry_at(slot);
	if (word && !(*word & bit_of_slot(slot))) {
		if (*word < bit_of_slot(slot))
			sweep->next = (slot | (SLOTS_PER_WORD - 1)) + 1;
		return NULL;
	}
	entry = entry_at(slot);
	// A new flow may take the slot just before its bit is cleared, so look at the slot again afterwards.
	if (!entry && word) {
		__sync_fetch_and_and(word, ~bit_of_slot(slot));
		entry = entry_at(slot);
	}
	if (entry)
		note_used(slot);
	return entry;
}

// recount moves a flow's count in the map loads into the current era. It also starts or stops counting the flow if its
// port's algorithm has changed.
GLOBAL enum nothing recount(struct flow *flow)
{
	struct balancing *balancing = flow ? find_balancing(flow->target.port_id) : NULL;

	if (!flow)
		return DONE;
	ENSURE(flow->target.counts_load, balancing && balancing->algorithm == ALGORITHM_LEAST_CONNECTION);
	return update_load(flow);
}

struct sweep_context {
	struct __sk_buff *skb;
	struct sweep *sweep;
};

static long sweep_slot(__u32 index, struct sweep_context *context)
{
	struct sweep *sweep = context->sweep;
	struct flow_entry *entry;

	if (sweep->next >= sweep->end && !is_home(sweep->next))
		sweep->next = FIRST_HOME;
	sweep->done = sweep->next >= FIRST_HOME + HOMES;
	if (sweep->done)
		return 1;
	entry = next_entry(sweep);
	if (!entry || !is_live(&entry->flow))
		return 0;
	report_unanswered(context->skb, entry);
	if (has_expired(&entry->flow)) {
		if (ends_with_conntrack(&entry->flow))
			expire_conntrack(context->skb, &entry->flow.legs[ORIGINAL], 0);
		destroy(&entry->flow);
		return 0;
	}
	sweep->live++;
	if (sweep->recounts)
		recount(&entry->flow);
	if (!is_home(entry->flow.slot))
		note_indexed(&entry->flow.legs[ORIGINAL]);
	if (has_leg(&entry->flow, TRANSLATED))
		note_indexed(&entry->flow.legs[TRANSLATED]);
	sweep->task = inspect(&entry->flow);
	return sweep->task != TASK_NONE;
}

// One call holds a CPU for a millisecond or so at most.
#define SLOTS_PER_SWEEP 2048

// sweep_slots goes on from sweep->next, and stops early after a flow with a task.
GLOBAL enum nothing sweep_slots(struct __sk_buff *skb, struct sweep *sweep)
{
	struct sweep_context context = {skb, sweep};

	if (!sweep)
		return DONE;
	bpf_loop(SLOTS_PER_SWEEP, sweep_slot, &context, 0);
	if (sweep->done)
		bpf_loop(FILTER_CELLS, renew_cell, NULL, 0);
	return DONE;
}
