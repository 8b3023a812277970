// IP fragments. tc runs before reassembly, so later ones must be told what the first one knew.
#pragma once

#include "packet.h"

struct fragment_key {
	union address src, dst;
	__u32 id, protocol;
};

struct first_fragment {
	__u16 sport, dport;
	bool for_relay;
	__u8 unused[3];
};

MAP(fragments, BPF_MAP_TYPE_LRU_HASH, struct fragment_key, struct first_fragment, 4096);

// share_ports keeps the ports of a first fragment, and gives them to later ones.
GLOBAL int share_ports(struct packet *p, __u32 id)
{
	struct first_fragment first, *known;
	struct fragment_key key;

	if (!p)
		return false;
	if (p->tuple.protocol == PROTO_UDP)
		p->datagram_id = id;
	key = (struct fragment_key){p->tuple.src, p->tuple.dst, id, p->tuple.protocol};
	if (p->shape == SHAPE_FIRST_FRAGMENT) {
		first = (struct first_fragment){p->tuple.sport, p->tuple.dport};
		bpf_map_update_elem(&fragments, &key, &first, BPF_ANY);
		return true;
	}
	known = bpf_map_lookup_elem(&fragments, &key);
	if (!known)
		return false;
	p->tuple.sport = known->sport;
	p->tuple.dport = known->dport;
	return true;
}

// share_way keeps whether the first fragment of a datagram is for the relay, and
// returns that for each. Fragments that a hand-off parted would never be reassembled.
GLOBAL int share_way(const struct packet *p, bool for_relay)
{
	struct first_fragment *known;
	struct fragment_key key;

	if (!p)
		return for_relay;
	key = (struct fragment_key){p->tuple.src, p->tuple.dst, p->datagram_id, PROTO_UDP};
	known = bpf_map_lookup_elem(&fragments, &key);
	if (!known)
		return for_relay;
	if (p->shape == SHAPE_FIRST_FRAGMENT)
		known->for_relay = for_relay;
	return known->for_relay;
}
