// tc ingress: packets that enter the node.

#include "carry.h"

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

// awaits_egress is true of a direct flow's usual reply, whose record need not be read yet.
INLINE bool awaits_egress(const struct packet *p)
{
	return p->place.crosses_late && p->place.from == ENDPOINT && !is_error(p) && !(p->link_flags & LINK_BRIDGED);
}

SEC("tc")
int sluice_ingress(struct __sk_buff *skb)
{
	struct packet p = {.link_flags = flags_of_link(skb->ifindex)};
	struct flow_entry *entry;
	__u32 generation;

	// Only a decision made here may deliver a packet to the relay, or spare it a hook.
	skb->mark &= ~relay_mark;
	if (skb->tc_index >= TRANSLATED && skb->tc_index <= DETOURED)
		skb->tc_index = 0;
	if (!p.link_flags || (skb->pkt_type != PACKET_HOST && !(p.link_flags & LINK_BRIDGED)) || !parse(skb, &p))
		return NEXT;
	generation = locate_packet(&p.tuple, true, &p.place);
	if (awaits_egress(&p))
		return NEXT;
	entry = located(generation, &p.place);
	if (entry && p.place.from == ENDPOINT)
		return p.place.leg == OUTER ? NEXT : carry(skb, &p, &entry->flow);
	// A frame that a bridge only switches starts no flow, but it can clash with one.
	if (!entry && !is_addressed_to_node(skb))
		return NEXT;
	return from_client(skb, &p, entry);
}

// What turns round is already translated, and has the addresses of another link.
SEC("tc")
int sluice_turn(struct __sk_buff *skb)
{
	bpf_skb_change_type(skb, PACKET_HOST);
	return skb->tc_index == DETOURED ? end_detour(skb) : NEXT;
}
