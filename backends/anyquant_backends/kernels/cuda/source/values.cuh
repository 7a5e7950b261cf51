// Reading and writing values of DTYPE, a pack at a time. Arrays start on a 16-byte boundary.
#pragma once
#include "basics.cuh"

constexpr int VECTORS = DTYPE == FLOAT32 ? 2 : 1;

// A pack as it lies in memory. It is widened later, so that several loads can be in flight.
struct Stored { uint4 vectors[VECTORS]; };
struct Values { float at[PACK]; };

DEVICE float widen(u32 bits) {
    if (DTYPE == FLOAT32) return from_bits(bits);
    if (DTYPE == BFLOAT16) return from_bits(bits << 16);
    // The conversion drops a NaN's sign, which a code keeps.
    return from_bits(bits_of(half_to_float(bits)) | (bits << 16 & SIGN));
}

DEVICE u32 narrow(float value) {
    u32 bits = bits_of(value);
    if (DTYPE == FLOAT32) return bits;
    if (DTYPE == FLOAT16) return float_to_half(value);
    return value != value ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}

DEVICE uint4 vector_of(const u32* words) {
    return make_uint4(words[0], words[1], words[2], words[3]);
}

// Zeros stand in for all but the first `count` values.
DEVICE Stored load(const void* x, i64 position, int count) {
    Stored stored;
    if (count == PACK) {
        const uint4* first = (const uint4*)x + (position >> 3) * VECTORS;
        for (int i = 0; i < VECTORS; ++i) stored.vectors[i] = first[i];
        return stored;
    }
    u32 words[4 * VECTORS] = {};
    EACH_OF_PACK(i) {
        if (i >= count) continue;
        if (DTYPE == FLOAT32) words[i * VECTORS / 2] = ((const u32*)x)[position + i];
        else words[i / 2] |= (u32)((const u16*)x)[position + i] << i % 2 * 16;
    }
    for (int i = 0; i < VECTORS; ++i) stored.vectors[i] = vector_of(words + 4 * i);
    return stored;
}

DEVICE Values widen(const Stored& stored) {
    const uint4 &a = stored.vectors[0], &b = stored.vectors[VECTORS - 1];
    const u32 words[PACK] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    Values values;
    EACH_OF_PACK(i) {
        values.at[i] = widen(DTYPE == FLOAT32 ? words[i] : words[i / 2] >> i % 2 * 16 & 0xFFFF);
    }
    return values;
}

DEVICE void store_values(void* out, i64 position, int count, const Values& values) {
    u32 words[PACK];
    EACH_OF_PACK(i) words[i] = narrow(values.at[i]);
    if (count < PACK) {
        EACH_OF_PACK(i) {
            if (i >= count) continue;
            if (DTYPE == FLOAT32) ((u32*)out)[position + i] = words[i];
            else ((u16*)out)[position + i] = words[i];
        }
        return;
    }
    if (DTYPE != FLOAT32) {
        for (int i = 0; i < PACK / 2; ++i) words[i] = words[2 * i] | words[2 * i + 1] << 16;
    }
    uint4* first = (uint4*)out + (position >> 3) * VECTORS;
    for (int i = 0; i < VECTORS; ++i) first[i] = vector_of(words + 4 * i);
}

DEVICE bool all_finite(const Values& values) {
    bool finite = true;
    EACH_OF_PACK(i) finite &= is_finite(values.at[i]);
    return finite;
}

// Lets a loop that is not unrolled visit a pack, which an index would move out of registers.
template <class T> DEVICE void rotate_in(T (&items)[PACK], T last) {
    EACH_OF_PACK(i) items[i] = i + 1 < PACK ? items[(i + 1) % PACK] : last;
}
