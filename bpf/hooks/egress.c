// tc egress, on every link and on loopback: packets that leave the node's stack.

#include "../flow/node.h"
#include "format1.h"

// is_from_node reports whether a socket of the node sent the packet. A forwarded IPv6 packet that is reassembled and
// fragmented again may lose skb->ingress_ifindex, so a fragment must also have a socket.
GLOBAL bool is_from_node(struct __sk_buff *skb, const struct packet *p)
{
	return p && !skb->ingress_ifindex && (!is_fragment(p) || skb->sk);
}

SEC("tc")
int sluice_egress(struct __sk_buff *skb)
{
	struct packet p = {.egress = true};
	bool translated, is_probe;
	enum action action;
	struct flow *flow;

	if (has_note(skb, NOTE_LEAVES))
		return NEXT;
	translated = take_tag(skb);
	if (take_note(skb, NOTE_KNOWN))
		return NEXT;
	is_probe = take_note(skb, NOTE_PROBE);
	p.link_flags = flags_of_link(skb->ifindex);
	if (!p.link_flags || !parse(skb, &p))
		return NEXT;
	if (translated && is_from_node(skb, &p) && may_open(&p))
		return start_translated(skb, &p);
	flow = find_flow(&p.tuple, &p.place);
	if (!flow)
		leave_to_format1(skb, &p, FORMAT1_EGRESS);
	if (flow && is_probe)
		end_probe(skb, &p, flow);
	if (flow && flow->loosened && is_segment(&p) && !(p.flags & (TCP_SYN | TCP_FIN | TCP_RST)))
		prolong_entry(skb, flow);
	if (flow && p.place.from == ENDPOINT)
		return p.place.leg == ORIGINAL ? carry(skb, &p, flow) : NEXT;
	if (flow && (!flow->from_node || (flow->dials_from_node && p.place.leg == TRANSLATED)))
		return NEXT;
	if (skb->ingress_ifindex) {
		// The packet is forwarded, yet has the tuple of one of the node's own flows. So conntrack has reused
		// the tuple to masquerade another flow, and the node's has ended.
		if (flow && may_open(&p))
			destroy(flow);
		return NEXT;
	}
	flow = flow ? review(skb, &p, flow) : NULL;
	if (flow)
		return carry(skb, &p, flow);
	if (p.link_flags & LINK_LOOPBACK && (p.shape == SHAPE_ERROR || (is_segment(&p) && p.flags & TCP_RST && !p.seq)))
		return judge_refusal(skb, &p);
	if ((!may_open(&p) && p.shape != SHAPE_PING) || !is_from_node(skb, &p) || !may_be_service(&p.tuple.dst))
		return NEXT;
	action = start_original(skb, &p, false);
	if (action != STARTED)
		return action;
	flow = find_flow(&p.tuple, &p.place);
	return flow ? carry(skb, &p, flow) : drop(REASON_NO_FLOW);
}
