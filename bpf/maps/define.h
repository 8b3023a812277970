// How maps are declared.
//
// Maps outlive the daemon, and a later release reads them by the names of their
// fields. So a field keeps its name, an enumerator keeps its number, and a new
// field starts from zero.
#pragma once

#include "../base.h"

#define HASH_MAP(name, key_type, value_type, entries) \
	struct {                                      \
		__uint(type, BPF_MAP_TYPE_HASH);      \
		__uint(map_flags, BPF_F_NO_PREALLOC); \
		__uint(max_entries, entries);         \
		__type(key, key_type);                \
		__type(value, value_type);            \
	} name SEC(".maps")

#define MAP(name, map_type, key_type, value_type, entries) \
	struct {                                           \
		__uint(type, map_type);                    \
		__uint(max_entries, entries);              \
		__type(key, key_type);                     \
		__type(value, value_type);                 \
	} name SEC(".maps")

// The key of an array's only entry. It is static because a local would take stack in nearly every function.
static const __u32 first_index;

INLINE void *only_entry(void *array)
{
	return bpf_map_lookup_elem(array, &first_index);
}

// A hash map allocates all its buckets when it is created, and cannot grow. So each table of Services starts small and
// is reached through a holder, a map of maps with one entry. When the table fills up, the daemon puts a larger one in
// the holder.
#define FIRST_SIZE 2048

#define HOLDER(table)                                     \
	struct {                                          \
		__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); \
		__uint(max_entries, 1);                   \
		__type(key, __u32);                       \
		__array(values, typeof(table));           \
	} table##_holder SEC(".maps") = {.values = {&table}}

#define GROWING_MAP(name, key_type, value_type)           \
	HASH_MAP(name, key_type, value_type, FIRST_SIZE); \
	HOLDER(name)

INLINE void *find_in(void *holder, const void *key)
{
	void *table = only_entry(holder);

	return table ? bpf_map_lookup_elem(table, key) : NULL;
}
