// Checksum arithmetic. Words are summed as they lie in memory, since the
// Internet checksum does not care for byte order.
#pragma once

#include "base.h"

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

INLINE __u64 sum_words(const void *data, int size)
{
	return (__u32)bpf_csum_diff(NULL, 0, (__be32 *)data, size, 0);
}

// SCTP has a CRC32c, whose polynomials are held here with x^0 in the top bit.
#define CRC32C_POLYNOMIAL 0x82f63b78
#define CRC32C_X_TO_THE_8 0x00800000

GLOBAL int crc_multiply(__u32 a, __u32 b)
{
	__u32 product = 0;

	for (int i = 0; i < 32; i++) {
		__u32 take = (__s32)a >> 31, reduce = (__s32)(b << 31) >> 31;

		// Left to itself the compiler makes branches of these, 2^64 paths to verify.
		barrier_var(take);
		barrier_var(reduce);
		product ^= b & take;
		b = b >> 1 ^ (CRC32C_POLYNOMIAL & reduce);
		a <<= 1;
	}
	return product;
}

// crc_change is what flips in the CRC of a message of length bytes when the given
// bits flip in its first four. A CRC is linear, so that is their product with
// x^(8 * length), and the message need not be read.
GLOBAL int crc_change(__u32 flipped, __u32 length)
{
	__u32 power = CRC32C_X_TO_THE_8;

	for (int bit = 0; bit < 16; bit++) {
		if (length >> bit & 1)
			flipped = crc_multiply(flipped, power);
		power = crc_multiply(power, power);
	}
	return flipped;
}
