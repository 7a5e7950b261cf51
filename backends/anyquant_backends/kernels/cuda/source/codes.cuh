// The packed stream. A pack of eight codes fills exactly `bits` bytes, so no two threads share one.
#pragma once
#include "basics.cuh"

struct Codes { u32 at[PACK]; };

DEVICE int bytes_for(int count, int bits) { return (count * bits + 7) >> 3; }

// Only the low `bits` of each code count.
DEVICE void store_codes(void* data, i64 position, int count, int bits, Codes codes) {
    u8* first = (u8*)data + (position >> 3) * bits;
    u32 mask = (1u << bits) - 1, pairs[PACK / 2];
    if (count < PACK) {
        EACH_OF_PACK(i) if (i >= count) codes.at[i] = 0;
    }
    for (int i = 0; i < PACK / 2; ++i) {
        pairs[i] = (codes.at[2 * i] & mask) | (codes.at[2 * i + 1] & mask) << bits;
    }
    if (bits == 16) {
        if (count == PACK) {
            *(uint4*)first = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
        } else {
            EACH_OF_PACK(i) if (i < count) ((u16*)first)[i] = codes.at[i];
        }
        return;
    }
    u32 low = pairs[0] | pairs[1] << 2 * bits, high = pairs[2] | pairs[3] << 2 * bits;
    u64 stream = low | (u64)high << 4 * bits;
    if (count == PACK && bits == 8) {
        *(u64*)first = stream;
    } else if (count == PACK && bits == 4) {
        *(u32*)first = stream;
    } else {
#pragma unroll 1
        for (int i = 0; i < bytes_for(count, bits); ++i) first[i] = stream >> 8 * i;
    }
}

// A pack's bytes, which `split` cuts into codes once they have arrived.
DEVICE uint4 load_codes(const void* data, i64 position, int count, int bits) {
    const u8* first = (const u8*)data + (position >> 3) * bits;
    if (count == PACK && bits == 16) return *(const uint4*)first;
    u64 low = 0, high = 0;
    if (count == PACK && bits == 8) {
        low = *(const u64*)first;
    } else if (count == PACK && bits == 4) {
        low = *(const u32*)first;
    } else {
#pragma unroll 1
        for (int i = 0; i < bytes_for(count, bits); ++i) {
            u64 byte = (u64)first[i] << 8 * (i & 7);
            low |= i < 8 ? byte : 0;
            high |= i < 8 ? 0 : byte;
        }
    }
    return make_uint4(low, low >> 32, high, high >> 32);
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
