// The maps that describe the node: its settings, links, addresses and ranges. The daemon writes them.
#pragma once

#include "../packet/address.h"
#include "clock.h"

// Arrays of two are indexed by family: IPv4, then IPv6.
struct settings {
	// The epoch rises with each change of Services. A UDP flow with an older epoch checks that its frontend and
	// endpoint still exist.
	__u32 epoch;
	// The node's end of the link to the relay's namespace.
	__u32 relay_ifindex;
	// How long conntrack remembers a silent TCP connection.
	__u32 established_ms;
	// The latest number that an endpoint was given. Only the daemon reads it, so that its successor goes on from
	// there.
	__u32 last_number;
	// Whether pod traffic can be told from other traffic.
	bool detects_pods[2];
	// Whether br_netfilter shows conntrack the frames that a bridge switches.
	bool bridge_netfilter[2];
	bool masquerade_all;
	// An IPsec policy could select a Service's packets.
	bool ipsec;
	// While kube-proxy has rules on the node, new flows are left to it.
	bool standing_by;
	// A firewall rule may match on the owner or cgroup of a socket.
	bool socket_rules;
	// Programs of format 1 still have flows.
	bool has_format1;
	// The current era of the map loads. See loads.h.
	__u8 load_era;
	// A firewall rule limits the rate of forwarded packets or reads their payload, and so must see them all.
	bool meter_rules;
	__u8 unused;
};

MAP(settings, BPF_MAP_TYPE_ARRAY, __u32, struct settings, 1);

enum link_flag {
	LINK_ETHERNET = 1 << 0,
	LINK_LOOPBACK = 1 << 1,
	// A local pod may be on the other side.
	LINK_POD = 1 << 2,
	// The configured detector of local traffic treats every packet that arrives on this link as a pod's.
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
	// Format 1 gave bit 5 a meaning, and its programs may still read this map.
	// A node-local DNS cache answers here in the Service's place.
	ADDRESS_CACHE = 1 << 6,
};

GROWING_MAP(addresses, union address, __u32);

INLINE __u32 address_flags(const union address *address)
{
	// The verifier of Linux 6.1 rejects a map key that points into a global function's argument, so copy it.
	union address key = *address;
	__u32 *flags = find_in(&addresses_holder, &key);

	return flags ? *flags : 0;
}

enum range_kind { RANGE_PODS, RANGE_SERVICES, RANGE_SOURCES };

struct range_key {
	__u32 bits;
	__u16 kind;
	// The family is part of the key, or an IPv6 prefix could match an IPv4-mapped address.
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
