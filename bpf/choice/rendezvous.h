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

// Both hashes are random already, so one multiplication is mixing enough.
INLINE __u64 draw_of(__u64 seed, __u64 client)
{
	return (seed ^ client) * 0x9e3779b97f4a7c15;
}

// lowest_draw returns the place of the page's lowest draw from the floor up to the ceiling, or PAGE_ENDPOINTS.
GLOBAL __u32 lowest_draw(const struct page_of_endpoints *page, __u64 client, __u64 floor, __u64 ceiling)
{
	__u32 place = PAGE_ENDPOINTS;

	if (!page)
		return place;
#pragma unroll 8
	for (__u32 i = 0; i < PAGE_ENDPOINTS; i++) {
		__u64 draw = draw_of(page->seeds[i], client);

		if (__builtin_expect(draw < ceiling, 0) && draw >= floor && i < page->count) {
			ceiling = draw;
			place = i;
		}
	}
	return place;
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

// A rank is an exponential draw divided by the weight, with this many bits kept after the point.
#define RANK_SHIFT 24

// ceiling_for returns a draw at or above which no endpoint of this weight can beat the best so far, because -ln(1 - u)
// is never below u. So exponential runs for only a few endpoints of a large set.
INLINE __u64 ceiling_for(const struct search *search, __u32 weight)
{
	__u64 best = (search->rank >> RANK_SHIFT) + 1;

	return search->fitness == FIT && best < ONE && best * weight < ONE ? best * weight << 33 : -1;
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
	at = lowest_draw(page, client, scan->floor, ceiling_for(search, page->weight));
	barrier_var(at);
	if (at < PAGE_ENDPOINTS) {
		draw = draw_of(page->seeds[at], client);
		rank = (exponential(draw) << RANK_SHIFT) / (page->weight ?: 1);
		scan->floor = draw + 1;
		// The lottery number comes from the client's hash and not from chance. So as an endpoint's share rises
		// in slow start, it gains clients and never loses one.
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
GLOBAL enum nothing draw_by_hash(struct search *search)
{
	struct balancing *balancing = search ? find_balancing(search->port_id) : NULL;
	struct scan scan = {.search = search};

	if (!balancing)
		return DONE;
	scan.key = (struct choice_key){.port_id = search->port_id, .set = search->set};
	bpf_loop(line_of(balancing, search->set)->pages + MOST_UNFIT, scan_page, &scan, 0);
	return DONE;
}
