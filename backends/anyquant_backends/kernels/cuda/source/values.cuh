// Reads and writes values of DTYPE, a pack at a time. Arrays start on a 16-byte boundary.
#pragma once
#include "basics.cuh"

constexpr int VECTORS = DTYPE == FLOAT32 ? 2 : 1, WORDS = 4 * VECTORS;

// A pack as it lies in memory. It is widened later, so that several loads can be in flight.
struct Stored { u32 words[WORDS]; };
struct Values { float at[PACK]; };

// A float16 NaN loses its sign here.
DEVICE float widen(u32 bits) {
    if (DTYPE == FLOAT32) return from_bits(bits);
    return DTYPE == BFLOAT16 ? from_bits(bits << 16) : half_to_float(bits);
}

DEVICE u32 stored_bits(const Stored& stored, int i) {
    return DTYPE == FLOAT32 ? stored.words[i % WORDS] : stored.words[i / 2] >> i % 2 * 16 & 0xFFFF;
}

DEVICE Values widen(const Stored& stored) {
    Values values;
    EACH_OF_PACK(i) values.at[i] = widen(stored_bits(stored, i));
    return values;
}

// The code of a NaN keeps its sign, so the general encoder needs this slower conversion.
DEVICE Values widen_with_nan_signs(const Stored& stored) {
    Values values = widen(stored);
    if (DTYPE == FLOAT16) {
        EACH_OF_PACK(i) values.at[i] = with_sign(values.at[i], stored_bits(stored, i) << 16);
    }
    return values;
}

DEVICE u32 narrow(float value) {
    u32 bits = bits_of(value);
    if (DTYPE == FLOAT32) return bits;
    if (DTYPE == FLOAT16) return float_to_half(value);
    return value != value ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 narrow_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    if (DTYPE == FLOAT16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow(low) | narrow(high) << 16;
#endif
}

DEVICE Stored load_pack(const void* x, i64 pack) {
    Stored stored;
    UNROLLED(i, VECTORS) {
        uint4 vector = ((const uint4*)x)[pack * VECTORS + i];
        u32* words = stored.words + 4 * i;
        words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    }
    return stored;
}

// Loads `count` values, and fills the rest of the pack with zeros.
DEVICE Stored load(const void* x, i64 position, int count) {
    if (count == PACK) return load_pack(x, position >> 3);
    Stored stored = {};
    EACH_OF_PACK(i) {
        if (i >= count) continue;
        if (DTYPE == FLOAT32) stored.words[i % WORDS] = ((const u32*)x)[position + i];
        else stored.words[i / 2] |= (u32)((const u16*)x)[position + i] << i % 2 * 16;
    }
    return stored;
}

DEVICE void store_pack(void* out, i64 pack, const Values& values) {
    u32 words[WORDS];
    UNROLLED(i, WORDS) {
        words[i] = DTYPE == FLOAT32
            ? bits_of(values.at[i])
            : narrow_pair(values.at[2 * i % PACK], values.at[(2 * i + 1) % PACK]);
    }
    UNROLLED(i, VECTORS) {
        const u32* four = words + 4 * i;
        ((uint4*)out)[pack * VECTORS + i] = make_uint4(four[0], four[1], four[2], four[3]);
    }
}

DEVICE void store_values(void* out, i64 position, int count, const Values& values) {
    if (count == PACK) return store_pack(out, position >> 3, values);
    EACH_OF_PACK(i) {
        if (i >= count) continue;
        if (DTYPE == FLOAT32) ((u32*)out)[position + i] = narrow(values.at[i]);
        else ((u16*)out)[position + i] = narrow(values.at[i]);
    }
}

// Whether every magnitude is at most `limit`. A NaN is not.
DEVICE bool all_within(const Values& values, float limit) {
    bool within = true;
    EACH_OF_PACK(i) within &= fabsf(values.at[i]) <= limit;
    return within;
}

// Shifts a pack by one item. A loop that is not unrolled reads item 0 and then calls this,
// because indexing by a variable would move the pack out of registers.
template <class T> DEVICE void rotate_in(T (&items)[PACK], T last) {
    EACH_OF_PACK(i) items[i] = i + 1 < PACK ? items[(i + 1) % PACK] : last;
}
