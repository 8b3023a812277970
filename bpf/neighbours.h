// Questions to the node's sockets and to conntrack, about connections that are
// not in the flow table.
#pragma once

#include "address.h"

struct ip_ct_tcp {
	__u8 state;
} __attribute__((preserve_access_index));

struct nf_conn {
	unsigned long status;
	union {
		struct ip_ct_tcp tcp;
	} proto;
} __attribute__((preserve_access_index));

struct bpf_ct_opts {
	__s32 netns_id, error;
	__u8 l4proto, dir, reserved[2];
};

// A kernel without conntrack, or without BTF for it, lacks these two. Before Linux
// 6.4 a program cannot test for them, so the daemon says.
volatile const bool asks_conntrack;
extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, __u32, struct bpf_ct_opts *,
					 __u32)
__ksym __weak;
extern void bpf_ct_release(struct nf_conn *) __ksym __weak;

#define CONNTRACK_TIME_WAIT 7
#define CONNTRACK_CLOSE 8

#define CONNTRACK_NAT 0x30

enum tracking { UNTRACKED, TRACKED, TRACKED_WITH_NAT };

// tracking_of says whether netfilter knows a live connection with the tuple.
GLOBAL int tracking_of(struct __sk_buff *skb, const struct tuple *tuple)
{
	struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS};
	struct bpf_sock_tuple key = {};
	struct nf_conn *connection;
	bool translates;
	__u8 state;

	if (!tuple || !asks_conntrack || tuple->protocol == PROTO_SCTP)
		return UNTRACKED;
	options.l4proto = tuple->protocol;
	if (socket_tuple(&key, tuple, false) == sizeof(key.ipv6))
		connection = bpf_skb_ct_lookup(skb, &key, sizeof(key.ipv6), &options, sizeof(options));
	else
		connection = bpf_skb_ct_lookup(skb, &key, sizeof(key.ipv4), &options, sizeof(options));
	if (!connection)
		return UNTRACKED;
	state = connection->proto.tcp.state;
	translates = connection->status & CONNTRACK_NAT;
	bpf_ct_release(connection);
	if (tuple->protocol == PROTO_TCP && (state == CONNTRACK_TIME_WAIT || state == CONNTRACK_CLOSE))
		return UNTRACKED;
	return translates ? TRACKED_WITH_NAT : TRACKED;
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
GLOBAL int find_receiver(struct __sk_buff *skb, const struct tuple *tuple, bool reversed)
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
