// The maps that describe the Services. The daemon writes them.
#pragma once

#include "node.h"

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

// The spare set holds the ready endpoints that topology hints keep out of the cluster set.
enum endpoint_set { SET_CLUSTER, SET_LOCAL, SET_SPARE, SETS };

// One port of one Service in one family.
struct service {
	__u32 set_size[2];
	// Pins from before this time are void.
	__u64 affinity_since;
	__u32 affinity_seconds;
	// For each set, the number of the one endpoint that the node's own clients use under affinity or source-hash.
	// It is zero otherwise.
	__u32 node_pin[2];
	// How busy the port is, which eBPF alone writes. The times are from now_ms.
	__u32 busy_until, counting_since;
	__u16 new_flows;
	bool internal_local, external_local, has_source_ranges, direct;
	// New flows go direct while the port is busy.
	bool adaptive;
	// The relay reads the port's traffic as DNS.
	bool dns;
	// The port has an entry in the map balancings.
	bool has_balancing;
	// The rest is for operators. A longer name is cut, which keeps an entry within 256 bytes of kernel memory.
	__u8 lane_reason, protocol, family;
	__u8 name[144];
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
	// eBPF writes these three: when the endpoint last accepted a connection, until when all
	// clients avoid it, and whether single clients may be avoiding it.
	__u64 answered_at, ejected_until;
	bool avoided_by_some;
	bool spare;
	__u16 weight;
	// A running mean of its handshake times, which eBPF keeps while the node is metered.
	__u32 handshake_us;
	// The nftables table knows the endpoint by this number.
	__u32 number;
	bool in_set[2];
	bool keeps_flows;
	// It runs on another node, so no client here can be the endpoint itself.
	bool elsewhere;
};

GROWING_MAP(members, struct member_key, struct member);

INLINE struct member *find_member(__u64 port_id, const union address *address, __u16 port)
{
	struct member_key key = {.port_id = port_id, .endpoint = {*address, port}};

	return find_in(&members_holder, &key);
}

INLINE bool is_in_set(const struct member *member, enum endpoint_set set)
{
	return set == SET_SPARE ? member->spare : member->in_set[set & 1];
}

// What a flow is sent to: a Service port, the set that its traffic policy allows, and one endpoint.
struct target {
	__u64 port_id;
	struct endpoint endpoint;
	// The endpoint's number, or zero while there is no endpoint.
	__u32 number;
	__u8 set;
	// The endpoint is to get a PROXY header of this version, or none if it is zero. Go gives the header's size.
	__u8 proxy_version, proxy_size;
	// The port's algorithm needs to know how many flows each endpoint has open.
	bool counts_load;
	// The key under which the flow is counted in the map loads, or zero.
	__u32 load_key;
};

INLINE struct member *member_of(const struct target *target)
{
	return find_member(target->port_id, &target->endpoint.address, target->endpoint.port);
}
