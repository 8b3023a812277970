// The algorithms that choose a point on a set's line: random, round-robin and least-connection.
#pragma once

#include "search.h"

// A walk through the pages, to the one that has a point. It leaves the point counted from that page's start.
struct walk {
	struct choice_key key;
	__u64 point;
};

static long walk_page(__u32 index, struct walk *walk)
{
	struct page_of_endpoints *page;

	walk->key.index = index;
	page = find_in(&pages_holder, &walk->key);
	if (!page || walk->point < (__u64)page->count * page->weight)
		return 1;
	walk->point -= (__u64)page->count * page->weight;
	return 0;
}

INLINE struct endpoint *endpoint_at(struct walk *walk, __u32 page_count)
{
	struct page_of_endpoints *page;

	// Equal weights need no pages: the point is an index.
	walk->key.index = walk->point;
	if (!page_count)
		return find_in(&choices_holder, &walk->key);
	bpf_loop(page_count, walk_page, walk, 0);
	page = find_in(&pages_holder, &walk->key);
	return page ? &page->endpoints[walk->point / (page->weight ?: 1) % PAGE_ENDPOINTS] : NULL;
}

INLINE __u64 next_point(const struct search *search, const struct balancing *balancing, struct line *line)
{
	if (balancing->algorithm != ALGORITHM_ROUND_ROBIN)
		return (__u64)bpf_get_prandom_u32() << 32 | bpf_get_prandom_u32();
	return search->purpose == FOR_EXPLANATION ? line->position
						  : __sync_fetch_and_add(&line->position, line->stride);
}

// offer_next_point gives the search one candidate, in proportion to the weights.
GLOBAL enum nothing offer_next_point(struct search *search)
{
	struct balancing *balancing = search ? find_balancing(search->port_id) : NULL;
	struct endpoint *candidate;
	struct line *line;
	struct walk walk;

	if (!balancing)
		return DONE;
	line = line_of(balancing, search->set);
	walk.point = next_point(search, balancing, line) % (line->length ?: 1);
	walk.key = (struct choice_key){.port_id = search->port_id, .set = search->set};
	candidate = endpoint_at(&walk, line->pages);
	if (candidate)
		consider(search, candidate, 0, bpf_get_prandom_u32());
	return DONE;
}

// In slow start an endpoint may take only a tenth of the flows that it is offered. If most endpoints are in that state,
// it takes about ten points to find one that accepts.
#define MOST_POINTS 16

// draw_by_weight offers endpoints until one is fit. Least-connection finds two and takes the less loaded. A node counts
// only its own flows, so if each took the least loaded of all, the nodes would rush to the same endpoint.
INLINE void draw_by_weight(struct search *search, __u32 size)
{
	for (int i = 0; i < MOST_POINTS && search->rivals < MIN(size, search->ranks_by_load ? 2 : 1); i++)
		offer_next_point(search);
}
