// Choosing an endpoint in the direct lane, and the affinity pins of both lanes.
#pragma once

#include "health.h"

struct pin_key {
	__u64 port_id;
	union address client;
};

struct pin {
	struct endpoint endpoint;
	__u32 unused;
	__u64 time;
};

// It grows when the first Service asks for affinity.
MAP(pins, BPF_MAP_TYPE_LRU_HASH, struct pin_key, struct pin, FIRST_SIZE);
HOLDER(pins);

// find_pin fills in the client's endpoint, if its pin still holds.
GLOBAL bool find_pin(__u64 port_id, const union address *client, struct endpoint *endpoint)
{
	struct pin_key key = {.port_id = port_id};
	struct service *service = find_service(key.port_id);
	struct member *member;
	struct pin *pin;

	if (!client || !endpoint || !service || !service->affinity_seconds)
		return false;
	key.client = *client;
	pin = find_in(&pins_holder, &key);
	if (!pin || pin->time < service->affinity_since || now() > pin->time + service->affinity_seconds * SECOND)
		return false;
	*endpoint = pin->endpoint;
	member = find_member(port_id, &endpoint->address, endpoint->port);
	return member && pin->time >= member->since;
}

GLOBAL bool set_pin(__u64 port_id, const union address *client, const struct endpoint *endpoint)
{
	struct pin_key key = {.port_id = port_id};
	struct pin pin = {.time = now()};
	void *table = only_entry(&pins_holder);

	if (!client || !endpoint || !table)
		return false;
	key.client = *client;
	pin.endpoint = *endpoint;
	return !bpf_map_update_elem(table, &key, &pin, BPF_ANY);
}

enum fitness { UNFIT, FAILING, FIT };

// A search for the endpoint of a client's flow.
struct search {
	union address client;
	// The size of the set to draw from.
	__u32 size;
	// The flow will show whether its endpoint answers, so it may be a failing one's trial.
	bool begins_trial;
	// The best endpoint so far.
	__u8 fitness;
	struct endpoint endpoint;
	__u32 number;
};

INLINE struct search new_search(const struct target *target, const struct service *service, const union address *client)
{
	return (struct search){.client = *client, .size = service->set_size[target->set & 1]};
}

// consider rates an endpoint, and keeps it if it is the best so far. The one that the target has now is failing it.
GLOBAL int consider(const struct target *target, const struct endpoint *endpoint, struct search *search)
{
	struct member *member;
	enum fitness fitness = FIT;

	if (!target || !endpoint || !search)
		return 0;
	member = find_member(target->port_id, &endpoint->address, endpoint->port);
	if (!member || !member->in_set[target->set & 1])
		return 0;
	if (same_endpoint(&target->endpoint, endpoint) || is_avoided(member, &search->client, search->begins_trial))
		fitness = FAILING;
	if (fitness > search->fitness) {
		search->fitness = fitness;
		search->endpoint = *endpoint;
		search->number = member->number;
	}
	return 0;
}

// Random draws spread a failing endpoint's share evenly. The walk that follows
// them is sure to find the last good one of a small set.
#define RANDOM_DRAWS 4
#define MOST_DRAWS 20

// draw finds a random endpoint of the target's set, a fit one if it can.
INLINE void draw(const struct target *target, struct search *search)
{
	struct choice_key key = {.port_id = target->port_id, .set = target->set};

	for (int i = 0; i < MOST_DRAWS && search->size && search->fitness != FIT; i++) {
		struct endpoint *candidate;

		key.index = (i < RANDOM_DRAWS ? bpf_get_prandom_u32() : key.index + 1) % search->size;
		candidate = find_in(&choices_holder, &key);
		if (candidate)
			consider(target, candidate, search);
	}
}

// aim gives the target an endpoint. It fails for one that has left the Service.
GLOBAL bool aim(struct target *target, const struct endpoint *endpoint)
{
	struct member *member =
		target && endpoint ? find_member(target->port_id, &endpoint->address, endpoint->port) : NULL;

	if (!target || !endpoint || !member)
		return false;
	target->endpoint = *endpoint;
	target->number = member->number;
	return true;
}

// pick aims the target at the client's next endpoint, if there is one, and returns its fitness.
GLOBAL enum fitness pick(struct target *target, const union address *client)
{
	struct service *service = target ? find_service(target->port_id) : NULL;
	struct search search;
	bool first;

	if (!target || !client || !service)
		return UNFIT;
	search = new_search(target, service, client);
	search.begins_trial = service->protocol == PROTO_TCP;
	first = !target->number;
	// Other flows' failures do not break a pin. Only that of the flow in hand does.
	if (service->affinity_seconds && first && find_pin(target->port_id, client, &search.endpoint))
		consider(target, &search.endpoint, &search);
	if (search.fitness == UNFIT)
		draw(target, &search);
	if (search.fitness == UNFIT)
		return UNFIT;
	if (service->affinity_seconds && (search.fitness == FIT || first))
		set_pin(target->port_id, client, &search.endpoint);
	target->endpoint = search.endpoint;
	target->number = search.number;
	return search.fitness;
}
