// Reading and expiring the entries of conntrack, which translates every flow.
// The kernel offers this for TCP and UDP only.
#pragma once

#include "../packet/address.h"

// The loader finds these fields in the running kernel's own structures.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

union nf_inet_addr {
	__u32 all[4];
};

struct nf_conntrack_man {
	union nf_inet_addr u3;
	union nf_conntrack_man_proto {
		__be16 all;
	} u;
};

struct nf_conntrack_tuple {
	struct nf_conntrack_man src;
	struct {
		union nf_inet_addr u3;
		union {
			__be16 all;
		} u;
	} dst;
};

struct nf_conntrack_tuple_hash {
	struct nf_conntrack_tuple tuple;
};

struct nf_ct_ext {
	__u8 offset[1];
};

struct nf_conn {
	struct nf_conntrack_tuple_hash tuplehash[2];
	unsigned long status;
	struct nf_ct_ext *ext;
};

#pragma clang attribute pop

struct bpf_ct_opts {
	__s32 netns_id, error;
	__u8 l4proto, dir, reserved[2];
};

extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, __u32, struct bpf_ct_opts *,
					 __u32) __ksym;
extern int bpf_ct_change_timeout(struct nf_conn *, __u32) __ksym;
extern void bpf_ct_release(struct nf_conn *) __ksym;

#define IPS_SEEN_REPLY 0x02
#define IPS_DST_NAT 0x20
#define IPS_SEQ_ADJUST 0x40
#define NF_CT_EXT_HELPER 0

// What conntrack knows of a tuple.
struct tracking {
	// The flow on the other side of the NAT, pointing from the client's end: translated
	// if the tuple was the original direction, and original if it was the reply.
	struct tuple other;
	bool is_reply, has_dnat, has_answer;
	// A helper reads the payload, or sequence numbers are being adjusted.
	bool needs_every_packet;
};

INLINE struct nf_conn *look_up_entry(struct __sk_buff *skb, const struct tuple *tuple, bool reversed, bool *is_reply)
{
	struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = tuple->protocol};
	struct bpf_sock_tuple key = {};
	struct nf_conn *entry;

	if (socket_tuple(&key, tuple, reversed) == sizeof(key.ipv6))
		entry = bpf_skb_ct_lookup(skb, &key, sizeof(key.ipv6), &options, sizeof(options));
	else
		entry = bpf_skb_ct_lookup(skb, &key, sizeof(key.ipv4), &options, sizeof(options));
	*is_reply = options.dir;
	return entry;
}

INLINE void read_address(union address *to, const union nf_inet_addr *from, bool ipv6)
{
	*to = (union address){.words = {from->all[0], from->all[1], from->all[2], from->all[3]}};
	if (!ipv6)
		set_ipv4(to, to->words[0]);
}

// find_conntrack looks up the tuple, or its reverse, and reports whether it has an entry.
GLOBAL bool find_conntrack(struct __sk_buff *skb, const struct tuple *tuple, bool reversed, struct tracking *found)
{
	struct nf_conn *entry = tuple && found ? look_up_entry(skb, tuple, reversed, &found->is_reply) : NULL;
	struct nf_ct_ext *extensions;
	struct tuple *other;
	bool ipv6;

	if (!entry)
		return false;
	ipv6 = is_ipv6(&tuple->src);
	other = &found->other;
	*other = (struct tuple){.protocol = tuple->protocol};
	if (found->is_reply) {
		read_address(&other->src, &entry->tuplehash[0].tuple.src.u3, ipv6);
		read_address(&other->dst, &entry->tuplehash[0].tuple.dst.u3, ipv6);
		other->sport = bpf_ntohs(entry->tuplehash[0].tuple.src.u.all);
		other->dport = bpf_ntohs(entry->tuplehash[0].tuple.dst.u.all);
		// Without this the compiler merges the two branches' last loads into one, at a variable offset. Newer
		// verifiers then start the whole program again, several times, and take twice as long.
		barrier();
	} else {
		read_address(&other->src, &entry->tuplehash[1].tuple.dst.u3, ipv6);
		read_address(&other->dst, &entry->tuplehash[1].tuple.src.u3, ipv6);
		other->sport = bpf_ntohs(entry->tuplehash[1].tuple.dst.u.all);
		other->dport = bpf_ntohs(entry->tuplehash[1].tuple.src.u.all);
	}
	extensions = entry->ext;
	found->has_dnat = entry->status & IPS_DST_NAT;
	found->has_answer = entry->status & IPS_SEEN_REPLY;
	found->needs_every_packet = entry->status & IPS_SEQ_ADJUST || extensions->offset[NF_CT_EXT_HELPER];
	bpf_ct_release(entry);
	return true;
}

// expire_conntrack sets the timeout of an original tuple's entry to so many milliseconds. Unless a packet renews the
// entry first, the next packet creates a new one and gets a new DNAT. It reports whether there was an entry.
GLOBAL bool expire_conntrack(struct __sk_buff *skb, const struct tuple *original, __u32 milliseconds)
{
	bool is_reply;
	struct nf_conn *entry = original ? look_up_entry(skb, original, false, &is_reply) : NULL;

	if (!entry)
		return false;
	if (!is_reply)
		bpf_ct_change_timeout(entry, milliseconds);
	bpf_ct_release(entry);
	return !is_reply;
}

// was_translated reports whether the flow has a conntrack entry with a DNAT. conntrack confirms an entry only after the
// firewall has accepted its packet, so this shows that the SYN got through. An entry without a DNAT does not count:
// while it lasts, later SYNs are not translated either.
GLOBAL bool was_translated(struct __sk_buff *skb, const struct tuple *original)
{
	struct tracking tracking = {};

	return original && find_conntrack(skb, original, false, &tracking) && tracking.has_dnat;
}

// is_reply reports whether conntrack has the tuple as the reply direction of a flow.
GLOBAL bool is_reply(struct __sk_buff *skb, const struct tuple *tuple)
{
	struct tracking tracking = {};

	return tuple && find_conntrack(skb, tuple, false, &tracking) && tracking.is_reply;
}
