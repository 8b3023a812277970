// What becomes of a first packet: the Service rules. Nothing here changes any
// state, so `sluice explain` can ask the same code.
#pragma once

#include "neighbours.h"
#include "route.h"

enum verdict { VERDICT_PASS, VERDICT_REJECT, VERDICT_DROP, VERDICT_RELAY, VERDICT_DIRECT, VERDICT_REMAP };

struct decision {
	__u64 port_id;
	__u8 verdict, reason, kind, set;
	bool masquerade;
	__u8 unused[3];
};

INLINE int conclude(struct decision *d, enum verdict verdict, enum reason reason)
{
	d->verdict = verdict;
	d->reason = reason;
	return 0;
}

// find_frontend fills in the Service port and kind of the tuple's destination,
// whose address has the given flags.
GLOBAL int find_frontend(const struct tuple *tuple, __u32 flags, struct decision *d)
{
	struct frontend *frontend = NULL;
	struct frontend_key key;

	if (!tuple || !d || flags & ADDRESS_CACHE)
		return false;
	key = (struct frontend_key){tuple->dst, tuple->dport, tuple->protocol};
	if (flags & ADDRESS_FRONTEND)
		frontend = find_in(&frontends_holder, &key);
	if (!frontend && flags & ADDRESS_NODE_PORTS) {
		key.address = (union address){.words[2] = is_ipv6(&tuple->dst) ? 0 : MAPPED_PREFIX};
		frontend = find_in(&frontends_holder, &key);
	}
	if (!frontend)
		return false;
	d->port_id = frontend->port_id;
	d->kind = frontend->kind;
	return true;
}

INLINE struct bpf_sock *relay_socket(bool ipv6, enum relay_socket role)
{
	__u32 index = (ipv6 ? SOCKETS_PER_FAMILY : 0) + role;

	return bpf_map_lookup_elem(&sockets, &index);
}

// A relay is closed at once when the daemon dies, since its sockets go with it. It is
// late within a second when the daemon freezes, or stands still for a long takeover.
enum relay_state { RELAY_CLOSED, RELAY_LATE, RELAY_OPEN };

GLOBAL int state_of_relay(bool ipv6)
{
	__u64 *until = only_entry(&heartbeat);
	struct bpf_sock *listener;

	if (!until || !*until)
		return RELAY_CLOSED;
	listener = relay_socket(ipv6, SOCKET_LISTENER);
	if (!listener)
		return RELAY_CLOSED;
	bpf_sk_release(listener);
	return now() < *until ? RELAY_OPEN : RELAY_LATE;
}

// relay_is_open reports whether the packet may go to the relay. A flow to a loopback
// address has no other lane, so it waits in the sockets of one that is late.
INLINE bool relay_is_open(const struct packet *p)
{
	return state_of_relay(p->ipv6) >= (is_loopback(&p->tuple.dst) ? RELAY_LATE : RELAY_OPEN);
}

// can_steer reports whether the relay can get a packet that is not addressed to the node.
INLINE bool can_steer(const struct packet *p)
{
	struct settings *node = only_entry(&settings);

	return node && (p->ipv6 || !node->ruleless) && relay_is_open(p);
}

// source_is_plausible checks the way back to a client, before the relay speaks
// with its address. Routes may be asymmetric between links that lead off the node.
GLOBAL int source_is_plausible(struct __sk_buff *skb, const struct packet *p, __u32 ifindex)
{
	const __u16 smallest_packet = 68;
	struct bpf_fib_lookup route;
	__u16 back;

	if (!p)
		return false;
	ifindex = routed_ifindex(p, ifindex);
	if (!is_routed(find_route(skb, &route, &p->tuple, true, ifindex, smallest_packet)))
		return false;
	if (route.ifindex == ifindex)
		return true;
	back = flags_of_link(route.ifindex);
	return back && !((back | p->link_flags) & LINK_POD);
}

INLINE int choose_lane(struct __sk_buff *skb, const struct packet *p, __u32 ifindex, const struct settings *node,
		       const struct service *service, struct decision *d)
{
	// eBPF cannot deliver a reply to a loopback address, so there is no other lane.
	if (is_loopback(&p->tuple.dst)) {
		if (p->tuple.protocol == PROTO_SCTP || !relay_is_open(p))
			return conclude(d, VERDICT_PASS, REASON_RELAY_CLOSED);
		return conclude(d, VERDICT_RELAY, REASON_NONE);
	}
	if (service->direct || p->tuple.protocol == PROTO_SCTP)
		return conclude(d, VERDICT_DIRECT, REASON_NONE);
	if (!p->egress && node->guard_pods && p->link_flags & LINK_POD &&
	    !(address_flags(&p->tuple.src) & ADDRESS_UNGUARDED))
		return conclude(d, VERDICT_DIRECT, REASON_EGRESS_POLICY);
	if (!can_steer(p))
		return conclude(d, VERDICT_DIRECT, REASON_RELAY_CLOSED);
	if (!p->egress && !source_is_plausible(skb, p, ifindex))
		return conclude(d, VERDICT_DIRECT, REASON_REVERSE_PATH);
	// A client that began before its Service existed was masqueraded, and netfilter
	// would do the same to what it delivers to the relay.
	if (tracking_of(skb, &p->tuple) == TRACKED_WITH_NAT)
		return conclude(d, VERDICT_DIRECT, REASON_STALE_NAT);
	return conclude(d, VERDICT_RELAY, REASON_NONE);
}

