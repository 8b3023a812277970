// The maps of the Service ports that ask for more than a random choice among equals. The daemon writes them.
#pragma once

#include "services.h"

enum algorithm { ALGORITHM_RANDOM, ALGORITHM_ROUND_ROBIN, ALGORITHM_LEAST_CONNECTION, ALGORITHM_SOURCE_HASH };

// Weighted choice pictures a set's endpoints laid end to end on a line, each as long as its weight. An algorithm
// chooses a point on the line, and gets the endpoint that covers it.
struct line {
	// The weights have been divided by their greatest common divisor, so the length equals the
	// size if all are equal.
	__u64 length;
	// Round-robin moves on by the stride, which has no factor in common with the length. So
	// it visits every point once in each round. eBPF writes the position.
	__u64 stride, position;
	// When the oldest endpoint became usable.
	__u64 oldest;
	__u32 size, pages;
};

struct balancing {
	struct line lines[SETS];
	// How long a new endpoint takes to reach its full share, in nanoseconds, or zero.
	__u64 slow_start;
	__u8 algorithm, proxy_version;
	// A new connection waits in Go while there is no endpoint for it.
	bool holds;
	__u8 unused[5];
};

GROWING_MAP(balancings, __u64, struct balancing);

INLINE struct balancing *find_balancing(__u64 port_id)
{
	return find_in(&balancings_holder, &port_id);
}

INLINE struct balancing *balancing_of(const struct service *service, __u64 port_id)
{
	return service->has_balancing ? find_balancing(port_id) : NULL;
}

INLINE struct line *line_of(struct balancing *balancing, enum endpoint_set set)
{
	// The verifier of Linux 6.1 would lose the bound of set as an array index. It can follow this form.
	return set == SET_SPARE ? &balancing->lines[SET_SPARE] : &balancing->lines[set & 1];
}

// With this many endpoints, a page's map entry just fits in 1 KiB of kernel memory.
#define PAGE_ENDPOINTS 32

// A page lists some of a set's endpoints that have one weight, so that a walk through a large
// set takes few lookups. Only sets with unequal weights, or under source-hash, have pages.
struct page_of_endpoints {
	__u32 count, weight;
	// A hash of each endpoint's address, which is the same on every node.
	__u64 seeds[PAGE_ENDPOINTS];
	struct endpoint endpoints[PAGE_ENDPOINTS];
};

GROWING_MAP(pages, struct choice_key, struct page_of_endpoints);

// has_second_chance reports whether a connection that an endpoint has failed could still succeed.
GLOBAL bool has_second_chance(const struct target *target)
{
	struct service *service = target ? find_service(target->port_id) : NULL;
	struct balancing *balancing;

	if (!service)
		return false;
	if (service->set_size[target->set & 1] > 1)
		return true;
	balancing = balancing_of(service, target->port_id);
	return balancing && (balancing->holds || (target->set == SET_CLUSTER && balancing->lines[SET_SPARE].size));
}
