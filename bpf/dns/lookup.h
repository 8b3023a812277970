// Finding a query's answer in the cache.
#pragma once

#include "../packet/packet.h"
#include "cache.h"

#define DNS_TYPE_AND_CLASS_SIZE 4
#define DNS_OPT_SIZE 11
#define DNS_OPTION_HEADER_SIZE 4
#define DNS_OPTION_COOKIE 10
#define DNS_COOKIE_SIZE 8

// Per-CPU scratch space for a query and its reply, which are too large for the stack. The spare bytes let the verifier
// see that no 8-bit offset leads outside the struct.
struct dns_workspace {
	struct dns_question question;
	struct dns_answer answer;
	__u8 spare[64];
	__u8 cookie[DNS_COOKIE_SIZE];
	__u8 buffer[512];
	// The offset of the first byte after the question.
	__u8 question_end;
	__u8 unused[7];
};

MAP(dns_workspaces, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, struct dns_workspace, 1);

// token_of returns zero unless the query's sender may be answered from the cache.
INLINE __u64 token_of(struct __sk_buff *skb, const struct packet *p, __u32 answered_at)
{
	struct dns_asker asker = {p->tuple.src, p->tuple.dst, skb->ifindex, p->tuple.dport};
	struct dns_lease *lease = bpf_map_lookup_elem(&dns_leases, &asker);

	if (!lease)
		return 0;
	// Only a new flow renews a lease, and a long-lived socket makes none. So a recent answer from the server on the
	// socket's own flow counts as well.
	return now() < lease->until || (answered_at && now_ms() - answered_at < DNS_LEASE_MS) ? lease->token : 0;
}

// lower_name folds the letters of the question's name, and returns the offset after it, or zero.
GLOBAL __u32 lower_name(void)
{
	struct dns_workspace *w = only_entry(&dns_workspaces);

	for (int i = DNS_HEADER_SIZE; w && i < DNS_QUERY_SIZE; i++) {
		int c = w->question.query[i];

		if (!c)
			return i + 1;
		// Both differences are negative only for a capital. A branch would double the verifier's work.
		w->question.query[i] = c | ((('A' - 1 - c) & (c - 'Z' - 1)) >> 8 & 0x20);
	}
	return 0;
}

// take_cookie moves a client cookie out of the key, if the query has no other option. dig makes a new one each time.
INLINE void take_cookie(struct dns_workspace *w, __u32 size)
{
	const __u32 with_cookie = DNS_OPT_SIZE + DNS_OPTION_HEADER_SIZE + DNS_COOKIE_SIZE;
	__u8 *option = w->question.query + w->question_end + DNS_OPT_SIZE;

	if (size != w->question_end + with_cookie || option[0] || option[1] != DNS_OPTION_COOKIE || option[2] ||
	    option[3] != DNS_COOKIE_SIZE)
		return;
	__builtin_memcpy(w->cookie, option + DNS_OPTION_HEADER_SIZE, DNS_COOKIE_SIZE);
	__builtin_memset(option + DNS_OPTION_HEADER_SIZE, 0, DNS_COOKIE_SIZE);
}

INLINE bool read_question(struct __sk_buff *skb, const struct packet *p, struct dns_workspace *w)
{
	__u64 size = p->length - UDP_HEADER_SIZE;
	__be16 stated_length;
	__u32 name_end;

	if (bpf_skb_load_bytes(skb, p->l4 + UDP_LENGTH_OFFSET, &stated_length, sizeof(stated_length)) ||
	    stated_length != bpf_htons(p->length))
		return false;
	barrier_var(size);
	if (size <= DNS_HEADER_SIZE || size > DNS_QUERY_SIZE)
		return false;
	__builtin_memset(w->question.query, 0, sizeof(w->question.query));
	if (bpf_skb_load_bytes(skb, p->l4 + UDP_HEADER_SIZE, w->question.query, size))
		return false;
	w->question.query[0] = 0;
	w->question.query[1] = size;
	name_end = lower_name();
	if (!name_end)
		return false;
	w->question_end = name_end + DNS_TYPE_AND_CLASS_SIZE;
	take_cookie(w, size);
	return true;
}

// find_answer copies a live answer to the query into the workspace.
GLOBAL bool find_answer(struct __sk_buff *skb, const struct packet *p, __u32 answered_at)
{
	struct dns_workspace *w = only_entry(&dns_workspaces);
	struct dns_answer *answer;
	__u64 received;

	if (!p || !w)
		return false;
	w->question.token = token_of(skb, p, answered_at);
	if (!w->question.token || !read_question(skb, p, w))
		return false;
	answer = bpf_map_lookup_elem(&dns_answers, &w->question);
	if (!answer)
		return false;
	received = *(volatile __u64 *)&answer->received;
	w->answer = *answer;
	// The kernel reuses a deleted entry's memory at once, so the copy could be of another pod's answer.
	answer = bpf_map_lookup_elem(&dns_answers, &w->question);
	return answer && answer->received == received && now() < received + w->answer.seconds * SECOND;
}
