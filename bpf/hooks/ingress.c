// tc ingress: packets that enter the node.

#include "../flow/start.h"
#include "format1.h"

// is_addressed_to_node reports whether a frame is for this node to route.
INLINE bool is_addressed_to_node(struct __sk_buff *skb)
{
	__u8 mac[ETH_ALEN], difference = 0;
	struct link *link;

	if (skb->pkt_type == PACKET_HOST)
		return true;
	link = find_link(skb->ifindex);
	if (!link || bpf_skb_load_bytes(skb, 0, mac, sizeof(mac)))
		return false;
	for (int i = 0; i < ETH_ALEN; i++)
		difference |= mac[i] ^ link->bridge_mac[i];
	return !difference;
}

// is_translated_reply reports whether the packet is an endpoint's, in a flow with a DNAT.
GLOBAL bool is_translated_reply(struct __sk_buff *skb, const struct packet *p)
{
	struct tracking tracking = {};

	return p && find_conntrack(skb, &p->tuple, false, &tracking) && tracking.is_reply && tracking.has_dnat;
}

// switched handles a frame that a bridge would only switch. Without br_netfilter, an
// endpoint's reply to a client on the same bridge would miss conntrack, and so is
// readdressed to the node.
INLINE enum action switched(struct __sk_buff *skb, const struct packet *p, bool is_known_reply)
{
	struct settings *node = only_entry(&settings);
	struct link *link = find_link(skb->ifindex);

	if (!node || !link || (p->ipv6 ? node->bridge_netfilter[1] : node->bridge_netfilter[0]))
		return NEXT;
	if (!is_known_reply && !is_translated_reply(skb, p))
		return NEXT;
	if (bpf_skb_store_bytes(skb, 0, link->bridge_mac, ETH_ALEN, 0) || bpf_skb_change_type(skb, PACKET_HOST))
		return drop_unedited();
	return NEXT;
}

// expect_sctp_replies indexes the tuple that an SCTP flow will have, unless it is
// masqueraded. A bridge needs that, since eBPF cannot ask conntrack about SCTP.
INLINE void expect_sctp_replies(struct flow *flow)
{
	flow->legs[TRANSLATED] = flow->legs[ORIGINAL];
	flow->legs[TRANSLATED].dst = flow->target.endpoint.address;
	flow->legs[TRANSLATED].dport = flow->target.endpoint.port;
	index_leg(flow, TRANSLATED);
}

// from_endpoint handles a reply, which conntrack has yet to translate back.
INLINE enum action from_endpoint(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	if (flow->dials_from_node)
		return NEXT;
	if (flow->from_node)
		return carry(skb, p, flow);
	if (p->place.leg != TRANSLATED)
		return NEXT;
	if (try_bypass(skb, p, flow))
		return bypass(skb, p, flow);
	return p->link_flags & LINK_BRIDGED && !is_addressed_to_node(skb) ? switched(skb, p, true) : NEXT;
}

// from_relay_as_client handles a packet that the relay has sent in the client's name, as it re-enters the client's
// link. It is never bypassed here, but may become the probe that lets sluice_return bypass later ones.
INLINE enum action from_relay_as_client(struct __sk_buff *skb, struct packet *p, struct flow *flow)
{
	if (!flow->from_node && is_spliced(flow))
		try_bypass(skb, p, flow);
	if (needs_lowering(p, flow) && !lower_syn(skb, p, flow))
		return drop_unedited();
	return send_to_netfilter(skb, p, flow);
}

// judge_unreadable handles a packet that parse has rejected. conntrack reads further: it reassembles a TCP header that
// is split between fragments, and skips any number of IPv6 extension headers. Such a segment would get its connection's
// DNAT without passing the relay, and could take the place of a PROXY header.
GLOBAL enum action judge_unreadable(struct __sk_buff *skb, const struct packet *p)
{
	bool is_split, is_buried;

	// The stack itself drops a packet that is shorter than its IP header says.
	if (!p || p->l4 + p->length > skb->len)
		return NEXT;
	is_split = p->shape == SHAPE_FIRST_FRAGMENT && p->tuple.protocol == PROTO_TCP;
	is_buried = p->ipv6 && p->shape != SHAPE_LATER_FRAGMENT && is_extension(p->tuple.protocol);
	return (is_split || is_buried) && may_be_service(&p->tuple.dst) ? drop(REASON_UNREADABLE) : NEXT;
}

SEC("tc")
int sluice_ingress(struct __sk_buff *skb)
{
	struct packet p = {.link_flags = flags_of_link(skb->ifindex)};
	bool from_relay = take_note(skb, NOTE_ENTERS);
	enum action action;
	struct flow *flow;

	if (take_note(skb, NOTE_REFUSED)) {
		skb->priority = TAG_REFUSE;
		return NEXT;
	}
	take_tag(skb);
	// A pod that forwards a packet sends back the same skb, with any note that it left the node with.
	take_note(skb, NOTE_LEAVES);
	take_note(skb, NOTE_PROBE);
	take_note(skb, NOTE_KNOWN);
	if (!p.link_flags)
		return NEXT;
	if (skb->pkt_type != PACKET_HOST && !(p.link_flags & LINK_BRIDGED))
		return NEXT;
	if (!parse(skb, &p))
		return judge_unreadable(skb, &p);
	flow = find_flow(&p.tuple, &p.place);
	if (from_relay)
		return flow && p.place.from == CLIENT ? from_relay_as_client(skb, &p, flow) : NEXT;
	if (flow && p.place.from == ENDPOINT)
		return from_endpoint(skb, &p, flow);
	// Egress has just dealt with whatever else comes in on loopback.
	if (p.link_flags & LINK_LOOPBACK)
		return NEXT;
	if (!flow)
		leave_to_format1(skb, &p, FORMAT1_INGRESS);
	if (!is_addressed_to_node(skb))
		return switched(skb, &p, false);
	if (flow && flow->from_node)
		return NEXT;
	flow = flow && p.place.leg == ORIGINAL ? review(skb, &p, flow) : NULL;
	if (flow && flow->branch)
		return NEXT;
	if (flow) {
		action = flow->dns ? answer_query(skb, &p, flow->sides[ENDPOINT].peer.timestamp) : NEXT;
		return action != NEXT ? action : carry(skb, &p, flow);
	}
	if (!may_open(&p) && p.shape != SHAPE_PING)
		return NEXT;
	// A datagram for no Service gets no flow, so every such datagram comes this far. Rule it out cheaply.
	if (p.tuple.protocol == PROTO_UDP && !may_be_service(&p.tuple.dst))
		return NEXT;
	action = start(skb, &p);
	if (action != STARTED)
		return action;
	flow = find_flow(&p.tuple, &p.place);
	if (!flow)
		return drop(REASON_NO_FLOW);
	if (p.tuple.protocol == PROTO_SCTP && p.link_flags & LINK_BRIDGED)
		expect_sctp_replies(flow);
	return carry(skb, &p, flow);
}
