// Reads and writes packed codes. Eight codes fill exactly `bits` bytes, so no two threads share
// a byte.
#pragma once
#include "basics.cuh"

struct Codes { u32 at[PACK]; };

DEVICE int bytes_for(int count, int bits) { return (count * bits + 7) >> 3; }

// Joins the low `bits` of COUNT codes, which must fit in one word.
template <int COUNT> DEVICE u32 joined(const u32* codes, int bits) {
    u32 word = 0;
    UNROLLED(i, COUNT) word = __funnelshift_r(word, codes[i], bits);
    return word >> (32 - COUNT * bits);
}

// Stores the low `bits` of the first `count` codes.
DEVICE void store_codes(void* data, i64 pack, int count, int bits, Codes codes) {
    u8* first = (u8*)data + pack * bits;
    const u32* at = codes.at;
    if (count < PACK) {
        EACH_OF_PACK(i) if (i >= count) codes.at[i] = 0;
    }
    if (count == PACK && bits == 4) {
        *(u32*)first = joined<8>(at, 4);
    } else if (count == PACK && bits == 8) {
        *(u64*)first = joined<4>(at, 8) | (u64)joined<4>(at + 4, 8) << 32;
    } else if (count == PACK && bits == 16) {
        *(uint4*)first = make_uint4(
            joined<2>(at, 16), joined<2>(at + 2, 16), joined<2>(at + 4, 16), joined<2>(at + 6, 16)
        );
    } else if (bits == 16) {
        EACH_OF_PACK(i) if (i < count) ((u16*)first)[i] = at[i];
    } else {
        u64 stream = joined<4>(at, bits) | (u64)joined<4>(at + 4, bits) << 4 * bits;
        EACH_OF_PACK(i) if (i < bytes_for(count, bits)) first[i] = stream >> 8 * i;
    }
}

// Loads the bytes of a pack. `split` cuts them into codes later, so that loads can overlap.
DEVICE uint4 load_codes(const void* data, i64 pack, int count, int bits) {
    const u8* first = (const u8*)data + pack * bits;
    if (count == PACK && bits == 16) return *(const uint4*)first;
    if (count == PACK && bits == 4) return make_uint4(*(const u32*)first, 0, 0, 0);
    if (count == PACK && bits == 8) {
        u64 both = *(const u64*)first;
        return make_uint4(both, both >> 32, 0, 0);
    }
    u32 words[4] = {};
    UNROLLED(i, 2 * PACK) {
        if (i == PACK && bits != 16) break;
        if (i < bytes_for(count, bits)) words[i / 4] |= (u32)first[i] << i % 4 * 8;
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

DEVICE Codes split(uint4 bytes, int bits) {
    Codes codes;
    if (bits == 16) {
        const u32 words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
        EACH_OF_PACK(i) codes.at[i] = words[i / 2] >> i % 2 * 16 & 0xFFFF;
    } else {
        const u32 halves[] = {bytes.x, (u32)((bytes.x | (u64)bytes.y << 32) >> 4 * bits)};
        EACH_OF_PACK(i) codes.at[i] = halves[i / 4] >> i % 4 * bits & ((1u << bits) - 1);
    }
    return codes;
}
