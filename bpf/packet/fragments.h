// IP fragments. tc runs before reassembly, and only the first fragment has the ports, so they are stored for the rest.
#pragma once

#include "../maps/define.h"
#include "packet.h"

struct fragment_key {
	union address src, dst;
	__u32 id, protocol;
};

struct first_fragment {
	__u16 sport, dport;
};

MAP(fragments, BPF_MAP_TYPE_LRU_HASH, struct fragment_key, struct first_fragment, 4096);

// share_ports keeps the ports of a first fragment, and gives them to later ones.
GLOBAL bool share_ports(struct packet *p, __u32 id)
{
	struct first_fragment first, *known;
	struct fragment_key key;

	if (!p)
		return false;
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
