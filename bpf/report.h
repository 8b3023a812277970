// Counters, and the record of recent failures.
#pragma once

#include "flow.h"

enum reason {
	REASON_NONE,
	// Refused.
	REASON_NO_ENDPOINTS,
	REASON_NO_SUCH_PORT,
	REASON_ENDPOINT_GONE,
	// Dropped.
	REASON_SOURCE_RANGE,
	REASON_NO_LOCAL_ENDPOINTS,
	REASON_UNALLOCATED,
	REASON_TABLE_FULL,
	REASON_NO_SOURCE_PORT,
	// Sent direct although the lane is the relay.
	REASON_RELAY_CLOSED,
	REASON_EGRESS_POLICY,
	REASON_REVERSE_PATH,
	REASON_RELAY_SILENT,
	REASON_STALE_NAT,
	// Left to a socket of the node, or to another proxy.
	REASON_HOST_SOCKET,
	REASON_STANDING_BY,
	// Reset by the relay, which had reached no endpoint.
	REASON_RELAY_FAILED,
	MOST_REASONS = 32,
};

struct counters {
	__u64 flows[CARRIERS], bytes[CARRIERS];
	__u64 reasons[MOST_REASONS];
	__u64 retries;
};

MAP(counters, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, struct counters, 1);

#define COUNT(field, amount)                                  \
	do {                                                  \
		struct counters *all = only_entry(&counters); \
		if (all)                                      \
			all->field += (amount);               \
	} while (0)

struct failure {
	struct tuple tuple;
	__u64 port_id, time;
	__u32 reason, unused;
};

#define RECENT_FAILURES 256

MAP(failures, BPF_MAP_TYPE_ARRAY, __u32, struct failure, RECENT_FAILURES);

// What all CPUs count together.
struct tallies {
	__u32 failures;
	// The keys of remapped flows. While there are none, no packet looks for one.
	__u32 shadows;
};

MAP(tallies, BPF_MAP_TYPE_ARRAY, __u32, struct tallies, 1);

GLOBAL int report_failure(const struct tuple *tuple, __u64 port_id, __u32 reason)
{
	struct tallies *tally = only_entry(&tallies);
	struct failure *failure;
	__u32 index;

	if (!tuple || !tally)
		return 0;
	COUNT(reasons[reason % MOST_REASONS], 1);
	index = __sync_fetch_and_add(&tally->failures, 1) % RECENT_FAILURES;
	failure = bpf_map_lookup_elem(&failures, &index);
	if (failure) {
		failure->tuple = *tuple;
		failure->port_id = port_id;
		failure->time = now();
		failure->reason = reason;
	}
	return 0;
}
