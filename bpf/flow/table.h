// The flow table: records in numbered slots, and an index of their legs.
//
// conntrack translates a flow with or without a record. The record is for the relay,
// the bypass, retries and `sluice flows`.
//
// The table needs no daemon. A new flow tries random slots and clears away whatever has
// expired there, so the table can never fill up with the dead.
#pragma once

#include "flow.h"

struct leg_ref {
	__u32 slot, generation;
	__u8 leg;
	// The key names the leg's ends in the opposite order.
	bool reversed;
	__u8 unused[2];
};

// The daemon sets the size of both.
HASH_MAP(flow_records, __u32, struct flow_entry, 1);
HASH_MAP(flow_index, struct tuple, struct leg_ref, LEGS);

// A bit for each slot that may hold a flow, which spares the sweep the others.
#define SLOTS_PER_WORD 64

MAP(flow_slot_bits, BPF_MAP_TYPE_ARRAY, __u32, __u64, 1);

INLINE __u64 *word_of_slot(__u32 slot)
{
	__u32 index = slot / SLOTS_PER_WORD;

	return bpf_map_lookup_elem(&flow_slot_bits, &index);
}

INLINE __u64 bit_of_slot(__u32 slot)
{
	return 1ULL << slot % SLOTS_PER_WORD;
}

INLINE void note_used(__u32 slot)
{
	__u64 *word = word_of_slot(slot);

	if (word)
		__sync_fetch_and_or(word, bit_of_slot(slot));
}

// make_key puts the ends of a tuple in a fixed order, so that one lookup finds a
// leg from either direction. It reports whether it swapped them.
INLINE bool make_key(struct tuple *key, const struct tuple *tuple)
{
	bool reversed = tuple->sport > tuple->dport;

	if (tuple->sport == tuple->dport) {
		const __u64 *src = (const __u64 *)&tuple->src, *dst = (const __u64 *)&tuple->dst;

		reversed = src[0] != dst[0] ? src[0] > dst[0] : src[1] > dst[1];
	}
	orient(key, tuple, reversed);
	return reversed;
}

INLINE struct flow_entry *entry_at(__u32 slot)
{
	return bpf_map_lookup_elem(&flow_records, &slot);
}

INLINE struct flow_entry *entry_of(const struct leg_ref *ref)
{
	struct flow_entry *entry = bpf_map_lookup_elem(&flow_records, &ref->slot);

	return entry && entry->flow.generation == ref->generation ? entry : NULL;
}

// locate finds the leg that has the tuple, and returns its flow's generation or zero.
GLOBAL __u32 locate(const struct tuple *tuple, struct place *place)
{
	struct leg_ref *ref;
	struct tuple key;
	bool reversed;

	if (!tuple || !place)
		return 0;
	reversed = make_key(&key, tuple);
	ref = bpf_map_lookup_elem(&flow_index, &key);
	if (!ref)
		return 0;
	*place = (struct place){ref->slot, ref->leg, ref->reversed != reversed};
	return ref->generation;
}

INLINE struct flow *find_flow(const struct tuple *tuple, struct place *place)
{
	__u32 generation = locate(tuple, place);
	struct flow_entry *entry = generation ? entry_at(place->slot) : NULL;

	return entry && entry->flow.generation == generation ? &entry->flow : NULL;
}

// unindex removes a tuple from the index if it leads to the slot.
GLOBAL int unindex(const struct tuple *tuple, __u32 slot)
{
	struct leg_ref *ref;
	struct tuple key;

	if (!tuple || !tuple->dport)
		return 0;
	make_key(&key, tuple);
	ref = bpf_map_lookup_elem(&flow_index, &key);
	if (ref && ref->slot == slot)
		bpf_map_delete_elem(&flow_index, &key);
	return 0;
}

