// The flow table: records in numbered slots, and an index of their legs.
//
// conntrack translates a flow with or without a record. The record is for the relay,
// the bypass, retries and `sluice flows`.
//
// Most records are in the hash map flow_records. But each TCP connection also has a "home": the record in the small
// array flow_homes at the hash of its tuple. If its home is free the connection uses it, and needs no allocation and no
// index entry for its original leg. That halves what eBPF adds to the cost of a short connection.
#pragma once

#include "filter.h"
#include "load.h"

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

// Homes have slot numbers too. These start above the highest that flow_records can have.
enum home_slots { FIRST_HOME = 1 << 22, HOMES = FILTER_CELLS };

// BPF_F_MMAPABLE makes the array start on a page boundary, which aligns the records with cache lines.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__uint(max_entries, HOMES);
	__type(key, __u32);
	__type(value, struct flow_entry);
} flow_homes SEC(".maps");

INLINE bool is_home(__u32 slot)
{
	return slot >= FIRST_HOME;
}

INLINE struct flow_entry *home_at(__u32 cell)
{
	return bpf_map_lookup_elem(&flow_homes, &cell);
}

// A bitmap of the slots that may hold a flow, so that the sweep can skip the empty ones.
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
	return is_home(slot) ? home_at(slot - FIRST_HOME) : bpf_map_lookup_elem(&flow_records, &slot);
}

INLINE struct flow_entry *entry_of(const struct leg_ref *ref)
{
	struct flow_entry *entry = entry_at(ref->slot);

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

// find_at_home returns the connection that has the tuple for its original leg, if that lives in its home.
INLINE struct flow *find_at_home(const struct tuple *tuple, __u32 hash, struct place *place)
{
	struct flow_entry *home = tuple->protocol == PROTO_TCP ? home_at(cell_of(hash)) : NULL;
	const struct tuple *leg;
	bool forward;

	if (!home || !is_live(&home->flow))
		return NULL;
	leg = &home->flow.legs[ORIGINAL];
	forward = same_tuple(leg, tuple);
	if (!forward && !is_reverse_of(leg, tuple))
		return NULL;
	*place = (struct place){FIRST_HOME + cell_of(hash), ORIGINAL, forward ? CLIENT : ENDPOINT};
	return &home->flow;
}

INLINE struct flow *find_flow(const struct tuple *tuple, struct place *place)
{
	__u32 hash = hash_of(tuple), generation;
	struct cell *cell = filter_cell(cell_of(hash));
	struct flow_entry *entry;
	struct flow *flow;

	if (!cell)
		return NULL;
	flow = cell->resident == hash ? find_at_home(tuple, hash, place) : NULL;
	if (flow || !(cell->bits & bit_of(hash)))
		return flow;
	generation = locate(tuple, place);
	entry = generation ? entry_at(place->slot) : NULL;
	return entry && entry->flow.generation == generation ? &entry->flow : NULL;
}

// unindex removes a tuple from the index if it leads to the slot.
GLOBAL enum nothing unindex(const struct tuple *tuple, __u32 slot)
{
	struct leg_ref *ref;
	struct tuple key;

	if (!tuple || !tuple->dport)
		return DONE;
	make_key(&key, tuple);
	ref = bpf_map_lookup_elem(&flow_index, &key);
	if (ref && ref->slot == slot)
		bpf_map_delete_elem(&flow_index, &key);
	return DONE;
}

// index_leg adds one of the flow's legs to flow_index. It fails if the tuple is another flow's original leg.
GLOBAL bool index_leg(const struct flow *flow, enum leg leg)
{
	struct leg_ref ref = {.leg = leg}, *holder;
	struct tuple key;

	if (!flow)
		return false;
	ref.slot = flow->slot;
	ref.generation = flow->generation;
	ref.reversed = make_key(&key, &flow->legs[leg & 1]);
	note_indexed(&key);
	if (!bpf_map_update_elem(&flow_index, &key, &ref, BPF_NOEXIST))
		return true;
	// conntrack gives a translated tuple to one flow at a time, so a flow that had it before has ended. An index
	// entry can also outlive its flow, when one CPU adds a leg as another destroys the flow.
	holder = bpf_map_lookup_elem(&flow_index, &key);
	if (!holder || (holder->leg == ORIGINAL && entry_of(holder)))
		return false;
	return !bpf_map_update_elem(&flow_index, &key, &ref, BPF_EXIST);
}

// drop_translation forgets the translated leg. If the endpoint is also the frontend, both legs have the same tuple and
// share one index entry, which must stay.
INLINE void drop_translation(struct flow *flow)
{
	if (!same_tuple(&flow->legs[TRANSLATED], &flow->legs[ORIGINAL]))
		unindex(&flow->legs[TRANSLATED], flow->slot);
	flow->legs[TRANSLATED].sport = flow->legs[TRANSLATED].dport = 0;
}

// set_translation records the tuple that conntrack has made of the flow.
GLOBAL enum nothing set_translation(struct flow *flow, const struct tuple *translated)
{
	if (!flow || !translated || same_tuple(&flow->legs[TRANSLATED], translated))
		return DONE;
	drop_translation(flow);
	flow->legs[TRANSLATED] = *translated;
	index_leg(flow, TRANSLATED);
	return DONE;
}
