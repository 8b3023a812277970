// The daemon's calls into the flow table. This program is attached nowhere: the
// daemon runs it on a message of its own. So one piece of code makes and ends
// flows for both lanes, and each call is one system call.

#include "../bypass/loosen.h"
#include "../choice/decide.h"
#include "../flow/sweep.h"
#include "../relay/handoff.h"
#include "../relay/ports.h"
#include "../relay/rescue.h"

enum operation {
	OP_FIND,
	OP_CONNECT,
	OP_BRANCH,
	OP_SPLICE,
	OP_RELEASE,
	OP_OFFER,
	OP_LOOSENED,
	OP_CLOSE,
	OP_PINNED,
	OP_PIN,
	OP_SWEEP,
	OP_EXPLAIN,
	OP_DESCRIBE,
	OP_AVOID,
	OP_RESCUE,
	OP_DRAW,
	OP_HOLD,
	OP_GIVE_UP,
	OP_REPORT,
};

enum status {
	STATUS_OK,
	STATUS_NO_FLOW,
	STATUS_NO_PORT,
	STATUS_FULL,
	STATUS_NO_ENDPOINT,
	STATUS_ANSWERED,
	STATUS_INVALID,
};

// Each operation reads and writes only the fields that it needs.
struct call {
	__u32 operation;
	__u32 slot, generation;
	// The link that an explained packet comes in on, or zero for the node's own.
	__u32 ifindex;
	struct tuple tuple;
	struct decision decision;
	struct sweep sweep;
	// How long Go will wait for the endpoint that it dials, or how long one is to be avoided.
	__u32 milliseconds;
	bool last_attempt;
	bool drain[2], endpoint_first;
	// The sides that were shown a closed window, and to which the daemon must now send a window update.
	bool reopen[2];
	__u8 outcome, state;
	// A SYN of the flow has passed the node's firewall, or its localhost client still has a socket.
	bool under_way;
	// The flow's endpoint has accepted other connections while this one waited.
	bool answers_others;
	// An endpoint is to be avoided by all clients, and not just by the tuple's.
	bool everyone;
	// How the call's endpoint failed the flow.
	__u8 cause;
	// The hand-off waits for the daemon to loosen the connection's conntrack entry.
	bool needs_loosening;
	__u8 unused[3];
};

struct message {
	// The kernel takes the first bytes for an Ethernet header.
	__u8 padding[16];
	struct call call;
	struct flow flow;
};

// dial_from_node reserves the tuple on which the relay sends a flow's datagrams from
// the node. The call has the source address, and may ask for a port too.
INLINE enum status dial_from_node(struct __sk_buff *skb, struct flow *flow, const struct call *call)
{
	struct tuple *leg = &flow->legs[TRANSLATED];

	drop_translation(flow);
	leg->src = call->tuple.src;
	leg->sport = call->tuple.sport;
	leg->dst = flow->target.endpoint.address;
	leg->dport = flow->target.endpoint.port;
	leg->protocol = protocol_of(flow);
	if (leg->sport ? index_leg(flow, TRANSLATED) : reserve_port(skb, flow, TRANSLATED))
		return STATUS_OK;
	leg->sport = leg->dport = 0;
	return STATUS_NO_PORT;
}

