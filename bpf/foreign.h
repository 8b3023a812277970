// Flows that netfilter masquerades, as a CNI does with what leaves the pod network.
#pragma once

#include "start.h"

// is_unmasqueraded is true of the relay's usual first packet, which has another host's
// address. One with the node's may be on any leg of another flow, by netfilter's choice.
INLINE bool is_unmasqueraded(const struct packet *p, const struct flow_entry *entry)
{
	return entry && p->place.leg == MIDDLE && !entry->flow.from_node;
}

// dialled_flow returns the flow of the relay's socket that sent the SYN.
INLINE struct flow_entry *dialled_flow(struct __sk_buff *skb, const struct packet *p)
{
	struct bpf_sock *sk = skb->sk ? bpf_sk_fullsock(skb->sk) : NULL;
	struct tuple middle = p->tuple;
	struct flow_entry *entry;
	struct place place;
	__be32 ipv4;

	if (!sk)
		return NULL;
	ipv4 = sk->src_ip4;
	// The verifier would refuse one read from an address that the compiler picks.
	barrier_var(ipv4);
	middle.src = (union address){.words = {sk->src_ip6[0], sk->src_ip6[1], sk->src_ip6[2], sk->src_ip6[3]}};
	barrier();
	if (!p->ipv6)
		set_ipv4(&middle.src, ipv4);
	middle.sport = sk->src_port;
	entry = find_leg(&middle, &place);
	return entry && place.leg == MIDDLE && place.from == CLIENT ? entry : NULL;
}

// sender_of returns the flow of a first packet that the relay sent. The relay sends
// all datagrams from one socket, so it names their flow in place of a time of departure.
INLINE struct flow *sender_of(struct __sk_buff *skb, const struct packet *p, __u64 tag)
{
	struct flow_entry *entry = p->tuple.protocol == PROTO_TCP ? dialled_flow(skb, p) : entry_at(tag - 1);
	struct flow *flow = entry ? &entry->flow : NULL;

	if (!flow || protocol_of(flow) != p->tuple.protocol || flow->legs[MIDDLE].dport != p->tuple.dport ||
	    !same_address(&flow->legs[MIDDLE].dst, &p->tuple.dst))
		return NULL;
	return flow;
}

// make_way clears the tuple that netfilter has chosen of any flow that is over.
// Netfilter does not know the legs that eBPF makes, so it may pick one of them.
GLOBAL int make_way(const struct tuple *tuple)
{
	struct place place;
	struct flow_entry *holder = find_leg(tuple, &place);

	// If the holder's leg was netfilter's too, then netfilter has given it up.
	if (holder && (may_evict(&holder->flow, ATTEMPTS_BEFORE_DOUBTFUL) ||
		       (place.leg == WIRE && holder->flow.foreign_nat && protocol_of(&holder->flow) == PROTO_UDP)))
		destroy(&holder->flow);
	return 0;
}

INLINE bool has_source(const struct tuple *leg, const struct tuple *tuple)
{
	return leg->sport == tuple->sport && same_address(&leg->src, &tuple->src);
}

// adopt records the source that netfilter gave a first packet of the relay, as the
// flow's wire leg. It returns STARTED, or the packet's fate if it is on no leg.
GLOBAL int adopt(struct __sk_buff *skb, struct packet *p, __u64 tag)
{
	struct flow *flow;

	if (!p)
		return DROP;
	flow = sender_of(skb, p, tag);
	// Netfilter has left the packet alone, for all that can be told.
	if (flow ? has_source(&flow->legs[MIDDLE], &p->tuple) : !tag && p->place.leg == MIDDLE)
		return STARTED;
	// A datagram whose flow has gone would leave with no way back, and unmasqueraded.
	if (!flow || !(address_flags(&p->tuple.src) & ADDRESS_LOCAL) || flow->to_node)
		return tag ? DROP : NEXT;
	// Of the node's own direct flow the relay sends only what must be fragmented. The
	// rest passes netfilter by, and the endpoint must see one source.
	if (flow->carrier == CARRIER_DIRECT && flow->from_node) {
		p->place.from = CLIENT;
		return rewrite(skb, p, &flow->legs[MIDDLE]) ? DROP : STARTED;
	}
	if (has_source(&flow->legs[WIRE], &p->tuple))
		return STARTED;
	drop_leg(flow, WIRE);
	make_way(&p->tuple);
	if (!index_leg(flow, &p->tuple, WIRE)) {
		// The relay asks why, and tries again from another port. Without the mark,
		// the reset would be routed to the client whose address the relay dials from.
		flow->clashed = true;
		skb->mark |= relay_mark;
		return tag ? DROP : refuse(skb, p);
	}
	flow->foreign_nat = true;
	publish_wire(flow, &p->tuple);
	return STARTED;
}
