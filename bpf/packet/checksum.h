// Checksum arithmetic. Words are summed as they lie in memory, since the
// Internet checksum does not care for byte order.
#pragma once

#include "../base.h"

// change is what the sum gains when a word is replaced.
INLINE __u64 change(__u32 old, __u32 new)
{
	return (__u64)(__u32)~old + new;
}

INLINE __u16 fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return (sum & 0xffff) + (sum >> 16);
}
