// tc ingress of the link from the relay's namespace: packets at the end of their detour.
// Nothing else enters the node by this link.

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

SEC("tc")
int sluice_return(struct __sk_buff *skb)
{
	struct packet p = {.link_flags = LINK_ETHERNET};
	struct flow_entry *entry;
	struct label label;
	struct flow *flow;

	if (bpf_skb_load_bytes(skb, 0, &label, sizeof(label)))
		return DROP;
	if (label.magic == LABEL_MAGIC) {
		entry = entry_at(label.slot);
		if (!entry || entry->flow.generation != label.generation)
			return DROP;
		return resume(skb, &entry->flow, label.side);
	}
	if (!parse(skb, &p) || !is_segment(&p))
		return DROP;
	flow = find_flow(&p.tuple, &p.place);
	if (!flow || (!flow->branch && !relay_speaks(skb, &p)))
		return DROP;
	return resume(skb, flow, p.place.from);
}
