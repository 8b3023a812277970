// Keeping the conntrack entry of a bypassed TCP connection valid, although conntrack misses most of its segments.
//
// conntrack marks a segment invalid if it lies outside the window that conntrack last saw, as each would after a
// bypass. "Loosening" an entry sets IP_CT_TCP_FLAG_BE_LIBERAL on it. That takes netlink, so eBPF asks the daemon.
#pragma once

#include "../flow/conntrack.h"
#include "../flow/flow.h"

struct loosening {
	struct tuple tuple;
	__u32 slot, generation;
};

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 256 << 10);
} loosenings SEC(".maps");

// A connection that has carried less is not worth the daemon's time.
#define BYTES_BEFORE_LOOSENING 2048

INLINE __u64 bytes_of(const struct flow *flow)
{
	return flow->sides[CLIENT].bytes + flow->sides[ENDPOINT].bytes;
}

// lap_of changes with each GiB that the flow carries, and is never zero. conntrack checks a reset against the last
// acknowledgement that it saw, and that comparison wraps after 2 GiB. So the entry is loosened again in each lap.
INLINE __u8 lap_of(const struct flow *flow)
{
	return bytes_of(flow) >> 30 | 0x80;
}

// ask_for_loosening may lose its request, which a later packet then makes again.
INLINE void ask_for_loosening(const struct flow *flow)
{
	struct loosening *request = bpf_ringbuf_reserve(&loosenings, sizeof(*request), 0);

	if (!request)
		return;
	request->tuple = flow->legs[ORIGINAL];
	request->slot = flow->slot;
	request->generation = flow->generation;
	bpf_ringbuf_submit(request, 0);
}

// prolong_entry restores the established timeout after a segment of a loosened connection has passed conntrack. If
// conntrack sees data but the acknowledgement bypasses it, it applies nf_conntrack_tcp_timeout_unacknowledged, five
// minutes. A connection that then fell idle would lose its translation.
GLOBAL enum nothing prolong_entry(struct __sk_buff *skb, const struct flow *flow)
{
	struct settings *node = only_entry(&settings);

	if (!flow || !node || !node->established_ms || state_of(flow) != STATE_ESTABLISHED)
		return DONE;
	if (flow->hops[CLIENT].out_ifindex || flow->hops[ENDPOINT].out_ifindex)
		expire_conntrack(skb, &flow->legs[ORIGINAL], node->established_ms);
	return DONE;
}
