// The daemon's round of the flow table. It frees memory sooner than new flows
// would, and finds the connections whose endpoint may have died.
#pragma once

#include "../maps/balancing.h"
#include "table.h"

enum chore { CHORE_NONE, CHORE_PROBE, CHORE_ABORT };

// An endpoint that has left its Service keeps its connections while it answers.
#define SILENCE_BEFORE_PROBE (3 * SECOND)
#define SILENCE_BEFORE_ABORT (10 * SECOND)
#define PROBES_BEFORE_ABORT 3

INLINE enum chore check_endpoint(struct flow *flow)
{
	enum flow_state state = state_of(flow);
	__u64 heard = flow->sides[ENDPOINT].seen, time = now();

	if (state == STATE_OPENING || state == STATE_CLOSED || time < heard + SILENCE_BEFORE_PROBE ||
	    member_of(&flow->target))
		return CHORE_NONE;
	// An endpoint on the node cannot fall silent, and no probe could be sent to it.
	if (flags_of_link(flow->captures[CLIENT].ifindex) & LINK_LOOPBACK)
		return CHORE_NONE;
	if (flow->probes < PROBES_BEFORE_ABORT || time < heard + SILENCE_BEFORE_ABORT) {
		flow->probes += flow->probes < PROBES_BEFORE_ABORT;
		return CHORE_PROBE;
	}
	// The record stays a little longer, to carry the resets.
	flow->ended = true;
	flow->sides[CLIENT].seen = time;
	report_failure(&flow->legs[ORIGINAL], flow->target.port_id, REASON_ENDPOINT_GONE);
	return CHORE_ABORT;
}

// inspect returns what the daemon should do for the flow.
GLOBAL enum chore inspect(struct flow *flow)
{
	if (!flow || protocol_of(flow) != PROTO_TCP || flow->carrier == CARRIER_RELAY)
		return CHORE_NONE;
	return check_endpoint(flow);
}

struct sweep {
	// The end may lie past the table's size, after a change to a smaller one.
	__u32 next, end, live, chore;
	// A thorough sweep looks in every slot, since a migration may have lost bits.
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
	// A new flow may come before the bit is cleared, so the slot gets another look.
	if (!entry && word) {
		__sync_fetch_and_and(word, ~bit_of_slot(slot));
		entry = entry_at(slot);
	}
	if (entry)
		note_used(slot);
	return entry;
}

// recount moves a flow into the present era. It also follows a change of its port's algorithm.
GLOBAL int recount(struct flow *flow)
{
	struct balancing *balancing = flow ? find_balancing(flow->target.port_id) : NULL;

	if (!flow)
		return 0;
	ENSURE(flow->target.counts_load, balancing && balancing->algorithm == ALGORITHM_LEAST_CONNECTION);
	return update_load(flow);
}

static long sweep_slot(__u32 index, struct sweep **at)
{
	struct sweep *sweep = *at;
	struct flow_entry *entry;

	if (sweep->next >= sweep->end && !is_home(sweep->next))
		sweep->next = FIRST_HOME;
	sweep->done = sweep->next >= FIRST_HOME + HOMES;
	if (sweep->done)
		return 1;
	entry = next_entry(sweep);
	if (!entry || !is_live(&entry->flow))
		return 0;
	if (has_expired(&entry->flow)) {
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
	sweep->chore = inspect(&entry->flow);
	return sweep->chore != CHORE_NONE;
}

// One call holds a CPU for a millisecond or so at most.
#define SLOTS_PER_SWEEP 2048

// sweep_slots goes on from sweep->next, and stops early after a flow with a chore.
GLOBAL int sweep_slots(struct sweep *sweep)
{
	if (!sweep)
		return 0;
	bpf_loop(SLOTS_PER_SWEEP, sweep_slot, &sweep, 0);
	if (sweep->done)
		bpf_loop(FILTER_CELLS, renew_cell, NULL, 0);
	return 0;
}
