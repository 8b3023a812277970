// Flows that were started by the first release, whose maps have format 1. Its programs translate without conntrack, so
// those flows' packets are passed to them by a tail call. The daemon unloads the programs when no such flow is left.
#pragma once

#include "../flow/table.h"

// The control program is there only for the daemon, which finds format 1's maps through it.
enum format1_program { FORMAT1_INGRESS, FORMAT1_EGRESS, FORMAT1_CONTROL, FORMAT1_PROGRAMS };

MAP(format1_programs, BPF_MAP_TYPE_PROG_ARRAY, __u32, __u32, FORMAT1_PROGRAMS);

// Format 1's index has the same keys and values as today's. Its first leg is the client's.
struct {
	__uint(type, BPF_MAP_TYPE_HASH_OF_MAPS);
	__uint(max_entries, 1);
	__type(key, __u32);
	__array(
		values, struct {
			__uint(type, BPF_MAP_TYPE_HASH);
			__uint(map_flags, BPF_F_NO_PREALLOC);
			__uint(max_entries, 1);
			__uint(key_size, sizeof(struct tuple));
			__uint(value_size, sizeof(struct leg_ref));
		});
} format1_index SEC(".maps");

// is_format1 reports whether the packet belongs to a flow of format 1.
GLOBAL bool is_format1(const struct packet *p)
{
	void *index = only_entry(&format1_index);
	struct leg_ref *ref;
	struct tuple key;

	if (!p || !index)
		return false;
	make_key(&key, &p->tuple);
	ref = bpf_map_lookup_elem(index, &key);
	// A client's SYN starts a new flow in place of the old one.
	if (ref && ref->leg == ORIGINAL && is_syn(p)) {
		bpf_map_delete_elem(index, &key);
		return false;
	}
	if (ref)
		return true;
	// Format 1 set this byte in the key of a flow whose source port it changed.
	key.unused[0] = 1;
	return bpf_map_lookup_elem(index, &key) != NULL;
}

// leave_to_format1 does not return if the packet belongs to a flow of format 1.
INLINE void leave_to_format1(struct __sk_buff *skb, const struct packet *p, enum format1_program program)
{
	struct settings *node = only_entry(&settings);

	if (node && node->has_format1 && is_format1(p))
		bpf_tail_call(skb, &format1_programs, program);
}
