// The pins of ClientIP affinity, which both lanes share.
#pragma once

#include "../maps/services.h"

struct pin_key {
	__u64 port_id;
	union address client;
};

struct pin {
	struct endpoint endpoint;
	// The endpoint was a spare when the pin was made.
	bool spilled;
	__u8 unused[3];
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
	if (!member || pin->time < member->since)
		return false;
	// As under kube-proxy, a pin ends when topology hints stop preferring its endpoint. A client that has spilled
	// to a spare keeps it, or it would be moved again each time that a failing endpoint is given another trial.
	return !member->spare || pin->spilled || member->in_set[SET_LOCAL];
}

GLOBAL bool set_pin(__u64 port_id, const union address *client, const struct endpoint *endpoint)
{
	struct pin_key key = {.port_id = port_id};
	struct pin pin = {.time = now()};
	void *table = only_entry(&pins_holder);
	struct member *member;

	if (!client || !endpoint || !table)
		return false;
	key.client = *client;
	pin.endpoint = *endpoint;
	member = find_member(port_id, &endpoint->address, endpoint->port);
	pin.spilled = member && member->spare;
	return !bpf_map_update_elem(table, &key, &pin, BPF_ANY);
}
