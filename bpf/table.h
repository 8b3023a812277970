// The flow table: records in numbered slots, and an index of their legs.
//
// It needs no daemon. A new flow tries random slots and clears away whatever has
// expired there, so the table can never fill up with the dead.
#pragma once

#include "report.h"

struct leg_ref {
	__u32 slot, generation;
	__u8 leg;
	// The key names the leg's ends in the opposite order.
	bool reversed;
	// Replies on this leg go through the stack as they are, and cross on egress.
	bool crosses_late;
	__u8 unused;
};

// The daemon sets the size of both.
HASH_MAP(flows, __u32, struct flow_entry, 1);
HASH_MAP(legs, struct tuple, struct leg_ref, LEGS);

// A bit for each slot that may hold a flow, which spares the sweep the others.
#define SLOTS_PER_WORD 64

MAP(used_slots, BPF_MAP_TYPE_ARRAY, __u32, __u64, 1);

INLINE __u64 *word_of_slot(__u32 slot)
{
	__u32 index = slot / SLOTS_PER_WORD;

	return bpf_map_lookup_elem(&used_slots, &index);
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

// The legs of handed-off flows that have gone. Netfilter may not have seen them
// end, so the daemon deletes its entries.
struct {
	__uint(type, BPF_MAP_TYPE_QUEUE);
	__uint(max_entries, 16384);
	__type(value, struct tuple);
} departed SEC(".maps");

// Where a packet stands in its flow.
struct place {
	__u32 slot;
	__u8 leg;
	// The side whose direction it travels in.
	__u8 from;
	bool crosses_late;
};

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
	return bpf_map_lookup_elem(&flows, &slot);
}

INLINE struct flow_entry *entry_of(const struct leg_ref *ref)
{
	struct flow_entry *entry = bpf_map_lookup_elem(&flows, &ref->slot);

	return entry && entry->flow.generation == ref->generation ? entry : NULL;
}

INLINE void count_shadows(int change)
{
	struct tallies *tally = only_entry(&tallies);

	if (tally)
		__sync_fetch_and_add(&tally->shadows, change);
}

// locate finds the leg that has the tuple, and returns its flow's generation or zero.
INLINE __u32 locate(const struct tuple *tuple, bool shadow, struct place *place)
{
	struct tuple key;
	bool reversed = make_key(&key, tuple);
	struct leg_ref *ref;

	key.shadow = shadow;
	ref = bpf_map_lookup_elem(&legs, &key);
	if (!ref)
		return 0;
	*place = (struct place){ref->slot, ref->leg, ref->reversed != reversed, ref->crosses_late};
	return ref->generation;
}

// locate_apart keeps the key off the stack of a caller that is already deep.
GLOBAL int locate_apart(const struct tuple *tuple, bool shadow, struct place *place)
{
	return tuple && place ? locate(tuple, shadow, place) : 0;
}

INLINE struct flow_entry *located(__u32 generation, const struct place *place)
{
	struct flow_entry *entry = generation ? entry_at(place->slot) : NULL;

	return entry && entry->flow.generation == generation ? entry : NULL;
}

INLINE struct flow_entry *find_leg(const struct tuple *tuple, struct place *place)
{
	return located(locate_apart(tuple, false, place), place);
}

// locate_packet is the lookup that every packet gets. One that a peer has just
// sent may belong to a remapped flow.
INLINE __u32 locate_packet(const struct tuple *tuple, bool from_peer, struct place *place)
{
	struct tallies *tally = only_entry(&tallies);
	__u32 generation = from_peer && tally && tally->shadows ? locate_apart(tuple, true, place) : 0;

	return generation && place->from == CLIENT ? generation : locate(tuple, false, place);
}

INLINE struct flow_entry *find_flow(const struct tuple *tuple, bool from_peer, struct place *place)
{
	return located(locate_packet(tuple, from_peer, place), place);
}

// unindex removes a tuple from the index if it leads to the slot.
GLOBAL int unindex(const struct tuple *tuple, __u32 slot)
{
	struct leg_ref *ref;
	struct tuple key;

	if (!tuple || !tuple->dport)
		return 0;
	make_key(&key, tuple);
	ref = bpf_map_lookup_elem(&legs, &key);
	if (ref && ref->slot == slot && !bpf_map_delete_elem(&legs, &key) && key.shadow)
		count_shadows(-1);
	return 0;
}

