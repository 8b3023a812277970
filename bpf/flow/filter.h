// A filter in front of the flow table. Most packets have no flow, and a lookup in a hash map costs several cache
// misses. The filter rules out nearly all such packets with one.
//
// It is a Bloom filter with one hash. Indexing a leg sets its bit, and only the daemon's
// sweep clears bits. With no daemon the filter fills up, which costs time and nothing else.
#pragma once

#include "../maps/define.h"
#include "../packet/address.h"

#define FILTER_CELLS 8192

struct cell {
	// Lookups read the lower 32 bits. The upper 32 have only the bits that were set since the last sweep ended.
	// They replace the lower 32 when the next sweep ends, which clears the bits of flows that are gone.
	__u64 bits;
	// The hash of the last connection to live in the home of the same number.
	__u32 resident;
	__u32 unused;
};

MAP(flow_filter, BPF_MAP_TYPE_ARRAY, __u32, struct cell, FILTER_CELLS);

// hash_of is the same for both directions of a flow. It needs no secret key: a packet that is crafted to collide only
// passes the filter, and costs an ordinary lookup.
INLINE __u32 hash_of(const struct tuple *tuple)
{
	const __u64 *src = (const __u64 *)&tuple->src, *dst = (const __u64 *)&tuple->dst;
	const __u64 golden_ratio = 0x9e3779b97f4a7c15;
	__u64 sum = (src[0] + dst[0]) * golden_ratio + src[1] + dst[1];

	sum = (sum ^ sum >> 32) * golden_ratio;
	return ((sum >> 24) + tuple->sport + tuple->dport) * golden_ratio >> 32;
}

// A multiplication mixes its upper bits best, so those choose the cell.
INLINE __u32 cell_of(__u32 hash)
{
	return hash / (0x100000000 / FILTER_CELLS);
}

INLINE __u64 bit_of(__u32 hash)
{
	return 1ULL << (hash >> 14 & 31);
}

INLINE struct cell *filter_cell(__u32 index)
{
	return bpf_map_lookup_elem(&flow_filter, &index);
}

GLOBAL enum nothing note_indexed(const struct tuple *tuple)
{
	__u32 hash = tuple ? hash_of(tuple) : 0;
	struct cell *cell = filter_cell(cell_of(hash));

	if (cell)
		__sync_fetch_and_or(&cell->bits, bit_of(hash) | bit_of(hash) << 32);
	return DONE;
}

INLINE void note_resident(const struct tuple *tuple)
{
	__u32 hash = hash_of(tuple);
	struct cell *cell = filter_cell(cell_of(hash));

	if (cell)
		cell->resident = hash;
}

// renew_cell drops a cell's stale bits, after a sweep has set the bit of every indexed leg again. If a new leg races
// with the swap, the cell keeps its old bits for one more sweep.
static long renew_cell(__u32 index, void *unused)
{
	struct cell *cell = filter_cell(index);
	__u64 bits = cell ? *(volatile __u64 *)&cell->bits : 0;

	if (cell && bits)
		__sync_val_compare_and_swap(&cell->bits, bits, bits >> 32);
	return 0;
}
