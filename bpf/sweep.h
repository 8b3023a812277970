// The daemon's round of the flow table. It frees memory sooner than new flows
// would, and finds the connections that need a packet or a conntrack edit.
#pragma once

#include "start.h"

enum chore { CHORE_NONE, CHORE_SETTLE, CHORE_PROBE, CHORE_ABORT };

// An endpoint that has left its Service keeps its connections while it answers.
#define SILENCE_BEFORE_PROBE (3 * SECOND)
#define SILENCE_BEFORE_ABORT (10 * SECOND)
#define PROBES_BEFORE_ABORT 3

INLINE enum chore check_endpoint(struct flow *flow)
{
	enum flow_state state = flow_state(flow);
	__u64 heard = flow->sides[ENDPOINT].seen, time = now();

	if (state == STATE_OPENING || state == STATE_CLOSED || time < heard + SILENCE_BEFORE_PROBE || member_of(flow))
		return CHORE_NONE;
	if (flow->probes < PROBES_BEFORE_ABORT || time < heard + SILENCE_BEFORE_ABORT) {
		flow->probes += flow->probes < PROBES_BEFORE_ABORT;
		return CHORE_PROBE;
	}
	// The entry stays a little longer, to answer a client that misses the reset.
	flow->aborted = flow->ended = true;
	flow->sides[CLIENT].seen = time;
	report_failure(&flow->legs[OUTER], flow->port_id, REASON_ENDPOINT_GONE);
	return CHORE_ABORT;
}

// inspect returns what the daemon should do for the flow.
GLOBAL int inspect(struct flow *flow)
{
	if (!flow || protocol_of(flow) != PROTO_TCP || flow->carrier == CARRIER_RELAY ||
	    flow->carrier == CARRIER_REMAPPED)
		return CHORE_NONE;
	if (flow->carrier == CARRIER_HANDOFF && !flow->settled)
		return CHORE_SETTLE;
	return check_endpoint(flow);
}

struct sweep {
	// The end may lie past the table's size, after a change to a smaller one.
	__u32 next, end, live, chore;
	// A thorough sweep looks in every slot, since a migration may have lost bits.
	__u32 thorough;
};

// next_entry moves past a slot, or past the rest of its word if none of those is used.
INLINE struct flow_entry *next_entry(struct sweep *sweep)
{
	__u32 slot = sweep->next++;
	__u64 *word = sweep->thorough ? NULL : word_of_slot(slot);
	struct flow_entry *entry;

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

static long sweep_slot(__u32 index, struct sweep **at)
{
	struct sweep *sweep = *at;
	struct flow_entry *entry;

	if (sweep->next >= sweep->end)
		return 1;
	entry = next_entry(sweep);
	if (!entry || !entry->flow.generation)
		return 0;
	if (has_expired(&entry->flow)) {
		destroy(&entry->flow);
		return 0;
	}
	sweep->live++;
	sweep->chore = inspect(&entry->flow);
	return sweep->chore != CHORE_NONE;
}

// One call holds a CPU for a millisecond or so at most.
#define SLOTS_PER_SWEEP 2048

// sweep_slots goes on from sweep->next, and stops early after a flow with a chore.
GLOBAL int sweep_slots(struct sweep *sweep)
{
	if (sweep)
		bpf_loop(SLOTS_PER_SWEEP, sweep_slot, &sweep, 0);
	return 0;
}
