// Go's help for a direct connection whose SYN is refused or goes unanswered.
//
// The client would send its SYN again only after a second. So each CPU keeps its latest
// SYNs in a ring, and one that has had no SYN-ACK is given to Go, which tries other
// endpoints as it does for the relay lane. The connection's data never passes through Go.
//
// The ring also frees the records of short connections that found no home, so that a high
// rate of them does not fill the table.
#pragma once

#include "../flow/slots.h"
#include "handshake.h"

#define RING_SIZE 512

struct recent {
	__u32 slot, generation;
	// When the SYN came, by now_ms.
	__u32 time;
	// Zero if Go has no use for the SYN.
	__u32 header_size;
	__u8 header[LARGEST_TCP_HEADER];
	__u32 unused;
};

// Each fills a cache line, so that no two CPUs write to one.
struct ring {
	// These count the entries that have been written, and those that have been checked for an answer.
	__u32 written, checked;
	__u8 unused[56];
};

// The daemon sets the size of both, by recent_rings.
MAP(recents, BPF_MAP_TYPE_ARRAY, __u32, struct recent, RING_SIZE);
MAP(rings, BPF_MAP_TYPE_ARRAY, __u32, struct ring, 1);

INLINE struct recent *recent_at(__u32 index)
{
	return bpf_map_lookup_elem(&recents, &index);
}

INLINE bool awaits_answer(const struct flow *flow)
{
	return flow->carrier == CARRIER_DIRECT && flow->stage == STAGE_HELD && !flow->answered && !flow->retries;
}

// rescue gives Go the handshake of a recent connection, if that waits for an answer and has a
// second chance. It reports whether it did.
GLOBAL bool rescue(__u32 index)
{
	struct recent *recent = recent_at(index);
	struct flow_entry *entry = recent && recent->header_size ? entry_at(recent->slot) : NULL;
	struct event *event;
	struct flow *flow;
	bool taken;

	if (!entry || entry->flow.generation != recent->generation || !awaits_answer(&entry->flow))
		return false;
	flow = &entry->flow;
	if (!has_second_chance(&flow->target) || !relay_is_open(is_ipv6(&flow->legs[ORIGINAL].src)))
		return false;
	event = bpf_ringbuf_reserve(&handshakes, sizeof(*event), 0);
	if (!event)
		return false;
	event->kind = EVENT_RESCUE;
	event->header_size = recent->header_size;
	__builtin_memcpy(event->header, recent->header, sizeof(event->header));
	flow->deadline = now_ms() + 2 * SHORTEST_TIMEOUT_MS;
	// The lock decides between this and a SYN-ACK on another CPU.
	bpf_spin_lock(&entry->lock);
	taken = awaits_answer(flow) && recent->generation == flow->generation;
	if (taken) {
		flow->rescued = true;
		flow->attempt = 1;
		flow->stage = STAGE_DIALING;
		flow->carrier = CARRIER_RELAY;
	}
	bpf_spin_unlock(&entry->lock);
	if (!taken) {
		bpf_ringbuf_discard(event, 0);
		return false;
	}
	event->flow = *flow;
	bpf_ringbuf_submit(event, 0);
	return true;
}

// rescue_refused is rescue for a flow whose endpoint has just refused it.
INLINE bool rescue_refused(const struct flow *flow)
{
	struct recent *recent = recent_at(flow->recent);

	return recent && recent->generation == flow->generation && rescue(flow->recent);
}

// settle_direct records that a direct flow has had its SYN-ACK, unless a rescue has just given the flow to Go.
GLOBAL enum nothing settle_direct(__u32 slot)
{
	struct flow_entry *entry = entry_at(slot);
	struct recent *recent;
	bool direct;

	if (!entry)
		return DONE;
	// Mark the ring entry as answered. Its later check can then skip the flow's record, which will have left the
	// CPU's cache by then.
	recent = recent_at(entry->flow.recent);
	if (recent && recent->generation == entry->flow.generation)
		recent->header_size = 0;
	bpf_spin_lock(&entry->lock);
	direct = entry->flow.carrier == CARRIER_DIRECT;
	if (direct)
		entry->flow.stage = STAGE_ANSWERED;
	bpf_spin_unlock(&entry->lock);
	if (direct)
		note_accepted(&entry->flow);
	return DONE;
}

// next_recent returns the index of this CPU's oldest entry, which the caller is to write.
INLINE __u32 next_recent(void)
{
	__u32 number = bpf_get_smp_processor_id() % recent_rings;
	struct ring *ring = bpf_map_lookup_elem(&rings, &number);

	return number * RING_SIZE + (ring ? __sync_fetch_and_add(&ring->written, 1) % RING_SIZE : 0);
}

// retire_recent deals with the connection that is leaving the ring. If that is over, it
// destroys its record and returns the slot. Otherwise it returns NO_SLOT.
GLOBAL slot_or_none retire_recent(__u32 index)
{
	struct recent *recent = recent_at(index);
	struct flow_entry *entry;
	struct flow *flow;

	if (!recent || !recent->generation || (is_home(recent->slot) && !recent->header_size))
		return NO_SLOT;
	entry = entry_at(recent->slot);
	if (!entry || entry->flow.generation != recent->generation)
		return NO_SLOT;
	flow = &entry->flow;
	if (awaits_answer(flow)) {
		rescue(index);
		return NO_SLOT;
	}
	if (is_home(flow->slot) || !is_over(flow))
		return NO_SLOT;
	destroy(flow);
	return recent->slot;
}

// note_recent writes a new connection into the ring, with its SYN if Go may have to send that again.
INLINE void note_recent(struct __sk_buff *skb, const struct packet *p, struct flow *flow, __u32 index, bool keep_syn)
{
	struct recent *recent = recent_at(index);
	__u64 size = keep_syn ? MIN(p->tcp_length, LARGEST_TCP_HEADER) : 0;

	if (!recent)
		return;
	// Generation zero matches no flow, so other CPUs ignore the entry while it is being written.
	recent->generation = 0;
	// Linux 6.1 must see the upper bound and the lower one in tests of their own.
	barrier_var(size);
	if (size < sizeof(struct tcp_header) || bpf_skb_load_bytes(skb, p->l4, recent->header, size))
		size = 0;
	recent->header_size = size;
	recent->time = flow->waiting_since;
	recent->slot = flow->slot;
	barrier();
	recent->generation = flow->generation;
	flow->recent = index;
}

// Most endpoints answer well within this, and their connections cost Go nothing.
#define OVERDUE_MS 100

static long check_recent(__u32 step, __u32 *number)
{
	struct ring *ring = bpf_map_lookup_elem(&rings, number);
	struct recent *recent;
	__u32 index;

	if (!ring || ring->checked == ring->written)
		return 1;
	// Skip the entries that have been overwritten. retire_recent has checked each of them.
	if (ring->written - ring->checked > RING_SIZE)
		ring->checked = ring->written - RING_SIZE;
	index = *number * RING_SIZE + ring->checked % RING_SIZE;
	recent = recent_at(index);
	if (!recent || now_ms() - recent->time < OVERDUE_MS)
		return 1;
	rescue(index);
	ring->checked++;
	return 0;
}

static long check_ring(__u32 number, void *unused)
{
	bpf_loop(RING_SIZE, check_recent, &number, 0);
	return 0;
}

// rescue_overdue rescues the unanswered SYNs that have become OVERDUE_MS old since the last call.
GLOBAL enum nothing rescue_overdue(void)
{
	bpf_loop(recent_rings, check_ring, NULL, 0);
	return DONE;
}
