// tc egress, on every link and on loopback: packets that leave the node's stack.

#include "carry.h"
#include "foreign.h"

enum origin {
	// It has been through an ingress hook, or through this one before.
	FORWARDED,
	FROM_RELAY,
	FROM_NODE,
};

INLINE enum origin take_origin(struct __sk_buff *skb)
{
	if (skb->ingress_ifindex || skb->tc_index == TRANSLATED)
		return FORWARDED;
	if (!(skb->mark & relay_mark))
		return FROM_NODE;
	// A tunnel would copy the mark to its own packet, and the routing rule would act on it.
	skb->mark &= ~relay_mark;
	return FROM_RELAY;
}

// masquerade moves a packet from the middle leg to the wire leg. The first one to
// leave settles the source, since only now is its link known.
GLOBAL int masquerade(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	if (!p || !flow)
		return DROP;
	if (!has_leg(flow, WIRE)) {
		struct link *link = find_link(skb->ifindex);
		const union address *source, none = {};

		if (!link || is_error(p))
			return NEXT;
		source = p->ipv6 ? &link->source[1] : &link->source[0];
		if (same_address(source, &none) || same_address(source, &p->tuple.src))
			return NEXT;
		if (!add_wire(skb, flow, source)) {
			report_failure(&flow->legs[OUTER], flow->port_id, REASON_NO_SOURCE_PORT);
			return DROP;
		}
	}
	if (flow->foreign_nat)
		return NEXT;
	if (rewrite(skb, p, &flow->legs[WIRE]))
		return DROP;
	// On loopback the packet would keep the conntrack entry of the middle leg.
	if (flow->to_node)
		return turn_round(skb, p);
	skb->tc_index = TRANSLATED;
	return NEXT;
}

// lets_out reports whether a packet that the relay may have sent can leave. The
// kernel speaks for the relay too, without its mark, when no socket is left.
INLINE bool lets_out(struct __sk_buff *skb, const struct packet *p, const struct flow *flow, enum origin origin)
{
	return origin == FORWARDED || flow->carrier >= CARRIER_DIRECT || !is_segment(p) || relay_speaks(skb, p);
}

INLINE int follow(struct __sk_buff *skb, struct packet *p, struct flow *flow, enum origin origin)
{
	if (p->shape == SHAPE_REDIRECT)
		return DROP;
	if (p->place.from == ENDPOINT && p->place.leg != OUTER)
		return carry(skb, p, flow);
	if (p->place.from == CLIENT && p->place.leg == OUTER)
		return NEXT;
	// Only netfilter puts a forwarded first packet on a wire leg before it gets here.
	if (origin == FORWARDED && p->place.leg == WIRE && skb->tc_index != TRANSLATED && may_open(p) &&
	    (is_syn(p) || !flow->foreign_nat)) {
		make_way(&p->tuple);
		return NEXT;
	}
	if (!lets_out(skb, p, flow, origin))
		return DROP;
	if (p->place.leg != MIDDLE)
		return NEXT;
	ENSURE(flow->sent, true);
	return needs_masquerade(flow) ? masquerade(skb, p, flow) : NEXT;
}

SEC("tc")
int sluice_egress(struct __sk_buff *skb)
{
	struct packet p = {.egress = true};
	struct flow_entry *entry;
	enum origin origin;
	__u64 tag = 0;

	if (skb->tc_index == FINISHED) {
		skb->tc_index = 0;
		return NEXT;
	}
	origin = take_origin(skb);
	p.link_flags = flags_of_link(skb->ifindex);
	if (!p.link_flags || !parse(skb, &p))
		return NEXT;
	// Cutting a reassembled IPv6 packet up again may lose the note of where it came in.
	if (origin == FROM_NODE && is_fragment(&p) && !skb->sk)
		origin = FORWARDED;
	if (origin == FROM_RELAY && p.tuple.protocol == PROTO_UDP) {
		tag = skb->tstamp;
		skb->tstamp = 0;
	}
	entry = find_flow(&p.tuple, origin == FROM_NODE, &p.place);
	if (origin == FROM_NODE && (!entry || (p.place.from == CLIENT && (p.place.leg == OUTER || may_open(&p)))))
		return from_client(skb, &p, entry);
	if (origin == FROM_RELAY && (tag || is_syn(&p)) && !is_unmasqueraded(&p, entry)) {
		int verdict = adopt(skb, &p, tag);

		if (verdict != STARTED)
			return verdict;
		entry = find_leg(&p.tuple, &p.place);
	}
	return entry ? follow(skb, &p, &entry->flow, origin) : NEXT;
}
