// Source ports for the little that the relay sends as itself: a DNS query to a second
// endpoint, and the datagrams of a localhost NodePort.
#pragma once

#include "../flow/conntrack.h"
#include "../flow/slots.h"
#include "sockets.h"

// Both ranges avoid the NodePorts, and the ports that Linux gives its sockets by default.
#define HIGH_PORTS_FIRST 61000
#define HIGH_PORTS (65536 - HIGH_PORTS_FIRST)
#define LOW_PORTS_FIRST 1024
#define LOW_PORTS (30000 - LOW_PORTS_FIRST)

// is_free reports whether no flow, conntrack entry or socket of the node could clash with the tuple.
GLOBAL bool is_free(struct __sk_buff *skb, const struct tuple *tuple, bool on_node)
{
	struct tracking tracking = {};
	struct place place;

	return tuple && !find_flow(tuple, &place) && !find_conntrack(skb, tuple, false, &tracking) &&
	       !(on_node && find_receiver(skb, tuple, true));
}

// reserve_port gives one of the flow's legs a free source port, and indexes it.
GLOBAL bool reserve_port(struct __sk_buff *skb, struct flow *flow, enum leg leg)
{
	struct tuple *tuple = flow ? &flow->legs[leg & 1] : NULL;

	for (int attempt = 0; tuple && attempt < ATTEMPTS; attempt++) {
		__u32 random = bpf_get_prandom_u32() % (HIGH_PORTS + LOW_PORTS);

		tuple->sport = random < HIGH_PORTS ? HIGH_PORTS_FIRST + random : LOW_PORTS_FIRST + random - HIGH_PORTS;
		if (is_free(skb, tuple, flow->dials_from_node) && index_leg(flow, leg))
			return true;
	}
	return false;
}
