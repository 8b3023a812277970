// source-hash, by rendezvous hashing.
//
// Each endpoint draws a number from a hash of its own address and the client's, and the lowest wins.
// So every node agrees with no shared state, and a client moves only if its own endpoint leaves, or a
// new one beats it. Nodes of different releases must agree as well, so the hash can never change.
#pragma once

#include "search.h"

INLINE __u64 mix(__u64 x)
{
	x *= 0x9e3779b97f4a7c15;
	return (x ^ x >> 32) * 0xd6e8feb86659fd93;
}

INLINE __u64 hash_of_client(const union address *client)
{
	const __u64 *halves = (const __u64 *)client;

	return mix(mix(bpf_be64_to_cpu(halves[0])) ^ bpf_be64_to_cpu(halves[1]));
}

// lowest_draw returns the place of the page's lowest draw above the floor, or PAGE_ENDPOINTS if there is none.
GLOBAL __u32 lowest_draw(const struct page_of_endpoints *page, __u64 client, __u64 floor)
{
	__u64 lowest = -1, count;

	if (!page)
		return PAGE_ENDPOINTS;
	count = page->count;
	for (__u64 i = 0; i < PAGE_ENDPOINTS && i < count; i++) {
		// The place rides in the low bits, and a draw below the floor wraps round to a high one.
		__u64 draw = ((mix(page->seeds[i] ^ client) & -PAGE_ENDPOINTS) - floor) | i;

		lowest = MIN(lowest, draw);
	}
	return lowest + floor < floor || !count ? PAGE_ENDPOINTS : lowest % PAGE_ENDPOINTS;
}

#define ONE (1ULL << 31)
#define LN2 1488522236ULL

// exponential turns a uniform draw u into -ln(1 - u), in units of 1/ONE. If each endpoint divides
// that by its weight, its chance to have the lowest is exactly its share of the weights.
GLOBAL __u64 exponential(__u64 draw)
{
	__u64 rest = ONE - (draw >> 33), sum = 0, z, z2;

	for (int i = 0; i < 16 && rest <= ONE / 2; i++) {
		rest *= 2;
		sum += LN2;
	}
	// -ln(r) is 2 artanh(z), whose series converges quickly for r above a half.
	z = (ONE - rest) * ONE / (ONE + rest);
	z2 = z * z / ONE;
	return sum + 2 * (z + z * (z2 / 3 + z2 * z2 / ONE / 5) / ONE);
}

struct scan {
	struct search *search;
	struct choice_key key;
	// The page's draws below this have been offered, and were not fit.
	__u64 floor;
};

static long scan_page(__u32 step, struct scan *scan)
{
	struct page_of_endpoints *page = find_in(&pages_holder, &scan->key);
	struct search *search = scan->search;
	__u64 client = hash_of_client(&search->client), at, draw, rank;

	if (!page)
		return 1;
	at = lowest_draw(page, client, scan->floor);
	barrier_var(at);
	if (at < PAGE_ENDPOINTS) {
		draw = mix(page->seeds[at] ^ client);
		rank = (exponential(draw) << 24) / (page->weight ?: 1);
		scan->floor = (draw | (PAGE_ENDPOINTS - 1)) + 1;
		// The lottery number is the client's own, so a rising share only ever gains clients.
		if ((search->fitness != FIT || rank < search->rank) &&
		    consider(search, &page->endpoints[at], rank, draw >> 16) != FIT)
			return 0;
	}
	scan->key.index++;
	scan->floor = 0;
	return 0;
}

// The scan gives up after so many candidates that were not fit.
#define MOST_UNFIT 256

// draw_by_hash offers the set's endpoints in the client's own order.
GLOBAL int draw_by_hash(struct search *search)
{
	struct balancing *balancing = search ? find_balancing(search->port_id) : NULL;
	struct scan scan = {.search = search};

	if (!balancing)
		return 0;
	scan.key = (struct choice_key){.port_id = search->port_id, .set = search->set};
	bpf_loop(line_of(balancing, search->set)->pages + MOST_UNFIT, scan_page, &scan, 0);
	return 0;
}
