// Source ports, and the legs that they complete.
#pragma once

#include "neighbours.h"
#include "table.h"

// The pools avoid both the NodePort range and the ports that Linux gives its
// sockets by default, so a clash with another connection is rare to begin with.
#define HIGH_POOL_FIRST 61000
#define HIGH_POOL_SIZE (65536 - HIGH_POOL_FIRST)
#define LOW_POOL_FIRST 1024
#define LOW_POOL_SIZE (30000 - LOW_POOL_FIRST)
// A server such as NFS may insist on a port that only root can have.
#define ROOT_POOL_FIRST 600
#define ROOT_POOL_SIZE (LOW_POOL_FIRST - ROOT_POOL_FIRST)

INLINE bool relay_dials_from(__u16 port)
{
	return port >= HIGH_POOL_FIRST || (port >= ROOT_POOL_FIRST && port < LOW_POOL_FIRST + LOW_POOL_SIZE);
}

// meets_relay_socket reports whether replies to the tuple would match one of the
// relay's sockets. The kernel forwards no such packet, even for TIME_WAIT.
INLINE bool meets_relay_socket(struct __sk_buff *skb, const struct tuple *tuple)
{
	return tuple->protocol == PROTO_TCP && relay_dials_from(tuple->sport) &&
	       find_receiver(skb, tuple, true) == RECEIVER_CONNECTED;
}

INLINE bool is_dial(const struct flow *flow, __u32 leg)
{
	return leg == MIDDLE && flow->carrier == CARRIER_RELAY && protocol_of(flow) == PROTO_TCP;
}

GLOBAL int random_port(const struct flow *flow, __u32 leg, __u32 attempt)
{
	__u32 random = bpf_get_prandom_u32();

	if (!flow)
		return 0;
	if (flow->legs[OUTER].sport < LOW_POOL_FIRST)
		return ROOT_POOL_FIRST + random % ROOT_POOL_SIZE;
	// The relay binds its port, which could keep a server on the node from starting.
	if (is_dial(flow, leg) && attempt < 2)
		return HIGH_POOL_FIRST + random % HIGH_POOL_SIZE;
	random %= HIGH_POOL_SIZE + LOW_POOL_SIZE;
	return random < HIGH_POOL_SIZE ? HIGH_POOL_FIRST + random : LOW_POOL_FIRST + random - HIGH_POOL_SIZE;
}

INLINE bool try_port(struct __sk_buff *skb, struct flow *flow, const struct tuple *tuple, __u32 leg, __u32 attempt)
{
	struct flow_entry *holder;
	struct place place;

	// The two directions would look alike.
	if (tuple->sport == tuple->dport && same_address(&tuple->src, &tuple->dst))
		return false;
	holder = find_leg(tuple, &place);
	if (holder) {
		if (place.slot == flow->slot || !may_evict(&holder->flow, attempt))
			return false;
		destroy(&holder->flow);
	}
	if (tracking_of(skb, tuple) != UNTRACKED)
		return false;
	// The relay's own connect() knows when it may reuse a port in TIME_WAIT.
	if (!is_dial(flow, leg) && meets_relay_socket(skb, tuple))
		return false;
	return index_leg(flow, tuple, leg);
}

// reserve_port indexes the tuple as a leg of the flow. It keeps the source port
// if there is one and it is free, and otherwise fills in another.
GLOBAL int reserve_port(struct __sk_buff *skb, struct flow *flow, struct tuple *tuple, __u32 leg)
{
	if (!flow || !tuple)
		return false;
	for (__u32 attempt = 0; attempt < ATTEMPTS; attempt++) {
		if (attempt || !tuple->sport)
			tuple->sport = random_port(flow, leg, attempt);
		if (try_port(skb, flow, tuple, leg, attempt))
			return true;
	}
	return false;
}

// publish_wire gives the flow a wire leg that is already indexed. Of two packets
// that race to do so, one wins and both use its leg.
INLINE void publish_wire(struct flow *flow, const struct tuple *wire)
{
	struct tuple *leg = &flow->legs[WIRE];

	if (!has_leg(flow, WIRE)) {
		leg->src = wire->src;
		leg->dst = wire->dst;
		leg->protocol = wire->protocol;
	}
	if (__sync_val_compare_and_swap((__u32 *)&leg->sport, 0, *(__u32 *)&wire->sport))
		unindex(wire, flow->slot);
}

// add_wire makes the endpoint see the flow come from source.
GLOBAL int add_wire(struct __sk_buff *skb, struct flow *flow, const union address *source)
{
	struct tuple wire;

	if (!flow || !source)
		return false;
	wire = flow->legs[MIDDLE];
	wire.src = *source;
	wire.sport = 0;
	if (!reserve_port(skb, flow, &wire, WIRE))
		return false;
	publish_wire(flow, &wire);
	return true;
}

INLINE void drop_leg(struct flow *flow, enum leg leg)
{
	unindex(&flow->legs[leg], flow->slot);
	flow->legs[leg].sport = flow->legs[leg].dport = 0;
}

// may_keep_port reports whether the middle leg should try the client's own port first.
INLINE bool may_keep_port(const struct flow *flow)
{
	const struct tuple *outer = &flow->legs[OUTER], *middle = &flow->legs[MIDDLE];

	// Netfilter does not know the leg, and would give its port to a pod that has the same.
	if (flow->from_node && flow->masquerade && !flow->to_node)
		return false;
	// The two legs must differ.
	return !is_dial(flow, MIDDLE) && !flow->clashed &&
	       (middle->dport != outer->dport || !same_address(&middle->dst, &outer->dst));
}

// choose_source fills in the source of the middle leg. It reports whether the
// client's address must be put back on a wire leg.
INLINE bool choose_source(struct flow *flow, const struct settings *node)
{
	const struct tuple *outer = &flow->legs[OUTER];
	struct tuple *middle = &flow->legs[MIDDLE];

	// A dial to the node's own address passes POSTROUTING, as a pod's packet would
	// not, and the CNI's masquerade rule would hide the client.
	if (flow->to_node && flow->carrier == CARRIER_RELAY && !flow->from_node) {
		middle->src = middle->dst;
		return true;
	}
	if (is_loopback(&outer->src)) {
		middle->src = is_ipv6(&outer->src) ? node->node_address[1] : node->node_address[0];
		return false;
	}
	middle->src = outer->src;
	if (may_keep_port(flow))
		middle->sport = outer->sport;
	return false;
}

// connect_flow gives the flow an endpoint, in place of any that it had.
INLINE bool connect_flow(struct __sk_buff *skb, struct flow *flow, const struct endpoint *endpoint)
{
	struct settings *node = only_entry(&settings);
	struct tuple *middle = &flow->legs[MIDDLE];
	bool needs_wire;

	if (!node)
		return false;
	drop_leg(flow, WIRE);
	drop_leg(flow, MIDDLE);
	flow->sides[ENDPOINT].peer = flow->sides[ENDPOINT].relay = (struct stream){};
	flow->foreign_nat = flow->sent = false;
	flow->to_node = address_flags(&endpoint->address) & ADDRESS_LOCAL;
	middle->dst = endpoint->address;
	middle->dport = endpoint->port;
	middle->protocol = protocol_of(flow);
	needs_wire = choose_source(flow, node);
	flow->clashed = false;
	if (!reserve_port(skb, flow, middle, MIDDLE)) {
		middle->sport = middle->dport = middle->protocol = 0;
		return false;
	}
	if (needs_wire && !add_wire(skb, flow, &flow->legs[OUTER].src)) {
		drop_leg(flow, MIDDLE);
		return false;
	}
	return true;
}
