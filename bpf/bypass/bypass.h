// The bypass: a lasting flow's packets skip netfilter and routing, where that changes nothing.
//
// One packet, the probe, passes through netfilter and routing, and tc egress records the result. For the next second,
// packets that arrive like the probe are given the same translation, link and next hop. Then another probe must reach
// tc egress, or the bypass stays off.
#pragma once

#include "../choice/tag.h"
#include "../flow/conntrack.h"
#include "../flow/table.h"
#include "../flow/track.h"
#include "loosen.h"
#include "replay.h"

// Younger flows are not worth a probe.
#define BYPASS_AGE (100 * MILLISECOND)
#define PROBE_LIFE_MS 1000
// This paces the probes of a flow that cannot be bypassed.
#define PROBE_BACKOFF_MS 50

INLINE struct hop *hop_of(struct flow *flow, __u8 side)
{
	return side == CLIENT ? &flow->hops[CLIENT] : &flow->hops[ENDPOINT];
}

// wire_size is the size of the largest IP packet that this one will become.
INLINE __u16 wire_size(struct __sk_buff *skb, const struct packet *p)
{
	__u32 headers = p->l4 - p->l3;

	if (!skb->gso_size)
		return headers + p->length;
	return headers + (p->tcp_length ?: UDP_HEADER_SIZE) + skb->gso_size;
}

// may_bypass reports whether the packet, at ingress, is an ordinary one of a lasting flow.
INLINE bool may_bypass(const struct packet *p, const struct flow *flow)
{
	const __u16 plain_link = LINK_ETHERNET | LINK_PLAIN_INGRESS;
	__u8 streams = flow->sides[CLIENT].peer.flags | flow->sides[ENDPOINT].peer.flags;

	if (!bypass_enabled || (p->link_flags & plain_link) != plain_link)
		return false;
	if (flow->carrier == CARRIER_RELAY && (!is_spliced(flow) || flow->branch))
		return false;
	if (!is_plain(p) || p->ttl <= 1)
		return false;
	if (p->tuple.protocol == PROTO_UDP)
		return true;
	// conntrack must see the end of a connection.
	if (p->tuple.protocol != PROTO_TCP || p->flags & (TCP_SYN | TCP_FIN | TCP_RST) || streams & STREAM_FIN)
		return false;
	return flow->loosened || (flow->answered && bytes_of(flow) >= BYTES_BEFORE_LOOSENING);
}

// follows_probe reports whether a packet that enters by ifindex may be replayed: the last probe is recent, had the same
// link, mark, DSCP and TTL, and was at least as large.
INLINE bool follows_probe(struct __sk_buff *skb, const struct packet *p, const struct hop *hop, __u32 ifindex)
{
	return hop->open && lately().ms - hop->probed < PROBE_LIFE_MS && ifindex == hop->in_ifindex &&
	       skb->mark == hop->mark && !((p->tos ^ hop->tos) & ~ECN_BITS) && p->ttl == hop->ttl &&
	       wire_size(skb, p) <= hop->size;
}

// begin_probe stops the bypass in the packet's direction, and makes the packet a probe for tc egress to record.
GLOBAL enum nothing begin_probe(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	struct settings *node = only_entry(&settings);
	struct tracking tracking = {};
	struct reading clock = lately();
	struct hop *hop;
	bool tcp;

	if (!p || !flow || !node)
		return DONE;
	hop = hop_of(flow, p->place.from);
	tcp = p->tuple.protocol == PROTO_TCP;
	if (clock.time < flow->created + BYPASS_AGE)
		return DONE;
	if (!hop->open && clock.ms - hop->probed < (tcp && !flow->loosened ? PROBE_LIFE_MS : PROBE_BACKOFF_MS))
		return DONE;
	hop->open = false;
	// Another CPU must not find the hop open with the new time.
	barrier();
	hop->probed = clock.ms;
	if (node->ipsec || node->meter_rules || !find_conntrack(skb, &flow->legs[ORIGINAL], false, &tracking))
		return DONE;
	if (tracking.is_reply || !tracking.has_dnat || tracking.needs_every_packet)
		return DONE;
	if (tcp && flow->loosened != lap_of(flow)) {
		ask_for_loosening(flow);
		if (!flow->loosened)
			return DONE;
	}
	set_translation(flow, &tracking.other);
	hop->in_ifindex = skb->ifindex;
	hop->mark = skb->mark;
	hop->size = wire_size(skb, p);
	hop->tos = p->tos;
	hop->ttl = p->ttl;
	set_note(skb, NOTE_PROBE);
	return DONE;
}

// came_in_by reports whether a forwarded packet entered by the link, or by its bridge.
INLINE bool came_in_by(struct __sk_buff *skb, __u32 ifindex)
{
	struct link *link = skb->ingress_ifindex == ifindex ? NULL : find_link(ifindex);

	return skb->ingress_ifindex == (link ? link->bridge_ifindex : ifindex);
}

// end_probe records how a probe leaves, and starts the bypass if all of that can be replayed.
GLOBAL enum nothing end_probe(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	const __u16 plain_peer = LINK_PEER | LINK_PLAIN_EGRESS;
	struct hop *hop;

	if (!p || !flow || p->place.leg != (p->place.from == CLIENT ? TRANSLATED : ORIGINAL))
		return DONE;
	hop = hop_of(flow, p->place.from);
	if (!is_plain(p) || wire_size(skb, p) != hop->size || !came_in_by(skb, hop->in_ifindex))
		return DONE;
	// A tunnel or a shaper may read a mark, and may need the route that a replayed packet lacks.
	if (skb->mark != hop->mark || !(p->link_flags & LINK_ETHERNET) || has_tunnel_key(skb))
		return DONE;
	// The bridge's own qdisc and programs come before this hook, and would be skipped.
	if (p->link_flags & LINK_BRIDGED && !(p->link_flags & LINK_PLAIN_EGRESS))
		return DONE;
	if (p->tos != hop->tos || (p->ttl != hop->ttl && p->ttl != hop->ttl - 1))
		return DONE;
	if (bpf_skb_load_bytes(skb, 0, hop->macs, sizeof(hop->macs)))
		return DONE;
	hop->out_ifindex = skb->ifindex;
	hop->priority = skb->priority;
	hop->was_routed = p->ttl != hop->ttl;
	hop->into_peer = (p->link_flags & plain_peer) == plain_peer;
	// Another CPU may follow the hop as soon as this is set.
	barrier();
	hop->open = true;
	return DONE;
}

// try_bypass reports whether the packet may be replayed. If it may not, it may become the next probe.
INLINE bool try_bypass(struct __sk_buff *skb, const struct packet *p, struct flow *flow)
{
	if (!may_bypass(p, flow))
		return false;
	if (follows_probe(skb, p, hop_of(flow, p->place.from), skb->ifindex))
		return true;
	begin_probe(skb, p, flow);
	return false;
}
