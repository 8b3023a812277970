// What becomes of a first packet: the Service rules. `sluice explain` asks the same code.
#pragma once

#include "../maps/balancing.h"
#include "../maps/report.h"
#include "../packet/packet.h"
#include "../relay/obstacles.h"
#include "../relay/sockets.h"
#include "busy.h"

enum verdict { VERDICT_PASS, VERDICT_REJECT, VERDICT_DROP, VERDICT_RELAY, VERDICT_DIRECT };

struct decision {
	struct target target;
	__u8 verdict, reason, kind;
	bool dns;
	// Go could send the flow's SYN again, whatever its lane.
	bool may_resend;
	// The caller sets this if no packet has come, so that nothing is counted.
	bool hypothetical;
	// Whether the flow would be masqueraded, for `sluice explain`. It is valid only in a hypothetical decision. For
	// real packets, the nftables table applies the same rules itself.
	bool masquerade;
	// The flow has no direct lane to fall back on.
	bool needs_relay;
};

INLINE enum verdict conclude(struct decision *d, enum verdict verdict, enum reason reason)
{
	d->verdict = verdict;
	d->reason = reason;
	return verdict;
}

// find_frontend fills in the Service port and kind of the tuple's destination,
// whose address has the given flags.
GLOBAL bool find_frontend(const struct tuple *tuple, __u32 flags, struct decision *d)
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
	d->target.port_id = frontend->port_id;
	d->kind = frontend->kind;
	return true;
}

// insist_on_relay is for a connection that is to be held, or needs a PROXY header. It waits for a relay that is
// late or behind. If the relay cannot have it at all, it is refused for the given reason.
INLINE enum verdict insist_on_relay(const struct packet *p, const struct settings *node, struct decision *d,
				    enum reason refusal)
{
	d->needs_relay = true;
	if (state_of_relay(p->ipv6) == RELAY_CLOSED || (obstacle_on_node(p, node) && !is_loopback(&p->tuple.dst)))
		return conclude(d, VERDICT_REJECT, refusal);
	return conclude(d, VERDICT_RELAY, REASON_NONE);
}

// outdoes_nftables reports whether a port's algorithm keeps state that the table's own draw cannot follow.
// Go then replaces that draw, for the connections of the node's own clients.
INLINE bool outdoes_nftables(const struct balancing *balancing)
{
	return balancing && (balancing->algorithm == ALGORITHM_ROUND_ROBIN ||
			     balancing->algorithm == ALGORITHM_LEAST_CONNECTION || balancing->slow_start);
}

INLINE enum verdict choose_lane(const struct packet *p, const struct settings *node, struct service *service,
				const struct balancing *balancing, struct decision *d)
{
	enum reason obstacle = obstacle_on_node(p, node);
	enum relay_state relay;

	// The kernel routes no loopback address off the node, so there is no direct lane.
	// Such a flow waits for a relay that is late.
	if (is_loopback(&p->tuple.dst)) {
		if (p->tuple.protocol == PROTO_SCTP || state_of_relay(p->ipv6) == RELAY_CLOSED)
			return conclude(d, VERDICT_PASS, REASON_RELAY_CLOSED);
		return conclude(d, VERDICT_RELAY, REASON_NONE);
	}
	d->may_resend = !obstacle;
	if (service->direct || p->tuple.protocol == PROTO_SCTP)
		return conclude(d, VERDICT_DIRECT, REASON_NONE);
	if (service->adaptive && !(p->egress && p->tuple.protocol == PROTO_TCP && outdoes_nftables(balancing))) {
		__u32 time = now_ms();
		bool busy = is_busy(service, time);

		if (!d->hypothetical)
			count_new_flow(service, time);
		if (busy)
			return conclude(d, VERDICT_DIRECT, REASON_BUSY);
	}
	relay = state_of_relay(p->ipv6);
	if (relay != RELAY_OPEN)
		return conclude(d, VERDICT_DIRECT, relay == RELAY_BEHIND ? REASON_RELAY_BEHIND : REASON_RELAY_CLOSED);
	return conclude(d, obstacle ? VERDICT_DIRECT : VERDICT_RELAY, obstacle);
}

GLOBAL bool is_from_pod(const struct packet *p)
{
	return p && ((!p->egress && p->link_flags & LINK_DETECTED) || in_range(RANGE_PODS, 0, &p->tuple.src));
}