GLOBAL int is_from_pod(const struct packet *p)
{
	return p && ((!p->egress && p->link_flags & LINK_DETECTED) || in_range(RANGE_PODS, 0, &p->tuple.src));
}

GLOBAL int is_admitted(const struct packet *p, __u64 port_id)
{
	return p && in_range(RANGE_SOURCES, port_id, &p->tuple.src);
}

// apply_traffic_policy chooses the set of endpoints, and whether they see the client.
INLINE void apply_traffic_policy(const struct packet *p, const struct settings *node, const struct service *service,
				 struct decision *d)
{
	bool from_node = p->egress, detects = p->ipv6 ? node->detects_pods[1] : node->detects_pods[0];

	if (d->kind == KIND_CLUSTER_IP) {
		d->set = service->internal_local ? SET_LOCAL : SET_CLUSTER;
		d->masquerade = node->masquerade_all || (detects && !is_from_pod(p));
	} else if (!service->external_local) {
		d->set = SET_CLUSTER;
		d->masquerade = true;
	} else {
		// Traffic from inside is served as if it had been out to the load balancer and back.
		d->set = from_node || is_from_pod(p) ? SET_CLUSTER : SET_LOCAL;
		d->masquerade = from_node;
	}
}

// belongs_to_host reports whether a socket of the node has the better claim to a
// NodePort's packet: a listener on loopback, or a UDP client that awaits replies.
INLINE bool belongs_to_host(struct __sk_buff *skb, const struct packet *p)
{
	if (is_loopback(&p->tuple.dst))
		return find_receiver(skb, &p->tuple, false) == RECEIVER_LISTENER ||
		       (p->tuple.protocol == PROTO_UDP && find_receiver(skb, &p->tuple, false));
	return p->tuple.protocol == PROTO_UDP && find_receiver(skb, &p->tuple, false) == RECEIVER_CONNECTED;
}

// may_be_service is false of an address that decide would always let pass.
GLOBAL int may_be_service(const union address *address)
{
	return address &&
	       (address_flags(address) & ~(ADDRESS_LOCAL | ADDRESS_UNGUARDED) || in_range(RANGE_SERVICES, 0, address));
}

GLOBAL int judge_stray(const struct packet *p, __u32 flags, struct decision *d)
{
	if (!p || !d)
		return 0;
	if (flags & (ADDRESS_LOCAL | ADDRESS_FOREIGN))
		return conclude(d, VERDICT_PASS, REASON_NONE);
	if (flags & ADDRESS_CLUSTER_IP)
		return conclude(d, VERDICT_REJECT, REASON_NO_SUCH_PORT);
	if (in_range(RANGE_SERVICES, 0, &p->tuple.dst))
		return conclude(d, VERDICT_DROP, REASON_UNALLOCATED);
	return conclude(d, VERDICT_PASS, REASON_NONE);
}

// decide fills in a blank decision. The packet came in on ifindex, unless it is
// the node's own.
GLOBAL int decide(struct __sk_buff *skb, const struct packet *p, __u32 ifindex, struct decision *d)
{
	struct settings *node = only_entry(&settings);
	struct service *service;
	__u32 flags;

	if (!p || !d || !node)
		return 0;
	if (node->standing_by)
		return conclude(d, VERDICT_PASS, REASON_STANDING_BY);
	// Loopback addresses are the node's alone, and the stack drops these packets.
	if (!p->egress && (is_loopback(&p->tuple.dst) || is_loopback(&p->tuple.src)))
		return conclude(d, VERDICT_PASS, REASON_NONE);
	flags = address_flags(&p->tuple.dst);
	if (!find_frontend(&p->tuple, flags, d))
		return judge_stray(p, flags, d);
	if (d->kind == KIND_NODE_PORT && belongs_to_host(skb, p))
		return conclude(d, VERDICT_PASS, REASON_HOST_SOCKET);
	service = find_service(d->port_id);
	if (!service)
		return conclude(d, VERDICT_REJECT, REASON_NO_ENDPOINTS);
	if (d->kind == KIND_LOAD_BALANCER && service->has_source_ranges && !is_admitted(p, d->port_id))
		return conclude(d, VERDICT_DROP, REASON_SOURCE_RANGE);
	if (!service->set_size[SET_CLUSTER] && !service->set_size[SET_LOCAL])
		return conclude(d, VERDICT_REJECT, REASON_NO_ENDPOINTS);
	apply_traffic_policy(p, node, service, d);
	if (!service->set_size[d->set & 1])
		return conclude(d, VERDICT_DROP, REASON_NO_LOCAL_ENDPOINTS);
	return choose_lane(skb, p, ifindex, node, service, d);
}
