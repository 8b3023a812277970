// The node's counters, and the reasons that they count.
#pragma once

#include "define.h"

// Who moves a flow's packets. Only the first release, whose maps have format 1, uses CARRIER_REMAPPED. Its counts carry
// over an upgrade.
enum carrier { CARRIER_RELAY, CARRIER_HANDOFF, CARRIER_DIRECT, CARRIER_REMAPPED, CARRIERS };

// Why a packet or a flow was refused, dropped or kept from the relay. Some reasons are counted only by format 1.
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
	// An endpoint failed one attempt, and another followed.
	REASON_DIAL_FAILED,
	// An endpoint failed the flow, and the client knows.
	REASON_ENDPOINT_FAILED,
	// The relay had to reset a connection, or to drop a datagram.
	REASON_RELAY_GAVE_UP,
	// Discarded in the ordinary course of things, with no harm to any flow.
	REASON_NO_FLOW,
	REASON_STALE_SEGMENT,
	REASON_HIDDEN_REFUSAL,
	// Dropped.
	REASON_UNREADABLE,
	// Discarded, so that the client's next packet starts afresh.
	REASON_RESTARTED,
	MOST_REASONS = 64,
};

// How an endpoint failed a flow.
enum cause {
	CAUSE_NONE,
	CAUSE_REFUSED,
	CAUSE_TIMED_OUT,
	CAUSE_UNREACHABLE,
	// It accepted the connection, and reset it without sending a byte.
	CAUSE_RESET,
	// The SYN never left the node, because the node's firewall dropped it.
	CAUSE_BLOCKED,
	CAUSES = 8,
};

// TCP, UDP and SCTP over IPv4, and then over IPv6.
#define LOCALHOST_KINDS 6

struct counters {
	__u64 flows[CARRIERS], bytes[CARRIERS];
	__u64 reasons[MOST_REASONS];
	__u64 retries, dns_hits;
	// All failed attempts, and those of them that ended a flow.
	__u64 dial_failures[CAUSES], failed_flows[CAUSES];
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

INLINE enum action drop(enum reason reason)
{
	COUNT(reasons[reason % MOST_REASONS], 1);
	return DROP;
}

// swallow_for is drop for a packet that may be from a socket of the node, which must not notice.
INLINE enum action swallow_for(enum reason reason)
{
	drop(reason);
	return swallow();
}

// drop_unedited drops a packet that a kernel helper failed to edit, usually for lack of memory.
INLINE enum action drop_unedited(void)
{
	return drop(REASON_NO_MEMORY);
}
