// What every other file builds on.
#pragma once

#include <linux/bpf.h>
#include <linux/pkt_cls.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define INLINE static __always_inline

// The verifier checks a global function once, and any other at each call. The
// price is that it must return a number and test its pointers for NULL. A chain of
// calls may use 512 bytes of stack, and Linux 6.1 counts at least 32 for each.
#define GLOBAL __noinline

// A global function cannot be void, so one without a result has this type.
enum nothing { DONE };

// What a tc hook does with a packet.
enum action {
	// The packet goes on, to other tc programs first.
	NEXT = TC_ACT_UNSPEC,
	// Use the function drop, which counts. A bare DROP follows report_failure, or a test for NULL that cannot fail.
	DROP = TC_ACT_SHOT,
	REDIRECT = TC_ACT_REDIRECT,
	// This one never reaches the kernel: the packet now has a flow to follow.
	STARTED = -3,
};

// swallow drops a packet without telling a sender on the node. After such an error, TCP would
// try again sooner, and give up within seconds. tcx has no action for this, but no link has index 0.
INLINE enum action swallow(void)
{
	return bpf_redirect(0, 0);
}

// ENSURE writes only a change, which leaves other CPUs their copy of the cache line.
#define ENSURE(field, value)                                        \
	do {                                                        \
		if (*(volatile typeof(field) *)&(field) != (value)) \
			(field) = (value);                          \
	} while (0)

#define MIN(a, b) ((a) < (b) ? (a) : (b))

#define AF_INET 2
#define AF_INET6 10
#define PACKET_HOST 0
#define ETH_ALEN 6
#define ETH_HLEN 14
#define ETH_P_IP 0x0800
#define ETH_P_IPV6 0x86dd

#define PROTO_ICMP 1
#define PROTO_TCP 6
#define PROTO_UDP 17
#define PROTO_ICMP6 58
#define PROTO_SCTP 132

// The daemon sets these when it loads the programs.
volatile const __u32 flow_slots, recent_rings;
volatile const __u64 udp_idle;
volatile const bool bypass_enabled, meters_always;
volatile const __u16 first_note;

// after compares sequence numbers and timestamps, which wrap.
INLINE bool after(__u32 a, __u32 b)
{
	return (__s32)(a - b) > 0;
}
