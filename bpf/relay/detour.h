// The detour through the relay's namespace.
//
// A hook captures a peer's packet and notes where. What the relay then sends in that
// peer's name resumes at the same hook, so the node sees the packets that it would have
// seen anyway. For a pod or an outside client the detour lies before netfilter, on the
// client's link. For the node's own clients it lies after netfilter, on the endpoint's.
#pragma once

#include "../choice/tag.h"
#include "../flow/flow.h"
#include "../packet/rewrite.h"

// The address of the link inside the relay's namespace.
static const __u8 relay_mac[ETH_ALEN] = {0x02, 's', 'l', 'c', 'e', 0x02};

INLINE struct capture *capture_of(struct flow *flow, __u8 side)
{
	return side == CLIENT ? &flow->captures[CLIENT] : &flow->captures[ENDPOINT];
}

// may_capture keeps a packet from the relay if it came in on another link than its side's earlier packets, and either
// link may lead to a pod. A packet with a forged source would otherwise resume on the true peer's link, where the
// node's reverse-path filter and firewall trust it.
INLINE bool may_capture(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	__u32 earlier = capture_of(flow, p->place.from)->ifindex;

	if (p->egress || !earlier || earlier == skb->ifindex)
		return true;
	return !((p->link_flags | flags_of_link(earlier)) & LINK_POD);
}

// note_capture records where the packet is, and how it travels.
GLOBAL enum nothing note_capture(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	struct capture *capture = p && flow && !is_error(p) ? capture_of(flow, p->place.from) : NULL;
	__u32 mtu = 0;

	if (!capture)
		return DONE;
	if (capture->ifindex != skb->ifindex) {
		bpf_check_mtu(skb, 0, &mtu, 0, 0);
		capture->mtu = MIN(mtu, 0xffff);
		capture->ifindex = skb->ifindex;
	}
	if (p->link_flags & LINK_ETHERNET)
		bpf_skb_load_bytes(skb, 0, capture->macs, sizeof(capture->macs));
	capture->mark = skb->mark;
	capture->priority = skb->priority;
	capture->tos = p->tuple.protocol == PROTO_TCP ? p->tos & ~ECN_BITS : p->tos;
	capture->ttl = p->ttl;
	return DONE;
}

// enter_relay sends the packet into the relay's namespace, where every address is local.
GLOBAL enum action enter_relay(struct __sk_buff *skb, const struct packet *p)
{
	struct settings *node = only_entry(&settings);

	if (!p || !node)
		return DROP;
	if (!ensure_ethernet(skb, p) || bpf_skb_store_bytes(skb, 0, relay_mac, sizeof(relay_mac), 0))
		return drop_unedited();
	// bpf_redirect_peer skips the veth's queue, but works only at ingress, for a frame that arrived as Ethernet.
	if (p->egress || !(flags_of_link(skb->ifindex) & LINK_ETHERNET))
		return bpf_redirect(node->relay_ifindex, 0);
	if (skb->pkt_type != PACKET_HOST)
		bpf_skb_change_type(skb, PACKET_HOST);
	skb->mark = 0;
	return bpf_redirect_peer(node->relay_ifindex, 0);
}

#define DEFAULT_TTL 64

// resume sends on a frame that the relay made in a side's name.
GLOBAL enum action resume(struct __sk_buff *skb, struct flow *flow, enum side side)
{
	struct capture way;

	if (!flow)
		return DROP;
	way = *capture_of(flow, side);
	// No packet of the endpoint has been captured yet, so use the client's link, with the MAC addresses swapped.
	if (!way.ifindex) {
		way = (struct capture){.ifindex = flow->captures[CLIENT].ifindex, .ttl = DEFAULT_TTL};
		__builtin_memcpy(way.macs, flow->captures[CLIENT].macs + ETH_ALEN, ETH_ALEN);
		__builtin_memcpy(way.macs + ETH_ALEN, flow->captures[CLIENT].macs, ETH_ALEN);
	}
	if (!set_tos_and_ttl(skb, way.tos, way.ttl) || bpf_skb_store_bytes(skb, 0, way.macs, sizeof(way.macs), 0))
		return drop_unedited();
	skb->mark = way.mark;
	if ((side == CLIENT) != flow->from_node) {
		set_note(skb, NOTE_ENTERS);
		return bpf_redirect(way.ifindex, BPF_F_INGRESS);
	}
	skb->priority = way.priority;
	set_note(skb, NOTE_LEAVES);
	if (flags_of_link(way.ifindex) & LINK_ETHERNET)
		return bpf_redirect(way.ifindex, 0);
	// A tunnel such as IPIP takes its far end from the packet's route, which this looks up.
	return bpf_redirect_neigh(way.ifindex, NULL, 0, 0);
}