// index_leg makes the tuple lead to the flow. It fails if another flow has it.
GLOBAL int index_leg(const struct flow *flow, const struct tuple *tuple, __u32 leg)
{
	struct leg_ref ref = {.leg = leg}, *holder;
	struct tuple key;

	if (!flow || !tuple)
		return false;
	ref.slot = flow->slot;
	ref.generation = flow->generation;
	ref.crosses_late = leg == MIDDLE && flow->carrier >= CARRIER_DIRECT && !flow->from_node;
	ref.reversed = make_key(&key, tuple);
	if (!bpf_map_update_elem(&legs, &key, &ref, BPF_NOEXIST)) {
		if (key.shadow)
			count_shadows(1);
		return true;
	}
	// An entry can outlive its flow when one CPU adds a leg as another destroys it.
	holder = bpf_map_lookup_elem(&legs, &key);
	return holder && !entry_of(holder) && !bpf_map_update_elem(&legs, &key, &ref, BPF_EXIST);
}

GLOBAL int note_departure(const struct tuple *leg)
{
	struct tuple copy;

	if (!leg)
		return 0;
	copy = *leg;
	return bpf_map_push_elem(&departed, &copy, BPF_EXIST);
}

INLINE void discard(struct flow *flow)
{
	__u32 generation = flow->generation, slot = flow->slot;

	// Of several CPUs that want the flow gone, one does the work.
	if (!generation || __sync_val_compare_and_swap(&flow->generation, generation, 0) != generation)
		return;
	if (flow->carrier == CARRIER_HANDOFF && protocol_of(flow) == PROTO_TCP) {
		note_departure(&flow->legs[MIDDLE]);
		if (!flow->settled)
			note_departure(&flow->legs[OUTER]);
	}
	for (int leg = OUTER; leg < LEGS; leg++)
		unindex(&flow->legs[leg], slot);
	bpf_map_delete_elem(&flows, &slot);
}

// destroy removes a flow. Its memory may be another's from then on.
GLOBAL int destroy(struct flow *flow)
{
	if (flow)
		discard(flow);
	return 0;
}

// How hard a search for a slot or a port has become.
#define ATTEMPTS 64
#define ATTEMPTS_BEFORE_CLOSED 4
#define ATTEMPTS_BEFORE_DOUBTFUL 32

// may_evict reports whether a search has gone on long enough to take the flow's
// place. No search takes that of a flow in use.
GLOBAL int may_evict(const struct flow *flow, __u32 attempt)
{
	enum flow_state state;
	__u64 patience;

	if (!flow || !flow->generation)
		return false;
	if (has_expired(flow))
		return true;
	state = flow_state(flow);
	if (attempt < ATTEMPTS_BEFORE_CLOSED || state == STATE_ESTABLISHED)
		return false;
	if (attempt < ATTEMPTS_BEFORE_DOUBTFUL)
		return state == STATE_CLOSED && now() > last_seen(flow) + SECOND;
	patience = state == STATE_CLOSING ? 15 * MINUTE : state == STATE_OPENING ? SECOND : 0;
	return now() >= last_seen(flow) + patience;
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
		struct flow_entry *holder = bpf_map_lookup_elem(&flows, &slot);

		if (holder) {
			if (!may_evict(&holder->flow, attempt))
				continue;
			destroy(&holder->flow);
		}
		if (!bpf_map_update_elem(&flows, &slot, blank_entry, BPF_NOEXIST)) {
			note_used(slot);
			return slot;
		}
	}
	return -1;
}

// new_flow returns a flow that nothing leads to yet.
INLINE struct flow *new_flow(const struct tuple *outer)
{
	int slot = take_slot(&outer->src);
	struct flow_entry *entry = slot < 0 ? NULL : entry_at(slot);
	struct flow *flow;

	if (!entry)
		return NULL;
	flow = &entry->flow;
	flow->legs[OUTER] = *outer;
	flow->slot = slot;
	flow->created = flow->sides[CLIENT].seen = now();
	__sync_lock_test_and_set(&flow->generation, bpf_get_prandom_u32() | 1);
	return flow;
}
