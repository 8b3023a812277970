// The maps that the daemon writes: the node, its links and the Services.
//
// Maps outlive the daemon, and a later release reads them by the names of their
// fields. So a field keeps its name, an enumerator keeps its number, and a new
// field starts from zero.
#pragma once

#include "address.h"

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

INLINE void *only_entry(void *array)
{
	__u32 first = 0;

	return bpf_map_lookup_elem(array, &first);
}

// A hash map pays for all its buckets at once. So the tables of Services start
// small, and the daemon puts a large one in the holder of any that fills up.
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

// Arrays of two are indexed by family: IPv4, then IPv6.
struct settings {
	// The epoch rises with each change of Services, so that UDP flows look again.
	__u32 epoch;
	__u32 turn_ifindex;
	// The address that the relay dials from for a client on loopback.
	union address node_address[2];
	// Whether pod traffic can be told from other traffic.
	bool detects_pods[2];
	bool masquerade_all;
	// While NetworkPolicies exist, a pod's flows go direct unless it is unguarded.
	bool guard_pods;
	bool ipsec;
	// While kube-proxy has rules on the node, new flows are left to it.
	bool standing_by;
	// No routing rule delivers marked IPv4 packets, since no Service has been relayed.
	bool ruleless;
	__u8 unused;
};

MAP(settings, BPF_MAP_TYPE_ARRAY, __u32, struct settings, 1);

// The time until which new flows may go to the relay, or zero if it has closed the lane.
MAP(heartbeat, BPF_MAP_TYPE_ARRAY, __u32, __u64, 1);

enum relay_socket { SOCKET_LISTENER, SOCKET_CLIENTS, SOCKET_ENDPOINTS, SOCKETS_PER_FAMILY };

MAP(sockets, BPF_MAP_TYPE_SOCKMAP, __u32, __u64, 2 * SOCKETS_PER_FAMILY);

enum link_flag {
	LINK_ETHERNET = 1 << 0,
	LINK_LOOPBACK = 1 << 1,
	// A local pod may be on the other side.
	LINK_POD = 1 << 2,
	// The configured detector takes all that arrives here for pod traffic.
	LINK_DETECTED = 1 << 3,
	// A veth into another namespace.
	LINK_PEER = 1 << 4,
	// No other tc program and no shaper sees that direction.
	LINK_PLAIN_INGRESS = 1 << 5,
	LINK_PLAIN_EGRESS = 1 << 6,
	LINK_BRIDGED = 1 << 7,
	// Every link in the map has this.
	LINK_KNOWN = 1 << 8,
};

struct link {
	// What leaves by this link is masqueraded as its source, if it has one.
	union address source[2];
	__u32 bridge_ifindex;
	__u8 bridge_mac[ETH_ALEN];
	__u16 flags;
};

HASH_MAP(links, __u32, struct link, 16384);

INLINE struct link *find_link(__u32 ifindex)
{
	return bpf_map_lookup_elem(&links, &ifindex);
}

// Every packet needs its link's flags, and only an array is read without a call.
// An entry holds an ifindex in its upper half, and that link's flags in its lower.
#define LINK_SUMMARIES 1024

MAP(link_summaries, BPF_MAP_TYPE_ARRAY, __u32, __u64, LINK_SUMMARIES);

// flags_of_link returns zero for a link that the daemon has not described.
INLINE __u16 flags_of_link(__u32 ifindex)
{
	__u32 index = ifindex % LINK_SUMMARIES;
	__u64 *entry = bpf_map_lookup_elem(&link_summaries, &index);
	__u64 summary = entry ? *(volatile __u64 *)entry : 0;
	struct link *link;

	if (summary >> 32 == ifindex)
		return summary;
	link = find_link(ifindex);
	return link ? link->flags : 0;
}

enum address_flag {
	ADDRESS_LOCAL = 1 << 0,
	ADDRESS_NODE_PORTS = 1 << 1,
	ADDRESS_FRONTEND = 1 << 2,
	ADDRESS_CLUSTER_IP = 1 << 3,
	// The cluster IP of a Service that is left to another proxy.
	ADDRESS_FOREIGN = 1 << 4,
	// A pod that no egress policy selects.
	ADDRESS_UNGUARDED = 1 << 5,
	// A node-local DNS cache answers here in the Service's place.
	ADDRESS_CACHE = 1 << 6,
};

GROWING_MAP(addresses, union address, __u32);

INLINE __u32 address_flags(const union address *address)
{
	// Linux 6.1 takes no key from the memory that a global function is given.
	union address key = *address;
	__u32 *flags = find_in(&addresses_holder, &key);

	return flags ? *flags : 0;
}

enum range_kind { RANGE_PODS, RANGE_SERVICES, RANGE_SOURCES };

struct range_key {
	__u32 bits;
	__u16 kind;
	// Without this an IPv6 prefix could match a mapped address.
	__u16 ipv6;
	// Whose source range it is, or zero.
	__u64 port_id;
	union address address;
};

struct {
	__uint(type, BPF_MAP_TYPE_LPM_TRIE);
	__uint(map_flags, BPF_F_NO_PREALLOC);
	__uint(max_entries, 262144);
	__type(key, struct range_key);
	__type(value, __u8);
} ranges SEC(".maps");

INLINE bool in_range(enum range_kind kind, __u64 port_id, const union address *address)
{
	struct range_key key = {
		.bits = 8 * (sizeof(key) - sizeof(key.bits)),
		.kind = kind,
		.ipv6 = is_ipv6(address),
		.port_id = port_id,
		.address = *address,
	};

	return bpf_map_lookup_elem(&ranges, &key) != NULL;
}

enum frontend_kind { KIND_CLUSTER_IP, KIND_NODE_PORT, KIND_LOAD_BALANCER, KIND_EXTERNAL_IP };

// A NodePort has the unspecified address of its family.
struct frontend_key {
	union address address;
	__u16 port;
	__u16 protocol;
};

struct frontend {
	__u64 port_id;
	__u32 kind;
	__u32 unused;
};

GROWING_MAP(frontends, struct frontend_key, struct frontend);

enum endpoint_set { SET_CLUSTER, SET_LOCAL };

// One port of one Service in one family.
struct service {
	__u32 set_size[2];
	// Pins from before this time are void.
	__u64 affinity_since;
	__u32 affinity_seconds;
	// The smallest MSS that an endpoint has asked for, or zero. eBPF writes it.
	__u16 mss;
	bool internal_local, external_local, has_source_ranges, direct;
	// The rest is for operators. A longer name is cut.
	__u8 lane_reason, protocol, family;
	__u8 name[171];
};

GROWING_MAP(services, __u64, struct service);

INLINE struct service *find_service(__u64 port_id)
{
	return find_in(&services_holder, &port_id);
}

struct choice_key {
	__u64 port_id;
	__u32 set;
	__u32 index;
};

// The endpoints of each set, numbered from zero.
GROWING_MAP(choices, struct choice_key, struct endpoint);

struct member_key {
	__u64 port_id;
	struct endpoint endpoint;
	__u32 unused;
};

// An endpoint of a Service port, whether or not new flows may use it.
struct member {
	// When it last became usable. Older pins are void.
	__u64 since;
	// What the direct lane has learned. eBPF writes these two.
	__u64 answered_at, shunned_until;
	bool in_set[2];
	bool keeps_flows;
	__u8 unused[5];
};

GROWING_MAP(members, struct member_key, struct member);

INLINE struct member *find_member(__u64 port_id, const union address *address, __u16 port)
{
	struct member_key key = {.port_id = port_id, .endpoint = {*address, port}};

	return find_in(&members_holder, &key);
}
