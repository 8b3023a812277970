// How many flows each endpoint has open, which least-connection compares.
//
// A count that was only incremented and decremented would keep every error, such as a flow record lost in a map
// migration. So each count belongs to an era. The daemon begins a new era before each sweep of the flow table, the
// sweep moves every open flow's count into it, and the daemon then deletes what is left of the old era.
#pragma once

#include "node.h"

// The key has the era in its top byte, and below that the endpoint's number. The map grows
// when the first Service asks for least-connection.
GROWING_MAP(loads, __u32, __s64);

INLINE __u32 load_key(__u8 era, __u32 number)
{
	return era << 24 | number;
}

// add_load reports whether the map has the key, or had room for it.
GLOBAL bool add_load(__u32 key, int change)
{
	void *table = only_entry(&loads_holder);
	__s64 zero = 0, *count;

	if (!table)
		return false;
	count = bpf_map_lookup_elem(table, &key);
	if (!count && change > 0) {
		bpf_map_update_elem(table, &key, &zero, BPF_NOEXIST);
		count = bpf_map_lookup_elem(table, &key);
	}
	if (!count)
		return false;
	__sync_fetch_and_add(count, change);
	return true;
}

// load_of adds up two eras, since a sweep may be under way.
INLINE __u64 load_of(__u32 number)
{
	struct settings *node = only_entry(&settings);
	__s64 sum = 0;

	for (int age = 0; node && age < 2; age++) {
		__u32 key = load_key(node->load_era - age, number);
		__s64 *count = find_in(&loads_holder, &key);

		sum += count ? *count : 0;
	}
	return sum > 0 ? sum : 0;
}
