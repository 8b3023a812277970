// Keeping conntrack content with a TCP connection whose segments it misses.
//
// conntrack drops a segment that lies outside the window that it has seen, as each would
// after a bypass. Only the daemon can loosen that check, so eBPF asks it to.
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

// lap_of changes with each GiB, and is never zero. conntrack checks a reset against the last
// acknowledgement that it saw, and must be loosened again before the stream has gone half
// way round the sequence space.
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

// prolong_entry follows each segment of a loosened connection that has passed conntrack. If that sees
// data and misses the acknowledgement, it takes the peer for dead, and keeps the entry for only
// five minutes. A connection that then fell idle would lose its translation.
GLOBAL enum nothing prolong_entry(struct __sk_buff *skb, const struct flow *flow)
{
	struct settings *node = only_entry(&settings);

	if (!flow || !node || !node->established_ms || state_of(flow) != STATE_ESTABLISHED)
		return DONE;
	if (flow->hops[CLIENT].out_ifindex || flow->hops[ENDPOINT].out_ifindex)
		expire_conntrack(skb, &flow->legs[ORIGINAL], node->established_ms);
	return DONE;
}
