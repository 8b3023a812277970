// tc ingress of the link from the relay's namespace: packets at the end of their detour.
// Nothing else enters the node by this link.

#include "../bypass/bypass.h"
#include "../relay/detour.h"
#include "../relay/handoff.h"

// The daemon builds some frames itself, and names their flow in place of the two MAC
// addresses. The first byte is one that no frame of the relay's stack begins with.
enum label_kind { LABEL_MAGIC = 0x06 };

struct label {
	__u8 magic;
	// The side in whose name the frame is sent.
	__u8 side;
	__u8 unused[2];
	__u32 slot, generation;
};

// skips_netfilter reports whether a segment in the client's name can take the bypass straight from here. It gives the
// segment the link, mark, DSCP and TTL with which it would resume, to compare them with the last probe's.
INLINE bool skips_netfilter(struct __sk_buff *skb, struct packet *p, const struct flow *flow)
{
	const struct capture *way = &flow->captures[CLIENT];

	if (!flow->loosened || flow->from_node || p->place.from != CLIENT)
		return false;
	p->link_flags = flags_of_link(way->ifindex);
	p->tos = way->tos;
	p->ttl = way->ttl;
	skb->mark = way->mark;
	return may_bypass(p, flow) && follows_probe(skb, p, &flow->hops[CLIENT], way->ifindex);
}

SEC("tc")
int sluice_return(struct __sk_buff *skb)
{
	struct packet p = {.link_flags = LINK_ETHERNET};
	struct flow_entry *entry;
	struct label label;
	struct flow *flow;

	if (bpf_skb_load_bytes(skb, 0, &label, sizeof(label)))
		return drop(REASON_NO_FLOW);
	if (label.magic == LABEL_MAGIC) {
		entry = entry_at(label.slot);
		if (!entry || entry->flow.generation != label.generation)
			return drop(REASON_NO_FLOW);
		return resume(skb, &entry->flow, label.side);
	}
	if (!parse(skb, &p) || !is_segment(&p))
		return drop(REASON_NO_FLOW);
	flow = find_flow(&p.tuple, &p.place);
	if (!flow)
		return drop(REASON_NO_FLOW);
	if (!flow->branch && !relay_speaks(skb, &p))
		return drop(REASON_STALE_SEGMENT);
	mind_load(flow);
	if (!skips_netfilter(skb, &p, flow))
		return resume(skb, flow, p.place.from);
	if (!set_tos_and_ttl(skb, p.tos, p.ttl) || !translate(skb, &p, flow))
		return drop_unedited();
	return forward(skb, &flow->hops[CLIENT]);
}
