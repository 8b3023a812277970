// Counters, and the record of recent failures.
#pragma once

#include "../packet/address.h"
#include "clock.h"

// Who moves a flow's packets. The last is only format 1's, whose counters carry on.
enum carrier { CARRIER_RELAY, CARRIER_HANDOFF, CARRIER_DIRECT, CARRIER_REMAPPED, CARRIERS };

// Those that nothing here counts are format 1's.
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
	// Sent direct although the lane is the relay.
	REASON_NO_RECORD,
	REASON_END_TO_END,
	REASON_LINK,
	REASON_SOCKET,
	REASON_FRAGMENTED,
	REASON_TOO_MANY_HELD,
	// Dropped, because the kernel could not edit the packet.
	REASON_NO_MEMORY,
	// Sent direct although the lane is the relay.
	REASON_BUSY,
	REASON_RELAY_BEHIND,
	// Refused, because only the relay can send a PROXY header.
	REASON_NEEDS_RELAY,
	MOST_REASONS = 32,
};

// TCP, UDP and SCTP over IPv4, and then over IPv6.
#define LOCALHOST_KINDS 6

struct counters {
	__u64 flows[CARRIERS], bytes[CARRIERS];
	__u64 reasons[MOST_REASONS];
	__u64 retries, dns_hits;
	// First packets for a localhost NodePort that nothing could serve.
	__u64 localhost_refusals[LOCALHOST_KINDS];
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
};

MAP(tallies, BPF_MAP_TYPE_ARRAY, __u32, struct tallies, 1);

// report_failure counts a refusal or a drop, and keeps it for `sluice flows --failed`.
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

// drop_unedited is the fate of a packet that a helper could not change, as a rule for lack of memory.
INLINE enum action drop_unedited(void)
{
	COUNT(reasons[REASON_NO_MEMORY], 1);
	return DROP;
}
