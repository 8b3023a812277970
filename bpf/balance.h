// Choosing an endpoint in the direct lane, and the affinity pins of both lanes.
#pragma once

#include "flow.h"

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
GLOBAL int find_pin(__u64 port_id, const union address *client, struct endpoint *endpoint)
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

GLOBAL int set_pin(__u64 port_id, const union address *client, const struct endpoint *endpoint)
{
	struct pin_key key = {.port_id = port_id};
	struct pin pin = {.time = now()};
	void *table = only_entry(&pins_holder);

	if (!client || !endpoint || !table)
		return -1;
	key.client = *client;
	pin.endpoint = *endpoint;
	return bpf_map_update_elem(table, &key, &pin, BPF_ANY);
}

enum fitness { UNFIT, FAILING, FIT };

// fitness rates an endpoint for the flow. The one that it has is failing it.
GLOBAL int fitness(const struct flow *flow, const struct endpoint *endpoint)
{
	struct member *member;

	if (!flow || !endpoint)
		return UNFIT;
	member = find_member(flow->port_id, &endpoint->address, endpoint->port);
	if (!member || !member->in_set[flow->set & 1])
		return UNFIT;
	return leads_to(&flow->legs[MIDDLE], endpoint) || now() < member->shunned_until ? FAILING : FIT;
}

// Random draws spread a failing endpoint's share evenly. The walk that follows
// them is sure to find the last good one of a small set.
#define RANDOM_DRAWS 4
#define MOST_DRAWS 20

// draw fills in a random endpoint of the flow's set, a fit one if it can, and
// returns its fitness.
GLOBAL int draw(const struct flow *flow, __u32 set_size, struct endpoint *endpoint)
{
	struct choice_key key = {};
	int best = UNFIT;

	if (!flow || !endpoint || !set_size)
		return UNFIT;
	key.port_id = flow->port_id;
	key.set = flow->set;
	for (int i = 0; i < MOST_DRAWS && best != FIT; i++) {
		struct endpoint *candidate;
		int rating;

		key.index = (i < RANDOM_DRAWS ? bpf_get_prandom_u32() : key.index + 1) % set_size;
		candidate = find_in(&choices_holder, &key);
		rating = candidate ? fitness(flow, candidate) : UNFIT;
		if (candidate && rating > best) {
			*endpoint = *candidate;
			best = rating;
		}
	}
	return best;
}

// pick chooses the flow's next endpoint, and returns its fitness.
GLOBAL int pick(const struct flow *flow, struct endpoint *endpoint)
{
	struct service *service;
	const union address *client;
	int rating = UNFIT;

	if (!flow || !endpoint)
		return UNFIT;
	service = find_service(flow->port_id);
	if (!service)
		return UNFIT;
	client = &flow->legs[OUTER].src;
	// Other clients' failures do not break a pin. Only the client's own does.
	if (service->affinity_seconds && !has_leg(flow, MIDDLE) && find_pin(flow->port_id, client, endpoint))
		rating = fitness(flow, endpoint);
	if (rating == UNFIT)
		rating = draw(flow, service->set_size[flow->set & 1], endpoint);
	if (service->affinity_seconds && (rating == FIT || (rating == FAILING && !has_leg(flow, MIDDLE))))
		set_pin(flow->port_id, client, endpoint);
	return rating;
}

#define SHUN_TIME (5 * SECOND)

INLINE struct member *member_of(const struct flow *flow)
{
	return find_member(flow->port_id, &flow->legs[MIDDLE].dst, flow->legs[MIDDLE].dport);
}

// shun keeps new flows from the flow's endpoint for a while. Silence does not count
// against one that answers others: a policy may be keeping just this client out.
GLOBAL int shun(const struct flow *flow, bool refused)
{
	struct member *member = flow ? member_of(flow) : NULL;

	if (flow && member && (refused || member->answered_at <= flow->knocked))
		member->shunned_until = now() + SHUN_TIME;
	return 0;
}

GLOBAL int vouch(const struct flow *flow)
{
	struct member *member = flow ? member_of(flow) : NULL;
	__u64 time = now();

	// Most connections write nothing, so the CPUs do not fight over the entry.
	if (member && member->answered_at != time) {
		member->answered_at = time;
		member->shunned_until = 0;
	}
	return 0;
}
