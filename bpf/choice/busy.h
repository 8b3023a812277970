// Whether a Service port is too busy for the relay.
//
// A relayed connection costs about twice the CPU time of a direct one. So on the lane
// `auto` the relay gets only a port's first BUSY_RATE new flows of a second, and none in
// the second after one that had so many.
#pragma once

#include "../maps/services.h"

#define BUSY_RATE 100
#define BUSY_WINDOW_MS 1000

INLINE bool is_busy(const struct service *service, __u32 time)
{
	// This tests time < busy_until on a clock that wraps. Once busy_until has passed, the difference is huge.
	return service->busy_until - time - 1 < 2 * BUSY_WINDOW_MS;
}

// count_new_flow stops counting at BUSY_RATE. However high the rate, the CPUs then only read
// the entry, and do not take its cache line from each other. A count that a race loses does no harm.
INLINE void count_new_flow(struct service *service, __u32 time)
{
	if (time - service->counting_since >= BUSY_WINDOW_MS) {
		service->counting_since = time;
		service->new_flows = 0;
	}
	if (service->new_flows < BUSY_RATE && ++service->new_flows == BUSY_RATE)
		service->busy_until = service->counting_since + 2 * BUSY_WINDOW_MS;
}
