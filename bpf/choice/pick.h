// Choosing an endpoint in the direct lane, and the affinity pins of both lanes.
#pragma once

#include "../maps/services.h"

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

// fitness rates an endpoint for a flow. The one that its target has now is failing it.
GLOBAL enum fitness fitness(const struct target *target, const struct endpoint *endpoint)
{
	struct member *member;

	if (!target || !endpoint)
		return UNFIT;
	member = find_member(target->port_id, &endpoint->address, endpoint->port);
	if (!member || !member->in_set[target->set & 1])
		return UNFIT;
	return same_endpoint(&target->endpoint, endpoint) || now() < member->shunned_until ? FAILING : FIT;
}

// Random draws spread a failing endpoint's share evenly. The walk that follows
// them is sure to find the last good one of a small set.
#define RANDOM_DRAWS 4
#define MOST_DRAWS 20

// draw fills in a random endpoint of the target's set, a fit one if it can, and returns its fitness.
GLOBAL enum fitness draw(const struct target *target, struct endpoint *endpoint)
{
	struct service *service = target ? find_service(target->port_id) : NULL;
	enum fitness best = UNFIT;
	struct choice_key key = {};
	__u32 size;

	if (!target || !endpoint || !service)
		return UNFIT;
	key.port_id = target->port_id;
	key.set = target->set;
	size = service->set_size[target->set & 1];
	for (int i = 0; size && i < MOST_DRAWS && best != FIT; i++) {
		struct endpoint *candidate;
		enum fitness rating;

		key.index = (i < RANDOM_DRAWS ? bpf_get_prandom_u32() : key.index + 1) % size;
		candidate = find_in(&choices_holder, &key);
		rating = candidate ? fitness(target, candidate) : UNFIT;
		if (candidate && rating > best) {
			*endpoint = *candidate;
			best = rating;
		}
	}
	return best;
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

// pick aims the target at the client's next endpoint, and reports whether there is one.
GLOBAL bool pick(struct target *target, const union address *client)
{
	struct service *service = target ? find_service(target->port_id) : NULL;
	enum fitness rating = UNFIT;
	struct endpoint endpoint = {};
	bool first;

	if (!target || !client || !service)
		return false;
	first = !target->number;
	// Other clients' failures do not break a pin. Only the client's own does.
	if (service->affinity_seconds && first && find_pin(target->port_id, client, &endpoint))
		rating = fitness(target, &endpoint);
	if (rating == UNFIT)
		rating = draw(target, &endpoint);
	if (service->affinity_seconds && (rating == FIT || (rating == FAILING && first)))
		set_pin(target->port_id, client, &endpoint);
	return rating != UNFIT && aim(target, &endpoint);
}

#define AVOID_TIME (5 * SECOND)

// avoid_endpoint keeps new flows from the target's endpoint for a while. One that has
// answered anyone since the given time is spared: a policy may keep just this client out.
GLOBAL int avoid_endpoint(const struct target *target, __u64 unless_answered_since)
{
	struct member *member = target ? member_of(target) : NULL;

	if (member && member->answered_at <= unless_answered_since)
		member->shunned_until = now() + AVOID_TIME;
	return 0;
}

// trust_endpoint records that the target's endpoint has answered.
GLOBAL int trust_endpoint(const struct target *target)
{
	struct member *member = target ? member_of(target) : NULL;
	__u64 time = now();

	// Most connections write nothing, so the CPUs do not fight over the entry.
	if (member && member->answered_at != time) {
		member->answered_at = time;
		member->shunned_until = 0;
	}
	return 0;
}
