// The DNS cache. Go decides what may be kept and writes both maps, and eBPF only reads them.
#pragma once

#include "../maps/clock.h"
#include "../packet/address.h"

enum dns_limit {
	DNS_HEADER_SIZE = 12,
	// These two keep an entry within 512 bytes of kernel memory. Go answers larger messages itself.
	DNS_QUERY_SIZE = 152,
	DNS_RECORDS_SIZE = 240,
	DNS_MOST_RECORDS = 16,
	DNS_MOST_ANSWERS = 32768,
	DNS_MOST_ASKERS = 8192,
	// How long an answer from a server shows that the firewall lets the client ask.
	DNS_LEASE_MS = 4000,
};

// One pod's address, asking one frontend. A new pod has a new link, even on a reused address.
struct dns_asker {
	union address client, frontend;
	__u32 ifindex;
	__u16 port, unused;
};

// A cache hit never passes the firewall. So an asker is served only while it has a lease, which lasts DNS_LEASE_MS from
// when the firewall last let a new flow of that asker reach the server.
struct dns_lease {
	// The token stands for the asker in the keys of its answers.
	__u64 token, until;
};

HASH_MAP(dns_leases, struct dns_asker, struct dns_lease, DNS_MOST_ASKERS);

// A query is looked up by all of its bytes, so eBPF need not understand or validate it. The
// name is in lower case, a client cookie is zeros, and the query's size replaces its ID.
struct dns_question {
	__u64 token;
	__u8 query[DNS_QUERY_SIZE];
};

// A reply without its question, which is copied from the query. Offsets count from the first record.
struct dns_answer {
	__u64 received;
	__u8 header[DNS_HEADER_SIZE];
	__u8 ttl_at[DNS_MOST_RECORDS];
	__u8 seconds, size, ttl_count;
	// These records change places from one reply to the next. The first is an index of ttl_at.
	__u8 first_address, address_count, address_size;
	// The reply ends with the query's client cookie.
	bool echoes_cookie;
	__u8 unused[5];
	__u8 records[DNS_RECORDS_SIZE];
};

HASH_MAP(dns_answers, struct dns_question, struct dns_answer, DNS_MOST_ANSWERS);

_Static_assert(sizeof(struct dns_question) + sizeof(struct dns_answer) <= 512 - 64,
	       "a larger entry takes twice the memory");
