// Telling the time.
#pragma once

#include "define.h"

#define MILLISECOND 1000000ULL
#define SECOND (1000 * MILLISECOND)
#define MINUTE (60 * SECOND)
#define HOUR (60 * MINUTE)

// now is CLOCK_MONOTONIC_COARSE. Another CPU may have stored a later time, so
// compare times by adding to the earlier one, never by subtracting.
INLINE __u64 now(void)
{
	return bpf_ktime_get_coarse_ns();
}

// now_ms is the same clock in half the space, for times that matter only for seconds.
// It wraps after 49 days, so compare two of its readings with after.
INLINE __u32 now_ms(void)
{
	return now() / MILLISECOND;
}

struct reading {
	__u64 tick, time;
	__u32 ms, unused;
};

MAP(clock, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, struct reading, 1);

// lately returns now and now_ms from a per-CPU cache, which may be one jiffy old. Code that runs for every packet uses
// it, because the verifier inlines bpf_jiffies64, while reading the clock costs a helper call.
INLINE struct reading lately(void)
{
	struct reading *last = only_entry(&clock);
	__u64 tick = bpf_jiffies64(), time;

	if (!last)
		return (struct reading){};
	if (last->tick != tick) {
		time = now();
		*last = (struct reading){tick, time, time / MILLISECOND};
	}
	return *last;
}
