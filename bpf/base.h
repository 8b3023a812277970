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
	// Prefer the function drop, which counts the reason. Return DROP itself only after report_failure, or after a
	// test for NULL that cannot fail.
	DROP = TC_ACT_SHOT,
	REDIRECT = TC_ACT_REDIRECT,
	// STARTED is internal and never returned to the kernel. It tells the caller that the packet now has a flow, and
	// must be carried as part of it.
	STARTED = -3,
};

// swallow drops a packet silently. TC_ACT_SHOT at egress returns an error to a socket of the node, whose TCP would then
// retransmit sooner and give up within seconds. tcx has no action for a silent drop, so this redirects to ifindex 0,
// which no link has.
INLINE enum action swallow(void)
{
	return bpf_redirect(0, 0);
}

// ENSURE writes a field only if its value changes, so that other CPUs keep their copy of the cache line.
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
volatile const bool handoff_enabled, bypass_enabled, meters_always;
volatile const __u16 first_note;

// after compares sequence numbers and timestamps, which wrap.
INLINE bool after(__u32 a, __u32 b)
{
	return (__s32)(a - b) > 0;
}