// index_leg makes one of the flow's legs lead to it. It fails if that is another flow's original leg.
GLOBAL bool index_leg(const struct flow *flow, enum leg leg)
{
	struct leg_ref ref = {.leg = leg}, *holder;
	struct tuple key;

	if (!flow)
		return false;
	ref.slot = flow->slot;
	ref.generation = flow->generation;
	ref.reversed = make_key(&key, &flow->legs[leg & 1]);
	if (!bpf_map_update_elem(&flow_index, &key, &ref, BPF_NOEXIST))
		return true;
	// conntrack gives a translated tuple to one flow at a time, so an earlier holder is over.
	// An entry can also outlive its flow, when one CPU adds a leg as another destroys it.
	holder = bpf_map_lookup_elem(&flow_index, &key);
	if (!holder || (holder->leg == ORIGINAL && entry_of(holder)))
		return false;
	return !bpf_map_update_elem(&flow_index, &key, &ref, BPF_EXIST);
}

// drop_translation forgets the translated leg. It equals the original one where the
// endpoint is also the frontend, and must then stay in the index.
INLINE void drop_translation(struct flow *flow)
{
	if (!same_tuple(&flow->legs[TRANSLATED], &flow->legs[ORIGINAL]))
		unindex(&flow->legs[TRANSLATED], flow->slot);
	flow->legs[TRANSLATED].sport = flow->legs[TRANSLATED].dport = 0;
}

// set_translation records the tuple that conntrack has made of the flow.
GLOBAL int set_translation(struct flow *flow, const struct tuple *translated)
{
	if (!flow || !translated || same_tuple(&flow->legs[TRANSLATED], translated))
		return 0;
	drop_translation(flow);
	flow->legs[TRANSLATED] = *translated;
	index_leg(flow, TRANSLATED);
	return 0;
}

// destroy removes a flow. Its memory may be another's from then on.
GLOBAL int destroy(struct flow *flow)
{
	__u32 generation = flow ? flow->generation : 0, slot;

	// Of several CPUs that want the flow gone, one does the work.
	if (!generation || __sync_val_compare_and_swap(&flow->generation, generation, 0) != generation)
		return 0;
	slot = flow->slot;
	unindex(&flow->legs[ORIGINAL], slot);
	unindex(&flow->legs[TRANSLATED], slot);
	bpf_map_delete_elem(&flow_records, &slot);
	return 0;
}

// How hard a search for a slot has become.
#define ATTEMPTS 64
#define ATTEMPTS_BEFORE_CLOSED 4
#define ATTEMPTS_BEFORE_DOUBTFUL 32

// may_evict reports whether a search has gone on long enough to take the flow's
// place. No search takes that of a flow in use.
GLOBAL bool may_evict(const struct flow *flow, __u32 attempt)
{
	enum flow_state state;
	__u64 silence;

	if (!flow || !flow->generation)
		return false;
	if (has_expired(flow))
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

// random_slot picks from the client's half of the table. Of each pair of slots
// one is the client's, and which one differs between clients. So however many
// flows one client opens, half of any other's slots are out of its reach.
INLINE __u32 random_slot(__u32 client_hash)
{
	__u32 pair = bpf_get_prandom_u32() % (flow_slots / 2);
	__u32 mixed = (client_hash ^ pair) * 0x9e3779b1;

	return 2 * pair + ((mixed ^ mixed >> 15) * 0x85ebca6b >> 31);
}

static const __u64 blank_entry[sizeof(struct flow_entry) / sizeof(__u64)];

// take_slot returns the slot of a new blank flow, or -1.
GLOBAL int take_slot(const union address *client)
{
	__u32 hash = 0;

	if (!client)
		return -1;
	for (int i = 0; i < 4; i++)
		hash = (hash ^ hash >> 16 ^ client->words[i]) * 0xcc9e2d51;
	for (__u32 attempt = 0; attempt < ATTEMPTS; attempt++) {
		__u32 slot = random_slot(hash);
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
	return -1;
}

// new_flow returns a flow that nothing leads to yet.
INLINE struct flow *new_flow(const struct tuple *original)
{
	int slot = take_slot(&original->src);
	struct flow_entry *entry = slot < 0 ? NULL : entry_at(slot);
	struct flow *flow;

	if (!entry)
		return NULL;
	flow = &entry->flow;
	flow->legs[ORIGINAL] = *original;
	flow->slot = slot;
	flow->created = flow->sides[CLIENT].seen = now();
	__sync_lock_test_and_set(&flow->generation, bpf_get_prandom_u32() | 1);
	return flow;
}
