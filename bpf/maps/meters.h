// The figures of each Service port. They are kept only with --metrics-per-service, or while a tool watches.
#pragma once

#include "clock.h"
#include "counters.h"

// A tool that follows flows keeps this time a few seconds in the future. So the extra logging and metering stop by
// themselves when the last such tool exits.
MAP(watched_until, BPF_MAP_TYPE_ARRAY, __u32, __u64, 1);

INLINE bool is_watched(void)
{
	__u64 *until = only_entry(&watched_until);

	return until && *until && now() < *until;
}

INLINE bool is_metered(void)
{
	return meters_always || is_watched();
}

// Each bucket of handshake times ends at twice the bound of the one before, and the last takes all the rest.
enum handshake_buckets { FIRST_BOUND_US = 64, HANDSHAKE_BUCKETS = 18 };

struct meter {
	__u64 flows, payload, retries;
	__u64 failed_flows, refusals, drops;
	__u64 dial_failures[CAUSES];
	__u64 handshakes[HANDSHAKE_BUCKETS], handshakes_us;
};

HASH_MAP(meters, __u64, struct meter, 32768);

static const struct meter blank_meter;

// meter_at adds to the counter at an offset in the port's meter.
GLOBAL enum nothing meter_at(__u64 port_id, __u64 offset, __u64 amount)
{
	__u64 *counters = bpf_map_lookup_elem(&meters, &port_id);
	__u64 index = offset / sizeof(*counters);

	if (!counters && port_id) {
		bpf_map_update_elem(&meters, &port_id, &blank_meter, BPF_NOEXIST);
		counters = bpf_map_lookup_elem(&meters, &port_id);
	}
	barrier_var(index);
	if (counters && index < sizeof(struct meter) / sizeof(*counters))
		__sync_fetch_and_add(&counters[index], amount);
	return DONE;
}

#define METER(port_id, field, amount)                                                       \
	do {                                                                                \
		if (is_metered())                                                           \
			meter_at(port_id, __builtin_offsetof(struct meter, field), amount); \
	} while (0)
