// Editing a packet. Every edit goes through the kernel's helpers, which know
// whether a checksum is complete or is still left to the device.
#pragma once

#include "checksum.h"
#include "parse.h"

// fix_checksum accounts for a change in the checksum of TCP or UDP. The flags are
// BPF_F_PSEUDO_HDR for a change of address.
INLINE long fix_checksum(struct __sk_buff *skb, const struct packet *p, __u64 sum, __u64 flags)
{
	if (p->tuple.protocol == PROTO_TCP)
		return bpf_l4_csum_replace(skb, p->l4 + offsetof(struct tcp_header, checksum), 0, fold(sum), flags);
	return bpf_l4_csum_replace(skb, p->l4 + UDP_CHECKSUM_OFFSET, 0, fold(sum), flags | BPF_F_MARK_MANGLED_0);
}

// edit16 replaces two bytes at an even offset of the transport header. The values are in host order.
GLOBAL bool edit16(struct __sk_buff *skb, const struct packet *p, __u32 offset, __u32 old, __u32 new)
{
	__be16 value = bpf_htons(new);

	if (!p || old == new)
		return true;
	return !bpf_skb_store_bytes(skb, p->l4 + offset, &value, sizeof(value), 0) &&
	       !fix_checksum(skb, p, change(bpf_htons(old), value), 0);
}

// edit32 replaces four bytes at any offset of the transport header. The values are in host order.
GLOBAL bool edit32(struct __sk_buff *skb, const struct packet *p, __u32 offset, __u32 old, __u32 new)
{
	__be32 value = bpf_htonl(new);
	// A TCP option may lie at an odd offset. Its bytes then fall in the opposite halves of the checksum's 16-bit
	// words, which the shift accounts for.
	__u64 sum = change(bpf_htonl(old), value) << 8 * (offset & 1);

	if (!p || old == new)
		return true;
	return !bpf_skb_store_bytes(skb, p->l4 + offset, &value, sizeof(value), 0) && !fix_checksum(skb, p, sum, 0);
}

// set_tos_and_ttl edits the IP header of an Ethernet frame, unless it has both values already.
GLOBAL bool set_tos_and_ttl(struct __sk_buff *skb, __u8 tos, __u8 ttl)
{
	struct ipv4_header ip;
	__be32 *words = (__be32 *)&ip, first, third;

	if (bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
		return false;
	first = words[0];
	if (skb->protocol == bpf_htons(ETH_P_IPV6)) {
		__be32 second = words[1];

		words[0] = (first & ~bpf_htonl(0xff << 20)) | bpf_htonl(tos << 20);
		words[1] = (second & ~bpf_htonl(0xff)) | bpf_htonl(ttl);
		if (words[0] == first && words[1] == second)
			return true;
		return !bpf_skb_store_bytes(skb, ETH_HLEN, words, 2 * sizeof(first), BPF_F_RECOMPUTE_CSUM);
	}
	if (ip.tos == tos && ip.ttl == ttl)
		return true;
	third = words[2];
	ip.tos = tos;
	ip.ttl = ttl;
	ip.checksum = ~fold((__u16)~ip.checksum + change(first, words[0]) + change(third, words[2]));
	return !bpf_skb_store_bytes(skb, ETH_HLEN, &ip, sizeof(ip), 0);
}

// ensure_ethernet prepends a blank Ethernet header to a packet whose link has none.
INLINE bool ensure_ethernet(struct __sk_buff *skb, const struct packet *p)
{
	__be16 type = skb->protocol;

	if (p->link_flags & LINK_ETHERNET)
		return true;
	return !bpf_skb_change_head(skb, ETH_HLEN, 0) &&
	       !bpf_skb_store_bytes(skb, 2 * ETH_ALEN, &type, sizeof(type), 0);
}

// has_tunnel_key reports whether the skb has the metadata of a tunnel in external mode, such as VXLAN's. A packet that
// is replayed or comes back from the relay would lack that metadata.
GLOBAL bool has_tunnel_key(struct __sk_buff *skb)
{
	struct bpf_tunnel_key key;

	return !bpf_skb_get_tunnel_key(skb, &key, sizeof(key), 0) ||
	       !bpf_skb_get_tunnel_key(skb, &key, sizeof(key), BPF_F_TUNINFO_IPV6);
}
