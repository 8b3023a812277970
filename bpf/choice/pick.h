// Choosing a flow's endpoint. The direct lane does it all here. Go asks this code for the draws of any
// port that has an algorithm, weights or a slow start, so the lanes share their turns and counts.
#pragma once

#include "line.h"
#include "pins.h"
#include "rendezvous.h"

// prepare copies the port's affinity and balancing options into the search, and returns the size of the search's set.
GLOBAL __u32 prepare(struct search *search)
{
	struct service *service = search ? find_service(search->port_id) : NULL;
	struct balancing *balancing;

	if (!service)
		return 0;
	search->pins = service->affinity_seconds != 0;
	balancing = balancing_of(service, search->port_id);
	search->is_balanced = balancing != NULL;
	if (!balancing)
		return search->set == SET_SPARE ? 0 : service->set_size[search->set & 1];
	search->warms = balancing->slow_start != 0;
	search->ranks_by_load = balancing->algorithm == ALGORITHM_LEAST_CONNECTION;
	search->hashes = balancing->algorithm == ALGORITHM_SOURCE_HASH;
	return line_of(balancing, search->set)->size;
}

// spill turns a search that has found no good endpoint to the spare ones, and reports whether it did.
INLINE bool spill(struct search *search)
{
	if (search->fitness > FAILING || search->set != SET_CLUSTER || !search->is_balanced)
		return false;
	search->set = SET_SPARE;
	// No rank is below zero, so a spare endpoint that is failing too cannot replace the one already found.
	search->rank = 0;
	return true;
}

// recall_pin offers the client's pinned endpoint, and reports whether the search's set or its spares have it.
GLOBAL bool recall_pin(struct search *search)
{
	struct endpoint pinned;

	if (!search || !find_pin(search->port_id, &search->client, &pinned))
		return false;
	if (consider(search, &pinned, -1, 0))
		return true;
	if (search->set != SET_CLUSTER)
		return false;
	search->set = SET_SPARE;
	if (consider(search, &pinned, -1, 0))
		return true;
	search->set = SET_CLUSTER;
	return false;
}

// search_port finds the client's endpoint: by its pin, or in its own set, or else among the spares.
INLINE void search_port(struct search *search)
{
	for (int pass = 0; pass < 2; pass++) {
		__u32 size = prepare(search);

		// A pin holds even if its endpoint has failed other flows, but not once an endpoint has failed this
		// one.
		if (search->pins && !search->failed && search->purpose != FOR_RELAY && recall_pin(search))
			return;
		if (search->hashes)
			draw_by_hash(search);
		else if (search->is_balanced)
			draw_by_weight(search, size);
		// This is the draw of a port with no algorithm. It is also the fallback for an algorithm that has found
		// only failing endpoints, and may have missed a good one of little weight.
		draw_evenly(search, size);
		if (search->purpose == FOR_RELAY || !spill(search))
			return;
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

// commit_choice records that a flow goes to the endpoint that the search has found.
GLOBAL enum nothing commit_choice(const struct target *target, const struct search *search)
{
	struct service *service = search ? find_service(search->port_id) : NULL;

	if (!service)
		return DONE;
	if (service->affinity_seconds && (search->fitness != FAILING || !search->failed))
		set_pin(search->port_id, &search->client, &search->endpoint);
	// Only TCP can serve as a trial, because only a handshake shows whether the endpoint answers.
	if (search->may_be_avoided && service->protocol == PROTO_TCP)
		begin_trial(target, &search->client);
	return DONE;
}

// pick aims the target at the client's next endpoint, if there is one, and returns its fitness.
GLOBAL enum fitness pick(struct target *target, const union address *client, enum purpose purpose)
{
	struct search search;

	if (!target || !client)
		return UNFIT;
	search = new_search(target, client);
	search.purpose = purpose;
	search_port(&search);
	if (search.fitness == UNFIT)
		return UNFIT;
	target->endpoint = search.endpoint;
	target->number = search.number;
	if (search.purpose == FOR_FLOW && (search.may_be_avoided || search.pins))
		commit_choice(target, &search);
	return search.fitness;
}

// has_good_endpoint reports whether the client could have another endpoint than the target's, one that is not failing.
GLOBAL bool has_good_endpoint(const struct target *target, const union address *client)
{
	struct search search;

	if (!target || !client)
		return false;
	search = new_search(target, client);
	draw_evenly(&search, prepare(&search));
	if (spill(&search))
		draw_evenly(&search, prepare(&search));
	return search.fitness > FAILING;
}
