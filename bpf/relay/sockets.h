// The relay's sockets, and whether it takes new flows.
#pragma once

#include "../maps/clock.h"
#include "../packet/address.h"

enum relay_socket {
	// On the node, for localhost NodePorts: the TCP listener, and datagrams from either side.
	SOCKET_LISTENER,
	SOCKET_NODE_CLIENTS,
	SOCKET_NODE_ENDPOINTS,
	// In the relay's namespace: datagrams from either side.
	SOCKET_CLIENTS,
	SOCKET_ENDPOINTS,
	SOCKETS_PER_FAMILY,
};

MAP(relay_sockets, BPF_MAP_TYPE_SOCKMAP, __u32, __u64, 2 * SOCKETS_PER_FAMILY);

INLINE struct bpf_sock *relay_socket(bool ipv6, enum relay_socket role)
{
	__u32 index = (ipv6 ? SOCKETS_PER_FAMILY : 0) + role;

	return bpf_map_lookup_elem(&relay_sockets, &index);
}

// The time until which new flows may go to the relay, or zero if it has closed the lane.
MAP(relay_heartbeat, BPF_MAP_TYPE_ARRAY, __u32, __u64, 1);

// Whether work waits too long for the relay.
MAP(relay_behind, BPF_MAP_TYPE_ARRAY, __u32, __u32, 1);

// RELAY_CLOSED: the daemon has closed the lane, or has died, which empties relay_sockets at once.
// RELAY_LATE: the heartbeat has lapsed, within a second of the daemon freezing or pausing for a long takeover.
// RELAY_BEHIND: the relay finishes what it has begun, and takes no new flows.
enum relay_state { RELAY_CLOSED, RELAY_LATE, RELAY_BEHIND, RELAY_OPEN };

GLOBAL enum relay_state state_of_relay(bool ipv6)
{
	__u64 *until = only_entry(&relay_heartbeat);
	__u32 *behind = only_entry(&relay_behind);
	struct bpf_sock *listener;

	if (!until || !behind || !*until)
		return RELAY_CLOSED;
	listener = relay_socket(ipv6, SOCKET_LISTENER);
	if (!listener)
		return RELAY_CLOSED;
	bpf_sk_release(listener);
	if (now() >= *until)
		return RELAY_LATE;
	return *behind ? RELAY_BEHIND : RELAY_OPEN;
}

INLINE bool relay_is_running(bool ipv6)
{
	return state_of_relay(ipv6) >= RELAY_BEHIND;
}

INLINE bool relay_is_open(bool ipv6)
{
	return state_of_relay(ipv6) == RELAY_OPEN;
}

enum receiver { RECEIVER_NONE, RECEIVER_LISTENER, RECEIVER_CONNECTED };

// The verifier takes the results of the two lookups for different types, and lets
// no instruction read both. The barrier keeps the compiler from merging the reads.
INLINE enum receiver release_receiver(struct bpf_sock *sk, __u32 listening)
{
	bool listens;

	if (!sk)
		return RECEIVER_NONE;
	listens = sk->state == listening;
	asm volatile("" ::"i"(listening), "r"(listens));
	bpf_sk_release(sk);
	return listens ? RECEIVER_LISTENER : RECEIVER_CONNECTED;
}

// find_receiver says what kind of socket on the node would get packets with the
// tuple. One in TIME_WAIT counts as connected.
GLOBAL enum receiver find_receiver(struct __sk_buff *skb, const struct tuple *tuple, bool reversed)
{
	struct bpf_sock_tuple key = {};
	__u32 size;

	if (!tuple)
		return RECEIVER_NONE;
	size = socket_tuple(&key, tuple, reversed);
	if (tuple->protocol == PROTO_TCP)
		return release_receiver(bpf_skc_lookup_tcp(skb, &key, size, BPF_F_CURRENT_NETNS, 0), BPF_TCP_LISTEN);
	if (tuple->protocol == PROTO_UDP)
		return release_receiver(bpf_sk_lookup_udp(skb, &key, size, BPF_F_CURRENT_NETNS, 0), BPF_TCP_CLOSE);
	return RECEIVER_NONE;
}
