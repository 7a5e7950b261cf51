// Finds the range of values by comparing their stored bits as integers, two at a time where they
// have 16 bits. The largest unsigned integer is the most negative value, and the largest signed
// integer is the most positive one.
#pragma once
#include "values.cuh"

// The bits of the lowest value and then of the highest, in DTYPE. The range includes 0.
struct Ends { u32 words[VECTORS]; };

constexpr u32 SIGNS = DTYPE == FLOAT32 ? SIGN : 0x80008000u;
constexpr u32 INFINITIES =
    DTYPE == FLOAT32 ? EXPONENT : DTYPE == FLOAT16 ? 0x7C007C00u : 0x7F807F80u;

DEVICE u32 unsigned_max(u32 a, u32 b) { return DTYPE == FLOAT32 ? most(a, b) : __vmaxu2(a, b); }
DEVICE u32 signed_max(u32 a, u32 b) { return DTYPE == FLOAT32 ? most<int>(a, b) : __vmaxs2(a, b); }

// The sign bit of each value in the word that is NaN or infinite.
DEVICE u32 nonfinite_signs(u32 word) { return ((word & ~SIGNS) + (SIGNS - INFINITIES)) & SIGNS; }

DEVICE Ends merged(Ends a, Ends b) {
    UNROLLED(i, VECTORS) a.words[i] = unsigned_max(a.words[i], b.words[i]);
    return a;
}

DEVICE Ends shuffled(Ends ends, u32 distance) {
    UNROLLED(i, VECTORS) ends.words[i] = __shfl_xor_sync(ALL_LANES, ends.words[i], distance);
    return ends;
}

DEVICE Ends ends_of(const Stored& stored) {
    u32 low = SIGNS, high = 0;
    UNROLLED(i, WORDS) {
        low = unsigned_max(low, stored.words[i]);
        high = signed_max(high, stored.words[i]);
    }
#if DTYPE == FLOAT32
    return {{low, high}};
#else
    return {{unsigned_max(__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632))}};
#endif
}

// Leaves out NaN and infinity, and clears `finite` if the pack has any.
DEVICE Ends finite_ends_of(Stored stored, bool& finite) {
    Ends ends = ends_of(stored);
    if (!(nonfinite_signs(ends.words[0]) | nonfinite_signs(ends.words[VECTORS - 1]))) return ends;
    finite = false;
    UNROLLED(i, WORDS) {
        u32 signs = nonfinite_signs(stored.words[i]);
        stored.words[i] &= ~(signs - (signs >> (DTYPE == FLOAT32 ? 31 : 15)));
    }
    return ends_of(stored);
}

// Neither end is ever -0.0.
DEVICE Extent extent_of(Ends ends) {
    float low = widen(DTYPE == FLOAT32 ? ends.words[0] : ends.words[0] & 0xFFFF);
    return {low + 0.0f, widen(DTYPE == FLOAT32 ? ends.words[VECTORS - 1] : ends.words[0] >> 16)};
}

DEVICE float peak_of(Extent extent) { return fmaxf(extent.high, -extent.low); }
