// A flow's record, and the state and idle timeout that are derived from it.
#pragma once

#include "../maps/report.h"
#include "../maps/services.h"
#include "../packet/packet.h"

// A leg is the flow's tuple on one side of conntrack's NAT.
enum leg { ORIGINAL, TRANSLATED, LEGS };

// How far the handshake of a relayed TCP connection has come.
enum stage {
	// Go has the client's SYN, and has chosen no endpoint yet.
	STAGE_HELD,
	STAGE_DIALING,
	// Go has the endpoint's SYN-ACK.
	STAGE_ANSWERED,
	// Go has a socket for each peer.
	STAGE_SPLICED,
	// Go held the SYN, but no endpoint turned up. The SYN is to be refused as for a Service without endpoints.
	STAGE_REFUSED,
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
	// A segment came in IP fragments, so its length is unknown and stream.end cannot be trusted.
	STREAM_FRAGMENTED = 1 << 7,
};

// The TCP state of one sender, a peer or one of the relay's sockets, as its segments show it.
struct stream {
	// For SCTP this is the verification tag, and the rest is unused.
	__u32 isn;
	// One past the highest sequence number that it has used.
	__u32 end;
	__u32 acked;
	// The sender's latest TCP timestamp. A DNS flow over UDP reuses the endpoint's field for the time, by now_ms,
	// at which a reply last left by the client pod's own link, or zero.
	__u32 timestamp;
	__u16 window;
	union {
		__u16 mss;
		// For a relay's socket: the widest window, unscaled, of the peer in whose name the socket speaks.
		__u16 widest;
	};
	__u8 scale, flags;
	// The window above came from a segment after the SYN, so the window scale applies to it.
	bool past_syn;
	union {
		// The latest segment was one that its receiver could not accept.
		bool astray;
		// For a relay's socket: it has advertised a window wider than widest.
		bool shown_wider;
	};
};

// What changes with each packet from one side. It fills a cache line, so that the
// CPUs of the two sides do not take one from each other.
struct half {
	__u64 seen, bytes;
	// The peer, and the relay's socket that faces it.
	struct stream peer, relay;
};

// Where one side's packets leave the node's path for the relay. What the relay
// sends in that side's name resumes at the same place, with the same details.
struct capture {
	__u32 ifindex, mark, priority;
	__u8 macs[2 * ETH_ALEN];
	__u16 mtu;
	__u8 tos, ttl;
};

// What netfilter and routing did to one side's latest probe, which the bypass replays.
struct hop {
	// When the probe entered the node, by now_ms.
	__u32 probed;
	// How the probe came in. A packet follows it only if it is alike, and no larger.
	__u32 in_ifindex, mark;
	__u16 size;
	__u8 tos, ttl;
	// How it left.
	__u32 out_ifindex, priority;
	__u8 macs[2 * ETH_ALEN];
	bool was_routed, into_peer;
	// The probe has reached tc egress and can be replayed, so packets may bypass for PROBE_LIFE_MS.
	bool open;
	__u8 unused;
};

// Arrays of two are indexed by side. Two CPUs may write a flow at once, one for
// each side, so its flags are bytes of their own.
struct flow {
	// In both legs the source is the client's end. The translated leg's ports are zero until a hook needs them.
	struct tuple legs[LEGS];
	struct target target;
	__u64 created;
	struct half sides[2];
	struct capture captures[2];
	struct hop hops[2];
	// When the client last sent a SYN that has had no answer, by now_ms, or zero.
	__u32 waiting_since;
	// Go must take the handshake's next step by this time, by now_ms, or the flow goes direct. For DNS over UDP,
	// this is instead when Go was last given a query.
	__u32 deadline;
	// The generation tells this flow from others that had its slot. It is odd,
	// except while the flow is being made or destroyed.
	__u32 slot, generation;
	__u32 epoch;
	// The mark of the client's socket, if that is on the node.
	__u32 socket_mark;
	// The index of the connection's entry in the map recents. See relay/rescue.h.
	__u16 recent;
	__u8 carrier, stage;
	// It began on the direct lane, and Go only helps with its handshake.
	bool rescued;
	// This rises with each dial, so that Go can recognise a late event from an earlier one.
	__u8 attempt;
	// No endpoint is left after this one, so its refusal goes to the client.
	bool last_attempt;
	// The client is a socket of the node.
	bool from_node;
	// The relay speaks to the endpoint from a socket of the node, on the translated leg.
	bool dials_from_node;
	// The relay opened this flow itself, to send a client's DNS query to another endpoint.
	bool branch;
	bool dns;
	bool answered, ended;
	// The value of lap_of when conntrack was last told to accept segments outside the window, or zero if never.
	__u8 loosened;
	__u8 retries, keepalives;
	// The state of a hand-off, which Go has offered. drain: Go asks that the side be shown a closed window.
	// endpoint_first: which side is first if both are to drain. clamped: the side's window has been closed.
	// crossed: since the hand-off, the side has been sent a segment straight from the other peer.
	bool offered;
	bool drain[2], endpoint_first, clamped[2], crossed[2];
};

// The lock lies outside struct flow, because a struct with a bpf_spin_lock cannot be passed to a global function. It
// orders the packets of a relayed TCP flow with the moment of its hand-off.
struct flow_entry {
	struct flow flow;
	struct bpf_spin_lock lock;
	// How many microseconds the handshake took, if it was timed, and the flag END_REPORTED.
	__u32 log_state;
};

#define END_REPORTED (1U << 31)