// connect gives a relayed flow the call's endpoint, in place of any that it had.
GLOBAL enum status connect(struct __sk_buff *skb, struct call *call)
{
	struct flow_entry *entry = call ? entry_at(call->slot) : NULL;
	struct flow *flow;
	bool moves, answered, was_held;

	if (!entry || entry->flow.carrier != CARRIER_RELAY || entry->flow.ended)
		return STATUS_NO_FLOW;
	flow = &entry->flow;
	call->decision.target.port_id = flow->target.port_id;
	call->decision.target.set = flow->target.set;
	if (!aim(&call->decision.target, &call->decision.target.endpoint))
		return STATUS_NO_ENDPOINT;
	bpf_spin_lock(&entry->lock);
	moves = flow->target.number && flow->target.number != call->decision.target.number;
	answered = flow->stage > STAGE_DIALING;
	was_held = flow->stage == STAGE_HELD;
	if (!answered) {
		flow->target.endpoint = call->decision.target.endpoint;
		flow->target.number = call->decision.target.number;
		flow->target.proxy_size = call->decision.target.proxy_size;
		flow->stage = STAGE_DIALING;
		flow->attempt++;
		flow->last_attempt = call->last_attempt;
	}
	bpf_spin_unlock(&entry->lock);
	if (answered)
		return STATUS_ANSWERED;
	begin_waiting(flow);
	flow->deadline = flow->waiting_since + call->milliseconds + SHORTEST_TIMEOUT_MS;
	if (moves && flow->rescued)
		COUNT(retries, 1);
	if (moves && protocol_of(flow) == PROTO_TCP)
		METER(flow->target.port_id, retries, 1);
	if (flow->dials_from_node)
		return protocol_of(flow) == PROTO_UDP ? dial_from_node(skb, flow, call) : STATUS_OK;
	// The old conntrack entry would override the new endpoint. A held SYN of the node has an entry too, perhaps
	// without a DNAT, because it passed OUTPUT before it was held.
	if (moves || (was_held && flow->from_node && protocol_of(flow) == PROTO_TCP)) {
		drop_translation(flow);
		expire_conntrack(skb, &flow->legs[ORIGINAL], 0);
	}
	return STATUS_OK;
}

// hold takes a connection's endpoint away, and keeps its SYN back for the call's time. With give_up, that SYN is
// to be refused instead.
GLOBAL enum status hold(struct __sk_buff *skb, const struct call *call, bool give_up)
{
	struct flow_entry *entry = call ? entry_at(call->slot) : NULL;
	struct flow *flow;
	bool answered;

	if (!entry || entry->flow.carrier != CARRIER_RELAY || entry->flow.ended)
		return STATUS_NO_FLOW;
	flow = &entry->flow;
	flow->deadline = now_ms() + call->milliseconds + SHORTEST_TIMEOUT_MS;
	bpf_spin_lock(&entry->lock);
	answered = flow->stage > STAGE_DIALING;
	if (!answered) {
		flow->target.number = 0;
		flow->stage = give_up ? STAGE_REFUSED : STAGE_HELD;
		flow->ended = give_up;
		flow->attempt++;
	}
	bpf_spin_unlock(&entry->lock);
	if (answered)
		return STATUS_ANSWERED;
	drop_translation(flow);
	expire_conntrack(skb, &flow->legs[ORIGINAL], 0);
	if (!give_up)
		return STATUS_OK;
	// Go will send the held SYN on to be refused. The record must not expire before that, however long ago the
	// client last sent a SYN.
	flow->sides[CLIENT].seen = now();
	// Egress counts the refusals of the node's own clients.
	if (flow->from_node)
		claim_ending(flow);
	else
		report_fault(flow, REASON_NO_ENDPOINTS, CAUSE_NONE);
	return STATUS_OK;
}

// branch opens a flow for the relay to send the trunk's DNS query to the call's endpoint. For a pod, the branch has the
// pod's address and a free port, so the firewall judges it as the pod's own.
GLOBAL enum status branch(struct __sk_buff *skb, const struct flow *trunk, struct call *call)
{
	struct flow *flow = trunk && call ? new_flow(&trunk->legs[ORIGINAL], NO_SLOT) : NULL;
	enum status status = STATUS_NO_ENDPOINT;

	if (!flow)
		return STATUS_FULL;
	flow->branch = true;
	flow->stage = STAGE_SPLICED;
	flow->target = (struct target){.port_id = trunk->target.port_id, .set = trunk->target.set};
	flow->from_node = flow->dials_from_node = trunk->from_node;
	flow->captures[CLIENT] = trunk->captures[CLIENT];
	call->slot = flow->slot;
	if (aim(&flow->target, &call->decision.target.endpoint)) {
		if (flow->dials_from_node)
			status = dial_from_node(skb, flow, call);
		else
			status = reserve_port(skb, flow, ORIGINAL) ? STATUS_OK : STATUS_NO_PORT;
	}
	if (status != STATUS_OK)
		destroy(flow);
	return status;
}

