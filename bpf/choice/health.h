// What the direct lane knows of failing endpoints.
//
// A policy may keep out just one client, so what eBPF sees of a failure makes only that
// client avoid the endpoint. Go weighs the failures of several clients, and may have all
// of them avoid it. An endpoint that accepts any connection is trusted again.
#pragma once

#include "../maps/services.h"

struct avoidance_key {
	__u32 number;
	union address client;
};

struct avoidance {
	__u64 until;
	// The avoidance is void once the endpoint's answered_at differs from this.
	__u64 answered_at;
};

MAP(avoidances, BPF_MAP_TYPE_LRU_HASH, struct avoidance_key, struct avoidance, 8192);

// How long a client avoids an endpoint when Go has no say.
#define AVOID_TIME (5 * SECOND)
// When an avoidance ends, one connection tries the endpoint, and the others avoid it for TRIAL_TIME more. If the
// avoidance ended over LONGEST_LULL ago, traffic is too light to need a trial.
#define TRIAL_TIME SECOND
#define LONGEST_LULL (30 * SECOND)

// avoidance_of returns the time until which this one client avoids the endpoint, or NULL.
INLINE __u64 *avoidance_of(const struct member *member, const union address *client)
{
	struct avoidance_key key = {member->number, *client};
	struct avoidance *avoidance = member->avoided_by_some ? bpf_map_lookup_elem(&avoidances, &key) : NULL;

	return avoidance && avoidance->answered_at == member->answered_at ? &avoidance->until : NULL;
}

// is_avoided reports whether the client's new flows should keep from the endpoint.
INLINE bool is_avoided(const struct member *member, const union address *client)
{
	__u64 *until = avoidance_of(member, client);

	return (until && now() < *until) || (member->ejected_until && now() < member->ejected_until);
}

INLINE void extend_for_trial(__u64 *until)
{
	__u64 time = now();

	if (until && *until && time >= *until && time < *until + LONGEST_LULL)
		*until = time + TRIAL_TIME;
}

// begin_trial keeps other flows off the target's endpoint, if the time to avoid it has just ended.
GLOBAL enum nothing begin_trial(const struct target *target, const union address *client)
{
	struct member *member = target ? member_of(target) : NULL;

	if (!member || !client)
		return DONE;
	extend_for_trial(avoidance_of(member, client));
	extend_for_trial(&member->ejected_until);
	return DONE;
}

// avoid_endpoint keeps the client's new flows from the target's endpoint for so many
// nanoseconds. Without a client, it keeps everyone's.
GLOBAL enum nothing avoid_endpoint(const struct target *target, const union address *client, __u64 duration)
{
	struct member *member = target ? member_of(target) : NULL;
	struct avoidance avoidance = {.until = now() + duration};
	struct avoidance_key key;

	if (!member)
		return DONE;
	if (!client) {
		member->ejected_until = avoidance.until;
		return DONE;
	}
	key = (struct avoidance_key){member->number, *client};
	avoidance.answered_at = member->answered_at;
	bpf_map_update_elem(&avoidances, &key, &avoidance, BPF_ANY);
	member->avoided_by_some = true;
	return DONE;
}

// answers_others reports whether the target's endpoint has accepted a connection since the given reading of now_ms.
GLOBAL bool answers_others(const struct target *target, __u32 since)
{
	struct member *member = target ? member_of(target) : NULL;

	return member && now() < member->answered_at + MINUTE && after(member->answered_at / MILLISECOND, since);
}

// trust_endpoint records that the target's endpoint has accepted a connection.
GLOBAL enum nothing trust_endpoint(const struct target *target)
{
	struct member *member = target ? member_of(target) : NULL;
	__u64 time = lately().time;

	if (!member)
		return DONE;
	// Most connections write nothing, so the CPUs do not fight over the entry.
	ENSURE(member->answered_at, time);
	ENSURE(member->ejected_until, 0);
	ENSURE(member->avoided_by_some, false);
	return DONE;
}
