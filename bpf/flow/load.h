// Keeping a flow counted in its endpoint's load for just as long as it is open.
#pragma once

#include "../maps/loads.h"
#include "flow.h"

INLINE bool is_open(const struct flow *flow)
{
	// Go may yet replace the endpoint that nftables has drawn for a held SYN.
	if (!is_live(flow) || (flow->carrier == CARRIER_RELAY && flow->stage == STAGE_HELD))
		return false;
	return !both_finished(flow) && state_of(flow) != STATE_CLOSED;
}

// update_load moves the flow's count to where it now belongs, if anywhere. It may be called at any time, on any CPU.
GLOBAL enum nothing update_load(struct flow *flow)
{
	struct settings *node = only_entry(&settings);
	__u32 key = 0, old;

	if (!flow || !node)
		return DONE;
	if (flow->target.counts_load && flow->target.number && is_open(flow))
		key = load_key(node->load_era, flow->target.number);
	if (key == flow->target.load_key)
		return DONE;
	if (key && !add_load(key, 1))
		key = 0;
	old = __sync_lock_test_and_set(&flow->target.load_key, key);
	if (old)
		add_load(old, -1);
	return DONE;
}

// mind_load updates the flow's count if its port uses least-connection. The test is inline to spare other flows a call.
INLINE void mind_load(struct flow *flow)
{
	if (flow->target.counts_load)
		update_load(flow);
}
