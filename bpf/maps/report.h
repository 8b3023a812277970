// The logs of failures and of ended flows, which `sluice flows` and --flow-log read.
//
// Each log is a circular array. Writers overwrite the oldest report, and never wait for a reader. A reader keeps its
// own position, and can tell from the tallies how many reports it has missed.
#pragma once

#include "../packet/address.h"
#include "meters.h"

// How a flow ended that did not fail.
enum ending { ENDING_NONE, ENDING_CLOSED, ENDING_CLIENT_RESET, ENDING_ENDPOINT_RESET, ENDING_EXPIRED };

struct report {
	struct tuple tuple;
	__u64 port_id, time;
	__u32 reason;
	// How many reports the log has had, with this one. It is written last.
	__u32 sequence;
	// The rest is zero for a packet that got no flow.
	struct endpoint endpoint;
	__u8 cause, ending, carrier, unused;
	__u64 duration, bytes[2];
	__u32 handshake_us, unused_too;
};

#define LOGGED_FAILURES 2048
#define LOGGED_ENDINGS 8192

MAP(failures, BPF_MAP_TYPE_ARRAY, __u32, struct report, LOGGED_FAILURES);
MAP(endings, BPF_MAP_TYPE_ARRAY, __u32, struct report, LOGGED_ENDINGS);

// How many reports each log has had.
struct tallies {
	__u32 failures, endings;
};

MAP(tallies, BPF_MAP_TYPE_ARRAY, __u32, struct tallies, 1);
// How far --flow-log has read, so that the next daemon goes on from there. Only the daemon uses it.
MAP(logged, BPF_MAP_TYPE_ARRAY, __u32, struct tallies, 1);

// begin_report returns a blank report, and the sequence number to pass to end_report once the report is filled in.
INLINE struct report *begin_report(bool failure, __u32 *sequence)
{
	struct tallies *tally = only_entry(&tallies);
	struct report *report;
	__u32 index;

	if (!tally)
		return NULL;
	index = __sync_fetch_and_add(failure ? &tally->failures : &tally->endings, 1);
	*sequence = index + 1;
	index %= failure ? LOGGED_FAILURES : LOGGED_ENDINGS;
	report = failure ? bpf_map_lookup_elem(&failures, &index) : bpf_map_lookup_elem(&endings, &index);
	if (report) {
		__builtin_memset(report, 0, sizeof(*report));
		report->time = now();
	}
	return report;
}

INLINE void end_report(struct report *report, __u32 sequence)
{
	__sync_lock_test_and_set(&report->sequence, sequence);
}

INLINE __u64 offset_of_counter(enum reason reason)
{
	switch (reason) {
	case REASON_NO_ENDPOINTS:
	case REASON_NO_SUCH_PORT:
	case REASON_NEEDS_RELAY:
	case REASON_RELAY_CLOSED:
		return offsetof(struct meter, refusals);
	case REASON_SOURCE_RANGE:
	case REASON_NO_LOCAL_ENDPOINTS:
	case REASON_UNALLOCATED:
	case REASON_TABLE_FULL:
		return offsetof(struct meter, drops);
	default:
		return offsetof(struct meter, failed_flows);
	}
}

INLINE void count_failure(__u64 port_id, enum reason reason)
{
	COUNT(reasons[reason % MOST_REASONS], 1);
	if (is_metered())
		meter_at(port_id, offset_of_counter(reason), 1);
}

// report_failure counts and logs the refusal or the drop of a packet that got no flow.
GLOBAL enum nothing report_failure(const struct tuple *tuple, __u64 port_id, enum reason reason)
{
	__u32 sequence;
	struct report *report = tuple ? begin_report(true, &sequence) : NULL;

	if (!report)
		return DONE;
	report->tuple = *tuple;
	report->port_id = port_id;
	report->reason = reason;
	end_report(report, sequence);
	count_failure(port_id, reason);
	return DONE;
}