// splice sends the peers' segments to Go's sockets from now on.
INLINE enum status splice(struct flow_entry *entry, const struct call *call)
{
	struct flow *flow = &entry->flow;
	bool ready;

	if (is_localhost(flow)) {
		// The tuple is that of Go's own connection to the endpoint, which `sluice flows` shows.
		flow->legs[TRANSLATED] = call->tuple;
		flow->target.endpoint = call->decision.target.endpoint;
		aim(&flow->target, &call->decision.target.endpoint);
		flow->stage = STAGE_SPLICED;
		if (flow->attempt)
			METER(flow->target.port_id, retries, flow->attempt);
		note_accepted(flow);
		return STATUS_OK;
	}
	bpf_spin_lock(&entry->lock);
	ready = flow->carrier == CARRIER_RELAY && flow->stage == STAGE_ANSWERED;
	if (ready)
		splice_flow(flow);
	bpf_spin_unlock(&entry->lock);
	return ready ? STATUS_OK : STATUS_NO_FLOW;
}

// release moves a flow to the direct lane before its handshake is complete. It succeeds too if the flow has already
// gone direct, since Go may still hold a SYN-ACK that it must send on.
INLINE enum status release(struct flow *flow, const struct call *call)
{
	if (flow->carrier == CARRIER_DIRECT && flow->target.number)
		return STATUS_OK;
	if (flow->carrier != CARRIER_RELAY || flow->stage == STAGE_SPLICED || flow->dials_from_node)
		return STATUS_NO_FLOW;
	leave_relay(flow, call->decision.reason);
	return ensure_endpoint(flow) ? STATUS_OK : STATUS_NO_ENDPOINT;
}

INLINE bool needs_reopening(struct flow *flow, bool side)
{
	if (!flow->clamped[side] || is_throttled(flow, side))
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
		call->needs_loosening = flow->offered && may_overshoot(flow);
	}
	if (flow->carrier != CARRIER_RELAY)
		call->outcome = OUTCOME_TAKEN;
	call->reopen[CLIENT] = needs_reopening(flow, CLIENT);
	call->reopen[ENDPOINT] = needs_reopening(flow, ENDPOINT);
	bpf_spin_unlock(&entry->lock);
	if (switched)
		COUNT(flows[CARRIER_HANDOFF], 1);
}

GLOBAL enum status offer(struct call *call)
{
	struct flow_entry *entry = call ? entry_at(call->slot) : NULL;
	struct flow *flow;

	if (!entry)
		return STATUS_NO_FLOW;
	flow = &entry->flow;
	if (is_localhost(flow)) {
		call->outcome = OUTCOME_LOCALHOST;
	} else if (protocol_of(flow) == PROTO_TCP) {
		offer_connection(entry, call);
	} else if (flow->target.number) {
		if (flow->carrier == CARRIER_RELAY) {
			flow->carrier = CARRIER_HANDOFF;
			COUNT(flows[CARRIER_HANDOFF], 1);
		}
		call->outcome = OUTCOME_TAKEN;
	}
	return STATUS_OK;
}

// describe fills in the flow's state, and the tuple that its endpoint sees.
GLOBAL enum status describe(struct __sk_buff *skb, const struct flow *flow, struct call *call)
{
	struct tracking tracking = {};

	if (!flow || !call || has_expired(flow))
		return STATUS_NO_FLOW;
	call->state = state_of(flow);
	call->answers_others = flow->waiting_since && answers_others(&flow->target, flow->waiting_since);
	call->tuple = flow->legs[TRANSLATED];
	if (flow->dials_from_node) {
		call->under_way = find_receiver(skb, &flow->legs[ORIGINAL], true) == RECEIVER_CONNECTED;
	} else if (find_conntrack(skb, &flow->legs[ORIGINAL], false, &tracking) && tracking.has_dnat) {
		call->under_way = true;
		call->tuple = tracking.other;
	}
	return STATUS_OK;
}