GLOBAL bool is_admitted(const struct tuple *tuple, __u64 port_id)
{
	return tuple && in_range(RANGE_SOURCES, port_id, &tuple->src);
}

// apply_traffic_policy chooses the set of endpoints, and whether they see the client.
INLINE void apply_traffic_policy(const struct packet *p, const struct settings *node, const struct service *service,
				 struct decision *d)
{
	bool from_node = p->egress, detects = p->ipv6 ? node->detects_pods[1] : node->detects_pods[0];

	if (d->kind == KIND_CLUSTER_IP) {
		d->target.set = service->internal_local ? SET_LOCAL : SET_CLUSTER;
		d->masquerade = d->hypothetical && (node->masquerade_all || (detects && !is_from_pod(p)));
	} else if (!service->external_local) {
		d->target.set = SET_CLUSTER;
		d->masquerade = true;
	} else {
		// Traffic from inside is served as if it had been out to the load balancer and back.
		d->target.set = from_node || is_from_pod(p) ? SET_CLUSTER : SET_LOCAL;
		d->masquerade = from_node;
	}
}

// belongs_to_host reports whether a process of the node listens on a localhost NodePort itself.
INLINE bool belongs_to_host(struct __sk_buff *skb, const struct packet *p)
{
	enum receiver receiver = is_loopback(&p->tuple.dst) ? find_receiver(skb, &p->tuple, false) : RECEIVER_NONE;

	return receiver == RECEIVER_LISTENER || (receiver == RECEIVER_CONNECTED && p->tuple.protocol == PROTO_UDP);
}

// may_be_service is a cheap test ahead of decide. If it is false, decide would let any packet to the address pass.
GLOBAL bool may_be_service(const union address *address)
{
	return address && (address_flags(address) & ~ADDRESS_LOCAL || in_range(RANGE_SERVICES, 0, address));
}

// judge_stray decides on a packet for no frontend.
GLOBAL enum verdict judge_stray(const struct packet *p, __u32 flags, struct decision *d)
{
	if (!p || !d)
		return VERDICT_PASS;
	if (flags & (ADDRESS_LOCAL | ADDRESS_FOREIGN))
		return conclude(d, VERDICT_PASS, REASON_NONE);
	if (flags & ADDRESS_CLUSTER_IP)
		return conclude(d, VERDICT_REJECT, REASON_NO_SUCH_PORT);
	if (in_range(RANGE_SERVICES, 0, &p->tuple.dst))
		return conclude(d, VERDICT_DROP, REASON_UNALLOCATED);
	return conclude(d, VERDICT_PASS, REASON_NONE);
}

// decide fills in a blank decision. A packet at egress is one of the node's own.
GLOBAL enum verdict decide(struct __sk_buff *skb, const struct packet *p, struct decision *d)
{
	struct settings *node = only_entry(&settings);
	struct balancing *balancing;
	struct service *service;
	__u32 flags;

	if (!p || !d || !node)
		return VERDICT_PASS;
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
	service = find_service(d->target.port_id);
	if (!service)
		return conclude(d, VERDICT_REJECT, REASON_NO_ENDPOINTS);
	if (d->kind == KIND_LOAD_BALANCER && service->has_source_ranges && !is_admitted(&p->tuple, d->target.port_id))
		return conclude(d, VERDICT_DROP, REASON_SOURCE_RANGE);
	apply_traffic_policy(p, node, service, d);
	balancing = balancing_of(service, d->target.port_id);
	if (balancing) {
		d->target.counts_load = balancing->algorithm == ALGORITHM_LEAST_CONNECTION;
		d->target.proxy_version = balancing->proxy_version;
	}
	if (!service->set_size[d->target.set & 1]) {
		if (balancing && balancing->holds)
			return insist_on_relay(p, node, d, REASON_NO_ENDPOINTS);
		// The nftables table neither draws nor refuses for a port that needs a PROXY header, so eBPF must
		// refuse the node's own clients.
		d->needs_relay = d->target.proxy_version;
		if (service->set_size[SET_CLUSTER] || service->set_size[SET_LOCAL])
			return conclude(d, VERDICT_DROP, REASON_NO_LOCAL_ENDPOINTS);
		return conclude(d, VERDICT_REJECT, REASON_NO_ENDPOINTS);
	}
	if (d->target.proxy_version)
		return insist_on_relay(p, node, d, REASON_NEEDS_RELAY);
	d->dns = service->dns;
	return choose_lane(p, node, service, balancing, d);
}
