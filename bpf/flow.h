// A flow's record, and what follows from it.
#pragma once

#include "model.h"

enum side { CLIENT, ENDPOINT };
enum leg { OUTER, MIDDLE, WIRE, LEGS };

enum carrier {
	CARRIER_RELAY,
	CARRIER_HANDOFF,
	CARRIER_DIRECT,
	// Traffic for no Service, whose source port changes because a flow has the
	// same addresses and ports.
	CARRIER_REMAPPED,
	CARRIERS,
};

enum stream_flag {
	STREAM_SYN = 1 << 0,
	STREAM_ACKS = 1 << 1,
	STREAM_FIN = 1 << 2,
	STREAM_RESET = 1 << 3,
	// The options of its SYN.
	STREAM_SCALES = 1 << 4,
	STREAM_SACK = 1 << 5,
	STREAM_TIMESTAMPS = 1 << 6,
	// Its numbers cannot be trusted: it had two handshakes, or IP fragments.
	STREAM_MUDDLED = 1 << 7,
};

// What one TCP speaker has said so far.
struct stream {
	__u32 isn;
	// One past the highest sequence number that it has used.
	__u32 end;
	__u32 acked;
	__u32 timestamp;
	__u16 window, mss;
	__u8 scale, flags;
	__u16 unused;
};

// What changes with each packet from one side. It fills a cache line, so that the
// CPUs of the two sides do not take one from each other.
struct half {
	__u64 seen, bytes;
	// The peer, and the relay's socket that faces it.
	struct stream peer, relay;
};

// Arrays of two are indexed by side. Two CPUs may write a flow at once, one for
// each side, so its flags are bytes of their own.
struct flow {
	// Each points from the client's end. One with no ports does not exist.
	struct tuple legs[LEGS];
	__u64 port_id;
	struct half sides[2];
	__u64 created;
	// When the client last sent a SYN that has had no answer.
	__u64 knocked;
	// The generation tells this flow from others that had its slot. It is zero
	// while the flow is being made or destroyed.
	__u32 slot, generation;
	__u32 epoch;
	// The link that the client's first packet came in on.
	__u32 came_in;
	// The most that the client may be told to send in one segment.
	__u16 mss_limit;
	__u8 carrier, set;
	bool from_node, to_node;
	bool masquerade;
	// The wire leg is netfilter's work, so netfilter undoes it.
	bool foreign_nat;
	// Netfilter chose a wire leg that another flow has.
	bool clashed;
	// It has no outer leg of its own: the relay asks two endpoints at once.
	bool branch;
	bool answered, ended, aborted;
	// A packet for the endpoint has passed the node's firewall.
	bool sent;
	__u8 retries, probes;
	// The steps of a hand-off.
	bool offered, settled;
	bool drain[2], endpoint_first, clamped[2], crossed[2];
	__u8 unused[7];
};

// The lock stands apart so that the rest can be passed to global functions. It
// orders the packets of a relayed TCP flow with the moment of its hand-off.
struct flow_entry {
	struct flow flow;
	struct bpf_spin_lock lock;
	__u32 unused;
};

enum flow_state { STATE_OPENING, STATE_ESTABLISHED, STATE_CLOSING, STATE_CLOSED };

INLINE __u8 protocol_of(const struct flow *flow)
{
	return flow->legs[OUTER].protocol;
}

INLINE bool has_leg(const struct flow *flow, enum leg leg)
{
	return flow->legs[leg].dport != 0;
}

// last_leg is the one that the endpoint sees.
INLINE const struct tuple *last_leg(const struct flow *flow)
{
	return has_leg(flow, WIRE) ? &flow->legs[WIRE] : &flow->legs[MIDDLE];
}

// needs_masquerade includes the client that is its own endpoint, which would
// otherwise answer itself without passing the node.
INLINE bool needs_masquerade(const struct flow *flow)
{
	const struct tuple *middle = &flow->legs[MIDDLE];

	return has_leg(flow, WIRE) ||
	       (!flow->to_node && (flow->masquerade || same_address(&middle->src, &middle->dst)));
}

INLINE __u64 last_seen(const struct flow *flow)
{
	return flow->sides[CLIENT].seen > flow->sides[ENDPOINT].seen ? flow->sides[CLIENT].seen
								     : flow->sides[ENDPOINT].seen;
}

// seq_offset is what a side's sequence numbers gain as they cross to the other leg.
INLINE __u32 seq_offset(const struct flow *flow, bool side)
{
	if (flow->carrier >= CARRIER_DIRECT)
		return 0;
	return flow->sides[!side].relay.isn - flow->sides[side].peer.isn;
}

// undelivered is how much of a side's stream the other peer has yet to acknowledge.
INLINE __u32 undelivered(const struct flow *flow, bool side)
{
	return flow->sides[side].peer.end + seq_offset(flow, side) - flow->sides[!side].peer.acked;
}

INLINE bool both_finished(const struct flow *flow)
{
	return flow->sides[CLIENT].peer.flags & flow->sides[ENDPOINT].peer.flags & STREAM_FIN;
}

INLINE enum flow_state tcp_state(const struct flow *flow)
{
	__u8 client = flow->sides[CLIENT].peer.flags, endpoint = flow->sides[ENDPOINT].peer.flags;
	// An endpoint's reset does not end a relayed flow: the relay may dial another.
	__u8 far_end = flow->carrier == CARRIER_RELAY ? flow->sides[CLIENT].relay.flags : endpoint;

	if ((client | far_end) & STREAM_RESET)
		return STATE_CLOSED;
	if (both_finished(flow) && !(undelivered(flow, CLIENT) | undelivered(flow, ENDPOINT)))
		return STATE_CLOSED;
	if ((client | endpoint) & STREAM_FIN)
		return STATE_CLOSING;
	return flow->answered && client & STREAM_ACKS ? STATE_ESTABLISHED : STATE_OPENING;
}

GLOBAL int flow_state(const struct flow *flow)
{
	if (!flow || flow->ended)
		return STATE_CLOSED;
	if (protocol_of(flow) == PROTO_TCP)
		return tcp_state(flow);
	return flow->answered ? STATE_ESTABLISHED : STATE_OPENING;
}

// idle_limit is how long the flow may be silent before it is forgotten.
INLINE __u64 idle_limit(const struct flow *flow)
{
	enum flow_state state;

	if (protocol_of(flow) == PROTO_UDP)
		return udp_idle;
	state = flow_state(flow);
	// The relay may still owe a slow peer bytes after the end that it announced.
	if (flow->ended && flow->carrier == CARRIER_RELAY)
		return 2 * MINUTE;
	if ((state == STATE_OPENING && !flow->branch) || state == STATE_CLOSED)
		return 10 * SECOND;
	// The relay's keepalives and the probes of a closed window are never this far apart.
	if (flow->carrier == CARRIER_RELAY || both_finished(flow))
		return 15 * MINUTE;
	return 24 * HOUR;
}

INLINE bool has_expired(const struct flow *flow)
{
	return now() > last_seen(flow) + idle_limit(flow);
}
