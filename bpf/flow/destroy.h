// The removal of a flow from the table.
#pragma once

#include "outcome.h"

// A home has this generation while one CPU fills or empties it, and zero while it is free.
#define CLAIMED 2

// destroy removes a flow. Another flow may reuse its memory at once, so the caller must not use the pointer again.
GLOBAL enum nothing destroy(struct flow *flow)
{
	__u32 generation = flow ? flow->generation : 0, slot;

	// Of several CPUs that want the flow gone, one does the work.
	if (!(generation & 1) || __sync_val_compare_and_swap(&flow->generation, generation, CLAIMED) != generation)
		return DONE;
	slot = flow->slot;
	mind_load(flow);
	if (is_watched())
		report_ending(flow);
	unindex(&flow->legs[TRANSLATED], slot);
	if (is_home(slot)) {
		__sync_lock_test_and_set(&flow->generation, 0);
		return DONE;
	}
	unindex(&flow->legs[ORIGINAL], slot);
	bpf_map_delete_elem(&flow_records, &slot);
	return DONE;
}
