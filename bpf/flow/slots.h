// Finding room for a new flow.
//
// This needs no daemon. A new flow tries random slots and destroys any expired record that it finds there, so expired
// records can never fill the table.
#pragma once

#include "destroy.h"

// A search tries up to ATTEMPTS slots. At first it evicts only expired flows, then closed ones as well, and at last
// those that are silent but may still be alive.
#define ATTEMPTS 64
#define ATTEMPTS_BEFORE_CLOSED 4
#define ATTEMPTS_BEFORE_DOUBTFUL 32

// may_evict reports whether a search that has tried so many slots may take this flow's. A flow that is in use is never
// evicted.
GLOBAL bool may_evict(const struct flow *flow, __u32 attempt)
{
	enum flow_state state;
	__u64 silence;

	if (!flow || !is_live(flow))
		return false;
	if (has_expired(flow))
		return true;
	// A silent UDP flow can do without its record, because conntrack remembers its endpoint. A localhost NodePort's
	// flow has no DNAT, and so cannot.
	if (protocol_of(flow) == PROTO_UDP && !flow->dials_from_node && attempt >= ATTEMPTS_BEFORE_DOUBTFUL &&
	    now() > last_seen(flow) + 10 * SECOND)
		return true;
	state = state_of(flow);
	if (attempt < ATTEMPTS_BEFORE_CLOSED || state == STATE_ESTABLISHED)
		return false;
	if (attempt < ATTEMPTS_BEFORE_DOUBTFUL)
		return state == STATE_CLOSED && now() > last_seen(flow) + SECOND;
	// A spliced connection cannot do without its record, even before its client has spoken.
	silence = state == STATE_CLOSED ? 0 : state == STATE_CLOSING || is_spliced(flow) ? 15 * MINUTE : SECOND;
	return now() >= last_seen(flow) + silence;
}

// slot_of_pair picks from the client's half of the table. Of each pair of slots
// one is the client's, and which one differs between clients. So however many
// flows one client opens, half of any other's slots are out of its reach.
INLINE __u32 slot_of_pair(__u32 pair, __u32 client_hash)
{
	__u32 mixed = (client_hash ^ pair) * 0x9e3779b1;

	return 2 * pair + ((mixed ^ mixed >> 15) * 0x85ebca6b >> 31);
}

static const __u64 blank_entry[sizeof(struct flow_entry) / sizeof(__u64)];

// The number of a slot, or NO_SLOT.
typedef int slot_or_none;
#define NO_SLOT (-1)

// take_slot returns the slot of a new blank flow, or NO_SLOT. If the caller has just freed a slot, that slot's pair is
// tried first, because the freed hash bucket is still in the CPU's cache.
GLOBAL slot_or_none take_slot(const union address *client, slot_or_none freed)
{
	__u32 hash = 0;

	if (!client)
		return NO_SLOT;
	for (int i = 0; i < 4; i++)
		hash = (hash ^ hash >> 16 ^ client->words[i]) * 0xcc9e2d51;
	for (__u32 attempt = 0; attempt < ATTEMPTS; attempt++) {
		__u32 pair = attempt || freed == NO_SLOT ? bpf_get_prandom_u32() : (__u32)freed / 2;
		__u32 slot = slot_of_pair(pair % (flow_slots / 2), hash);
		struct flow_entry *holder = bpf_map_lookup_elem(&flow_records, &slot);

		if (holder) {
			if (!may_evict(&holder->flow, attempt))
				continue;
			destroy(&holder->flow);
		}
		if (!bpf_map_update_elem(&flow_records, &slot, blank_entry, BPF_NOEXIST)) {
			note_used(slot);
			return slot;
		}
	}
	return NO_SLOT;
}

INLINE void begin_flow(struct flow *flow, const struct tuple *original, __u32 slot)
{
	flow->legs[ORIGINAL] = *original;
	flow->slot = slot;
	flow->created = flow->sides[CLIENT].seen = now();
}

INLINE void make_live(struct flow *flow)
{
	__sync_lock_test_and_set(&flow->generation, bpf_get_prandom_u32() | 1);
}

// new_flow returns a new flow in flow_records. Packets cannot find it until it is indexed.
INLINE struct flow *new_flow(const struct tuple *original, slot_or_none freed)
{
	slot_or_none slot = take_slot(&original->src, freed);
	struct flow_entry *entry = slot < 0 ? NULL : entry_at(slot);

	if (!entry)
		return NULL;
	begin_flow(&entry->flow, original, slot);
	make_live(&entry->flow);
	return &entry->flow;
}

// is_over reports whether a connection has no more use for its record.
INLINE bool is_over(const struct flow *flow)
{
	// After a reset, Go's sockets may still have segments to send.
	if (flow->carrier == CARRIER_RELAY)
		return has_closed_in_order(flow);
	return !flow->ended && tcp_state(flow) == STATE_CLOSED;
}

// Homes add to the table's capacity, so a table that is configured smaller than this does not use them.
#define SMALLEST_WITH_HOMES (8 * HOMES)

// claim_home empties a home for a new connection, and reports whether it could. The connection
// is found there once it has been made live.
GLOBAL bool claim_home(__u32 cell)
{
	struct flow_entry *home = flow_slots >= SMALLEST_WITH_HOMES ? home_at(cell) : NULL;
	struct flow *flow;

	if (!home)
		return false;
	flow = &home->flow;
	if (is_live(flow) && (is_over(flow) || has_expired(flow)))
		destroy(flow);
	if (flow->generation || __sync_val_compare_and_swap(&flow->generation, 0, CLAIMED))
		return false;
	// Clear all but the slot and the generation. If the generation were zero, another CPU could claim the home.
	__builtin_memset(flow, 0, offsetof(struct flow, slot));
	__builtin_memset(&flow->epoch, 0, sizeof(*flow) - offsetof(struct flow, epoch));
	home->log_state = 0;
	return true;
}

// new_flow_at_home returns NULL if another connection lives there.
INLINE struct flow *new_flow_at_home(const struct tuple *original)
{
	__u32 cell = cell_of(hash_of(original));
	struct flow_entry *home = claim_home(cell) ? home_at(cell) : NULL;

	if (!home)
		return NULL;
	begin_flow(&home->flow, original, FIRST_HOME + cell);
	return &home->flow;
}

// publish lets packets find a new flow. It fails if another CPU was quicker with the same tuple.
INLINE bool publish(struct flow *flow)
{
	if (!is_home(flow->slot))
		return index_leg(flow, ORIGINAL);
	note_resident(&flow->legs[ORIGINAL]);
	make_live(flow);
	return true;
}