// The kernel adds 64 bytes to an entry, and rounds the sum up to a power of two.
_Static_assert(sizeof(struct flow_entry) <= 512 - 64, "a larger record takes twice the memory");

enum flow_state { STATE_OPENING, STATE_ESTABLISHED, STATE_CLOSING, STATE_CLOSED };

INLINE bool is_live(const struct flow *flow)
{
	return flow->generation & 1;
}

INLINE __u8 protocol_of(const struct flow *flow)
{
	return flow->legs[ORIGINAL].protocol;
}

INLINE bool has_leg(const struct flow *flow, enum leg leg)
{
	return flow->legs[leg].dport != 0;
}

INLINE bool is_localhost(const struct flow *flow)
{
	return flow->dials_from_node && !flow->branch;
}

// is_spliced reports whether each peer talks to a socket in the relay's namespace.
INLINE bool is_spliced(const struct flow *flow)
{
	return flow->carrier == CARRIER_RELAY && flow->stage == STAGE_SPLICED && !flow->dials_from_node;
}

// scale_of returns the shift of the windows that a peer sends, and that the relay sends in its name.
INLINE __u8 scale_of(const struct flow *flow, bool side)
{
	bool agreed = flow->sides[CLIENT].peer.flags & flow->sides[ENDPOINT].peer.flags & STREAM_SCALES;

	return agreed ? flow->sides[side].peer.scale & 0xf : 0;
}

INLINE void begin_waiting(struct flow *flow)
{
	flow->waiting_since = now_ms() ?: 1;
}

INLINE __u64 last_seen(const struct flow *flow)
{
	return flow->sides[CLIENT].seen > flow->sides[ENDPOINT].seen ? flow->sides[CLIENT].seen
								     : flow->sides[ENDPOINT].seen;
}

// undelivered is how much of a side's stream the other peer has yet to acknowledge.
INLINE __u32 undelivered(const struct flow *flow, bool side)
{
	return flow->sides[side].peer.end - flow->sides[!side].peer.acked;
}

INLINE bool both_finished(const struct flow *flow)
{
	return flow->sides[CLIENT].peer.flags & flow->sides[ENDPOINT].peer.flags & STREAM_FIN;
}

// has_closed_in_order reports whether each peer has acknowledged the other's FIN.
INLINE bool has_closed_in_order(const struct flow *flow)
{
	return both_finished(flow) && !(undelivered(flow, CLIENT) | undelivered(flow, ENDPOINT));
}

INLINE enum flow_state tcp_state(const struct flow *flow)
{
	__u8 client = flow->sides[CLIENT].peer.flags, endpoint = flow->sides[ENDPOINT].peer.flags;
	// An endpoint's reset does not end a spliced flow: the relay may still owe the client bytes.
	__u8 far_end = is_spliced(flow) ? flow->sides[CLIENT].relay.flags : endpoint;

	if ((client | far_end) & STREAM_RESET || has_closed_in_order(flow))
		return STATE_CLOSED;
	if ((client | endpoint) & STREAM_FIN)
		return STATE_CLOSING;
	return flow->answered && client & STREAM_ACKS ? STATE_ESTABLISHED : STATE_OPENING;
}

GLOBAL enum flow_state state_of(const struct flow *flow)
{
	if (!flow || flow->ended)
		return STATE_CLOSED;
	if (protocol_of(flow) == PROTO_TCP)
		return tcp_state(flow);
	return flow->answered ? STATE_ESTABLISHED : STATE_OPENING;
}

#define DNS_PORT 53
// Most resolvers use a socket for one lookup, and give up on it after this long.
#define DNS_IDLE (5 * SECOND)

// idle_limit is how long the flow may be silent before it is forgotten.
INLINE __u64 idle_limit(const struct flow *flow)
{
	enum flow_state state;

	if (protocol_of(flow) == PROTO_UDP)
		return flow->dns || flow->legs[ORIGINAL].dport == DNS_PORT ? MIN(udp_idle, DNS_IDLE) : udp_idle;
	state = state_of(flow);
	// After Go has ended a spliced flow, its sockets may still have bytes to deliver to a slow peer.
	// A client that waits for a localhost NodePort backs off, so its SYNs can be more than 10 s apart.
	if (flow->ended ? is_spliced(flow) : is_localhost(flow) && state == STATE_OPENING)
		return 2 * MINUTE;
	if ((state == STATE_OPENING && !flow->branch) || state == STATE_CLOSED)
		return 10 * SECOND;
	// The relay's keepalives and the probes of a closed window are never this far apart.
	if (flow->carrier == CARRIER_RELAY || both_finished(flow))
		return 15 * MINUTE;
	return 24 * HOUR;
}

// ends_with_conntrack reports whether the flow's conntrack entry must be expired along with its record. eBPF makes a
// record for a client on the node only when a packet creates a conntrack entry. If the entry outlived the record, a
// resolver that keeps its socket would lose DNS handling for good.
INLINE bool ends_with_conntrack(const struct flow *flow)
{
	return flow->dns && flow->from_node && !flow->dials_from_node && protocol_of(flow) == PROTO_UDP;
}

INLINE bool has_expired(const struct flow *flow)
{
	// Go may wait for an endpoint for longer than the client takes to send its SYN again.
	if (flow->carrier == CARRIER_RELAY && flow->stage <= STAGE_DIALING && !flow->ended &&
	    protocol_of(flow) == PROTO_TCP && after(flow->deadline, now_ms()))
		return false;
	return now() > last_seen(flow) + idle_limit(flow);
}
