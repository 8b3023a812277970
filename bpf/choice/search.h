// A search for the endpoint of a client's flow. An algorithm offers candidates, and the search keeps the best.
#pragma once

#include "../maps/balancing.h"
#include "../maps/loads.h"
#include "health.h"

enum fitness {
	UNFIT,
	FAILING,
	// It is in its slow start and has lost the lottery in consider, so it gets the flow only if none is FIT.
	WARMING,
	FIT,
};

enum purpose {
	// A flow will go to the endpoint, which gets the client's pin.
	FOR_FLOW,
	// The same choice, with no effect on any later one.
	FOR_EXPLANATION,
	// Go minds affinity and the spare set itself, and wants a draw from just the target's set.
	FOR_RELAY,
};

struct search {
	__u64 port_id;
	union address client;
	// The number of the endpoint that has just failed the flow, or zero.
	__u32 failed;
	// The best endpoint so far. Among equally fit ones, the lower rank is the better.
	struct endpoint endpoint;
	__u64 rank;
	__u32 number;
	__u8 fitness;
	// The best endpoint has been avoided lately, so the flow may be its trial.
	bool may_be_avoided : 1;
	// What the port asks for: affinity, anything in the map balancings, a slow start, and two of the algorithms.
	bool pins : 1, is_balanced : 1, warms : 1, ranks_by_load : 1, hashes : 1;
	__u8 purpose : 2;
	__u8 set;
	// How many different fit endpoints have been offered, up to two.
	__u8 rivals;
};

INLINE struct search new_search(const struct target *target, const union address *client)
{
	return (struct search){
		.port_id = target->port_id, .client = *client, .failed = target->number, .set = target->set};
}

#define FULL_SHARE 1024
#define FIRST_SHARE (FULL_SHARE / 10)

INLINE __u32 share_after(__u64 since, __u64 time, __u64 slow_start)
{
	__u64 age = time > since ? time - since : 0;

	return age >= slow_start ? FULL_SHARE : FIRST_SHARE + (FULL_SHARE - FIRST_SHARE) * age / slow_start;
}

// share_of returns how much of its weight an endpoint in slow start has by now, out of FULL_SHARE. The share is
// relative to that of the set's oldest endpoint, so if all endpoints are equally new, each has its full weight.
INLINE __u32 share_of(const struct search *search, const struct member *member)
{
	struct balancing *balancing = search->warms ? find_balancing(search->port_id) : NULL;
	__u64 time;

	if (!balancing)
		return FULL_SHARE;
	time = now();
	return share_after(member->since, time, balancing->slow_start) * FULL_SHARE /
	       share_after(line_of(balancing, search->set)->oldest, time, balancing->slow_start);
}

// consider rates a candidate, keeps it if it is the best so far, and returns its fitness. An endpoint
// in its slow start takes the flow only if the lottery number, a random one, falls within its share.
GLOBAL enum fitness consider(struct search *search, const struct endpoint *endpoint, __u64 rank, __u32 lottery)
{
	struct member *member;
	enum fitness fitness;
	__u32 share;

	if (!search || !endpoint)
		return UNFIT;
	member = find_member(search->port_id, &endpoint->address, endpoint->port);
	if (!member || !is_in_set(member, search->set))
		return UNFIT;
	share = share_of(search, member);
	fitness = lottery % FULL_SHARE < share ? FIT : WARMING;
	if (member->number == search->failed || is_avoided(member, &search->client))
		fitness = FAILING;
	if (search->ranks_by_load)
		rank = (load_of(member->number) << 36) / ((__u64)member->weight * share ?: 1);
	if (fitness == FIT && member->number != search->number && search->rivals < 2)
		search->rivals++;
	if (fitness > search->fitness || (fitness == search->fitness && rank < search->rank)) {
		search->fitness = fitness;
		search->rank = rank;
		search->endpoint = *endpoint;
		search->number = member->number;
		search->may_be_avoided = member->avoided_by_some || member->ejected_until;
	}
	return fitness;
}

// The first RANDOM_DRAWS draws are random, which spreads a failing endpoint's flows evenly over the others. The rest
// take consecutive indexes, and so are sure to find the last good endpoint of a small set.
#define RANDOM_DRAWS 4
#define MOST_DRAWS 20

// draw_evenly offers endpoints from a set of the given size, ignoring weights, until one is not failing.
GLOBAL enum nothing draw_evenly(struct search *search, __u32 size)
{
	struct choice_key key;

	if (!search)
		return DONE;
	key = (struct choice_key){.port_id = search->port_id, .set = search->set};
	for (int i = 0; i < MOST_DRAWS && size && search->fitness <= FAILING; i++) {
		struct endpoint *candidate;

		key.index = (i < RANDOM_DRAWS ? bpf_get_prandom_u32() : key.index + 1) % size;
		candidate = find_in(&choices_holder, &key);
		if (candidate)
			consider(search, candidate, -1, 0);
	}
	return DONE;
}
