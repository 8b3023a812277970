// The daemon's calls into the flow table. This program is attached nowhere: the
// daemon runs it on a message of its own. So one piece of code makes and ends
// flows for both lanes, and each call is one system call.

#include "handoff.h"
#include "sweep.h"

enum operation {
	OP_FIND,
	OP_CONNECT,
	OP_BRANCH,
	OP_OFFER,
	OP_SETTLE,
	OP_CLOSE,
	OP_PINNED,
	OP_PIN,
	OP_SWEEP,
	OP_EXPLAIN,
	OP_DESCRIBE,
};

enum status { STATUS_OK, STATUS_NO_FLOW, STATUS_NO_PORT, STATUS_FULL, STATUS_FRONTEND, STATUS_INVALID };

// Each operation reads and writes only the fields that it needs.
struct call {
	__u32 operation;
	__u32 slot, generation;
	// The link that an explained packet comes in on, or zero for the node's own.
	__u32 ifindex;
	struct tuple tuple;
	struct endpoint endpoint;
	struct sweep sweep;
	struct decision decision;
	bool drain[2], endpoint_first;
	// The sides that have been shown a closed window and must be told otherwise.
	bool reopen[2];
	__u8 outcome, state, unused;
};

struct message {
	// The kernel takes the first bytes for an Ethernet header.
	__u8 padding[16];
	struct call call;
	struct flow flow;
};

// is_service_address guards against loops. A frontend on the node's own address
// may well have an endpoint there, which the relay's mark lets it reach.
GLOBAL int is_service_address(const struct flow *flow, const struct endpoint *endpoint)
{
	struct tuple tuple = {};
	struct decision d;
	__u32 flags;

	if (!flow || !endpoint)
		return true;
	tuple.dst = endpoint->address;
	tuple.dport = endpoint->port;
	tuple.protocol = protocol_of(flow);
	flags = address_flags(&tuple.dst);
	return is_loopback(&tuple.dst) || (!(flags & ADDRESS_LOCAL) && find_frontend(&tuple, flags, &d));
}

GLOBAL int connect_relay(struct __sk_buff *skb, struct flow *flow, const struct endpoint *endpoint)
{
	if (!flow || !endpoint || flow->carrier != CARRIER_RELAY)
		return STATUS_NO_FLOW;
	if (is_service_address(flow, endpoint))
		return STATUS_FRONTEND;
	return connect_flow(skb, flow, endpoint) ? STATUS_OK : STATUS_NO_PORT;
}

INLINE int branch(struct __sk_buff *skb, const struct flow *trunk, struct call *call)
{
	struct flow *flow = new_flow(&trunk->legs[OUTER]);
	int status;

	if (!flow)
		return STATUS_FULL;
	flow->branch = true;
	flow->port_id = trunk->port_id;
	flow->set = trunk->set;
	flow->masquerade = trunk->masquerade;
	flow->from_node = trunk->from_node;
	call->slot = flow->slot;
	status = connect_relay(skb, flow, &call->endpoint);
	if (status != STATUS_OK)
		destroy(flow);
	return status;
}

INLINE bool needs_reopening(struct flow *flow, bool side)
{
	if (!flow->clamped[side] || is_held(flow, side))
		return false;
	flow->clamped[side] = false;
	return !flow->crossed[side];
}

INLINE void offer_connection(struct flow_entry *entry, struct call *call)
{
	struct flow *flow = &entry->flow;
	bool switched = false;

	bpf_spin_lock(&entry->lock);
	if (flow->carrier == CARRIER_RELAY) {
		call->outcome = obstacle(flow);
		flow->offered = call->outcome == OUTCOME_WAITING;
		flow->drain[CLIENT] = flow->offered && call->drain[CLIENT];
		flow->drain[ENDPOINT] = flow->offered && call->drain[ENDPOINT];
		flow->endpoint_first = call->endpoint_first;
		switched = try_switch(flow);
	}
	if (flow->carrier == CARRIER_HANDOFF)
		call->outcome = OUTCOME_TAKEN;
	call->reopen[CLIENT] = needs_reopening(flow, CLIENT);
	call->reopen[ENDPOINT] = needs_reopening(flow, ENDPOINT);
	bpf_spin_unlock(&entry->lock);
	if (switched)
		COUNT(flows[CARRIER_HANDOFF], 1);
}