INLINE enum status act_on_flow(struct __sk_buff *skb, struct call *call)
{
	struct flow_entry *entry = entry_at(call->slot);
	struct flow *flow;

	if (!entry || !(call->generation & 1) || entry->flow.generation != call->generation)
		return STATUS_NO_FLOW;
	flow = &entry->flow;
	switch (call->operation) {
	case OP_CONNECT:
		return connect(skb, call);
	case OP_HOLD:
	case OP_GIVE_UP:
		return hold(skb, call, call->operation == OP_GIVE_UP);
	case OP_BRANCH:
		return branch(skb, flow, call);
	case OP_SPLICE:
		return splice(entry, call);
	case OP_RELEASE:
		return release(flow, call);
	case OP_OFFER:
		return offer(call);
	case OP_LOOSENED:
		flow->loosened = lap_of(flow);
		return STATUS_OK;
	case OP_CLOSE:
		flow->ended = true;
		if (call->decision.reason)
			report_fault(flow, call->decision.reason, CAUSE_NONE);
		return STATUS_OK;
	case OP_REPORT:
		// eBPF sees nothing of the attempts that Go makes for a localhost NodePort.
		if (is_localhost(flow) && call->cause && !flow->target.number) {
			flow->target.endpoint = call->decision.target.endpoint;
			flow->attempt++;
		}
		report_fault(flow, call->decision.reason, call->cause);
		return STATUS_OK;
	case OP_DESCRIBE:
		return describe(skb, flow, call);
	}
	return STATUS_INVALID;
}

GLOBAL enum verdict explain(struct __sk_buff *skb, struct call *call)
{
	struct packet p = {};

	if (!call)
		return VERDICT_PASS;
	p.tuple = call->tuple;
	p.ipv6 = is_ipv6(&p.tuple.dst);
	p.egress = !call->ifindex;
	p.link_flags = flags_of_link(call->ifindex);
	call->decision.hypothetical = true;
	return decide(skb, &p, &call->decision);
}

INLINE enum status find(struct call *call)
{
	struct place place = {};

	if (!find_flow(&call->tuple, &place))
		return STATUS_NO_FLOW;
	call->slot = place.slot;
	return STATUS_OK;
}

INLINE enum status perform(struct __sk_buff *skb, struct call *call)
{
	struct target *target = &call->decision.target;

	switch (call->operation) {
	case OP_FIND:
		return find(call);
	case OP_PINNED:
		return find_pin(target->port_id, &call->tuple.src, &target->endpoint) ? STATUS_OK : STATUS_NO_FLOW;
	case OP_PIN:
		return set_pin(target->port_id, &call->tuple.src, &target->endpoint) ? STATUS_OK : STATUS_FULL;
	case OP_AVOID:
		// Only Go knows of a DNS endpoint that leaves queries unanswered.
		extend_streak(target, CAUSE_NONE);
		avoid_endpoint(target, call->everyone ? NULL : &call->tuple.src, call->milliseconds * MILLISECOND);
		return STATUS_OK;
	case OP_RESCUE:
		rescue_overdue();
		return STATUS_OK;
	case OP_SWEEP:
		sweep_slots(skb, &call->sweep);
		call->slot = call->sweep.next - 1;
		return STATUS_OK;
	case OP_DRAW:
		// The call may name an endpoint that has just failed the flow.
		aim(target, &target->endpoint);
		return pick(target, &call->tuple.src, FOR_RELAY) ? STATUS_OK : STATUS_NO_ENDPOINT;
	case OP_EXPLAIN:
		if (explain(skb, call) >= VERDICT_RELAY)
			pick(target, &call->tuple.src, FOR_EXPLANATION);
		return STATUS_OK;
	}
	return act_on_flow(skb, call);
}

// The reply is the call as the operation left it, and the flow in the call's slot.
SEC("tc")
int sluice_control(struct __sk_buff *skb)
{
	struct flow_entry *entry;
	enum status status;
	struct call call;

	if (bpf_skb_load_bytes(skb, offsetof(struct message, call), &call, sizeof(call)))
		return STATUS_INVALID;
	status = perform(skb, &call);
	entry = entry_at(call.slot);
	if (entry) {
		mind_load(&entry->flow);
		bpf_skb_store_bytes(skb, offsetof(struct message, flow), &entry->flow, sizeof(entry->flow), 0);
	}
	if (bpf_skb_store_bytes(skb, offsetof(struct message, call), &call, sizeof(call), 0))
		return STATUS_INVALID;
	return status;
}
