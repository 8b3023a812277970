// How eBPF tells netfilter of a choice, and how one hook tells the next.
#pragma once

#include "../base.h"

// The nftables table reads a tag in skb->priority. Its chains are of type nat and see only a packet that creates a
// conntrack entry, so a tag on any other packet does nothing.
enum tag {
	// The endpoint's number is in the lower 24 bits.
	TAG_ENDPOINT = 0xf4000000,
	TAG_REFUSE = 0xf5000001,
	TAG_DROP = 0xf5000002,
};

INLINE void tag_endpoint(struct __sk_buff *skb, __u32 number)
{
	skb->priority = TAG_ENDPOINT | number;
}

// take_tag removes any tag, which a qdisc must not see and a sender must not supply.
// It reports whether the tag named an endpoint.
INLINE bool take_tag(struct __sk_buff *skb)
{
	__u32 prefix = skb->priority >> 24;

	if (prefix == TAG_ENDPOINT >> 24 || prefix == TAG_REFUSE >> 24)
		skb->priority = 0;
	return prefix == TAG_ENDPOINT >> 24;
}

// A note tells a later tc hook what an earlier one has done. It travels in skb->tc_index, which netfilter cannot see
// and a redirect keeps. A veth keeps it too, so first_note gives each network namespace values of its own.
enum note {
	// The packet is back from the relay. The next ingress hook must not capture it again, but must set its tag,
	// because a redirect to ingress clears skb->priority.
	NOTE_ENTERS,
	// The packet has been dealt with, and egress hooks let it by.
	NOTE_LEAVES,
	// Egress is to learn from the packet what netfilter and routing did to it.
	NOTE_PROBE,
	// Ingress has found the packet's flow, and egress would have nothing to add.
	NOTE_KNOWN,
	// Egress has redirected a packet of the node to loopback, for the next ingress hook to tag as refused.
	NOTE_REFUSED,
};

INLINE void set_note(struct __sk_buff *skb, enum note note)
{
	skb->tc_index = first_note + note;
}

INLINE bool has_note(const struct __sk_buff *skb, enum note note)
{
	return skb->tc_index == first_note + note;
}

// take_note removes the note if the packet has it, and reports whether it did.
INLINE bool take_note(struct __sk_buff *skb, enum note note)
{
	if (!has_note(skb, note))
		return false;
	skb->tc_index = 0;
	return true;
}