GLOBAL int offer(struct call *call)
{
	struct flow_entry *entry = call ? entry_at(call->slot) : NULL;
	struct flow *flow;

	if (!call || !entry || entry->flow.carrier >= CARRIER_DIRECT)
		return STATUS_NO_FLOW;
	flow = &entry->flow;
	if (is_loopback(&flow->legs[OUTER].src)) {
		call->outcome = OUTCOME_LOCALHOST;
	} else if (protocol_of(flow) == PROTO_TCP) {
		offer_connection(entry, call);
	} else if (has_leg(flow, MIDDLE)) {
		COUNT(flows[CARRIER_HANDOFF], flow->carrier == CARRIER_RELAY);
		flow->settled = true;
		flow->carrier = CARRIER_HANDOFF;
		call->outcome = OUTCOME_TAKEN;
	}
	return STATUS_OK;
}

INLINE int act_on_flow(struct __sk_buff *skb, struct call *call)
{
	struct flow_entry *entry = entry_at(call->slot);
	struct flow *flow;

	if (!entry || !call->generation || entry->flow.generation != call->generation)
		return STATUS_NO_FLOW;
	flow = &entry->flow;
	switch (call->operation) {
	case OP_CONNECT:
		return connect_relay(skb, flow, &call->endpoint);
	case OP_BRANCH:
		return branch(skb, flow, call);
	case OP_OFFER:
		return offer(call);
	case OP_SETTLE:
		flow->settled = true;
		return STATUS_OK;
	case OP_CLOSE:
		flow->ended = true;
		return STATUS_OK;
	case OP_DESCRIBE:
		call->state = flow_state(flow);
		return has_expired(flow) ? STATUS_NO_FLOW : STATUS_OK;
	}
	return STATUS_INVALID;
}

GLOBAL int explain(struct __sk_buff *skb, struct call *call)
{
	struct packet p = {};

	if (!call)
		return STATUS_INVALID;
	p.tuple = call->tuple;
	p.ipv6 = is_ipv6(&p.tuple.dst);
	p.egress = !call->ifindex;
	p.link_flags = flags_of_link(call->ifindex);
	decide(skb, &p, call->ifindex, &call->decision);
	return STATUS_OK;
}

INLINE int find(struct call *call)
{
	struct place place;

	if (!find_leg(&call->tuple, &place))
		return STATUS_NO_FLOW;
	call->slot = place.slot;
	return STATUS_OK;
}

INLINE int perform(struct __sk_buff *skb, struct call *call)
{
	switch (call->operation) {
	case OP_FIND:
		return find(call);
	case OP_PINNED:
		return find_pin(call->decision.port_id, &call->tuple.src, &call->endpoint) ? STATUS_OK : STATUS_NO_FLOW;
	case OP_PIN:
		return set_pin(call->decision.port_id, &call->tuple.src, &call->endpoint) ? STATUS_FULL : STATUS_OK;
	case OP_SWEEP:
		sweep_slots(&call->sweep);
		call->slot = call->sweep.next - 1;
		return STATUS_OK;
	case OP_EXPLAIN:
		return explain(skb, call);
	}
	return act_on_flow(skb, call);
}

// The reply is the call as the operation left it, and the flow in the call's slot.
SEC("tc")
int sluice_control(struct __sk_buff *skb)
{
	struct flow_entry *entry;
	struct call call;
	int status;

	if (bpf_skb_load_bytes(skb, offsetof(struct message, call), &call, sizeof(call)))
		return STATUS_INVALID;
	status = perform(skb, &call);
	entry = entry_at(call.slot);
	if (entry)
		bpf_skb_store_bytes(skb, offsetof(struct message, flow), &entry->flow, sizeof(entry->flow), 0);
	return bpf_skb_store_bytes(skb, offsetof(struct message, call), &call, sizeof(call), 0) ? STATUS_INVALID
												: status;
}
