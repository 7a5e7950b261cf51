// Converts a pack of values to codes or, if DECODED, to the values that those codes stand for.
#pragma once
#include "codes.cuh"
#include "elements.cuh"
#include "values.cuh"

// A source of params, like `Cursor`. `uniform` says whether one `scaling` serves the whole pack.
struct OneBlock {
    Scaling scaling;
    DEVICE bool uniform(int) const { return true; }
    DEVICE void advance(i64) {}
};

// A watcher is shown each value, its level and whether it overflowed. This one ignores them.
struct Unwatched {
    DEVICE void see(float, float, bool) {}
    DEVICE bool wants_codes(const Cast&) const { return true; }
};

// A scale with its reciprocal. `cast_fast` is exact for magnitudes up to `limit`, which is
// negative if it cannot be used at all.
struct alignas(16) Divider {
    Scaling scaling;
    float reciprocal, limit;
};

DEVICE Divider divider_of(Scaling scaling, const Cast& cast) {
    // A float code keeps the sign of zero, which `divided` gets right only for a positive scale.
    float size = FAMILY == FLOATING ? scaling.scale : fabsf(scaling.scale);
    bool shifted_float = FAMILY == FLOATING && bits_of(scaling.zero) != SIGN;
    bool usable = cast.fast && !shifted_float && size >= 0x1p-126f && size <= 0x1p60f;
    // Under a tiny scale the remainder could underflow, so only zeros are safe.
    float limit = size >= cast.element.least_fast_scale ? size * 0x1p60f : 0;
    return {scaling, 1 / scaling.scale, usable ? limit : -1};
}

// The correctly rounded x / scale: a product with the reciprocal, corrected by its remainder.
DEVICE float divided(float x, const Divider& divider) {
    float estimate = x * divider.reciprocal;
    return fused(-fused(estimate, divider.scaling.scale, -x), divider.reciprocal, estimate);
}

#if __CUDA_ARCH__ >= 890 && FAMILY == FLOATING && BITS == 8
// From compute capability 8.9, one instruction encodes two FP8 values.
template <int FORMAT> DEVICE void store_fp8(void* out, i64 pack, const Values& levels) {
    u16 pairs[PACK / 2];
    UNROLLED(i, PACK / 2) {
        float low = levels.at[2 * i], high = levels.at[2 * i + 1];
        if (FORMAT == FP8_E4M3) {
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
        } else {
            asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(high), "f"(low));
        }
    }
    ((uint2*)out)[pack] = make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
}

DEVICE bool store_by_hardware(const Values& levels, i64 pack, const Cast& cast) {
    if (cast.element.hardware == FP8_E4M3) store_fp8<FP8_E4M3>(cast.out, pack, levels);
    else if (cast.element.hardware == FP8_E5M2) store_fp8<FP8_E5M2>(cast.out, pack, levels);
    return cast.element.hardware != NO_HARDWARE;
}
#else
DEVICE bool store_by_hardware(const Values&, i64, const Cast&) { return false; }
#endif

// Rounds a whole pack of finite values to nearest, given each over its scale, and stores it.
template <class Watcher>
DEVICE void cast_ratios(
    const Values& values, Values ratios, i64 pack, Scaling scaling, const Cast& cast,
    Watcher& watcher
) {
    const Element& element = cast.element;
    EACH_OF_PACK(i) {
        Nearest found = nearest(ratios.at[i], scaling.zero, element);
        watcher.see(values.at[i], found.level, found.overflows);
        if (DECODED) ratios.at[i] = finite_value(found.level, scaling, cast.largest);
    }
    if (DECODED) return store_pack(cast.out, pack, ratios);
    if (!watcher.wants_codes(cast)) return;
    if (bits_of(scaling.zero) == SIGN && store_by_hardware(ratios, pack, cast)) return;
    Codes codes;
    EACH_OF_PACK(i) codes.at[i] = nearest(ratios.at[i], scaling.zero, element).code;
    store_codes(cast.out, pack, PACK, element.bits, codes);
}

// The usual case: a whole pack of one block, with no magnitude above `divider.limit`.
template <class Watcher>
DEVICE void cast_fast(
    const Values& values, i64 pack, Divider divider, const Cast& cast, Watcher& watcher
) {
    // A float has no zero point here. Making that a constant lets the compiler drop the additions.
    if (FAMILY == FLOATING) divider.scaling.zero = -0.0f;
    Values ratios;
    EACH_OF_PACK(i) ratios.at[i] = divided(values.at[i], divider);
    cast_ratios(values, ratios, pack, divider.scaling, cast, watcher);
}

// The general case. Returns whether every value was finite.
template <class Source, class Watcher>
DEVICE bool cast_pack(
    const Stored& stored, i64 position, int count, Source source, const Cast& cast, Watcher& watcher
) {
    const Element& element = cast.element;
    Values values = widen_with_nan_signs(stored);
    i64 pack = position >> 3;
    bool finite = all_within(values, FLOAT32_MAX);
    if (cast.fast && finite && count == PACK && source.uniform(count)) {
        Values ratios;
        EACH_OF_PACK(i) ratios.at[i] = values.at[i] / source.scaling.scale;
        cast_ratios(values, ratios, pack, source.scaling, cast, watcher);
        return true;
    }
    Codes codes = {};
#pragma unroll 1
    for (int i = 0; i < PACK; ++i) {
        float x = values.at[0];
        Rounded found = round_value(x, source.scaling, element, cast.rule, position + i);
        if (i < count) watcher.see(x, level_of(found.code, element), found.overflows);
        if (DECODED) x = value_of(found.code, source.scaling, element, cast.largest);
        rotate_in(values.at, x);
        rotate_in(codes.at, found.code);
        if (i + 1 < count) source.advance(position + i + 1);
    }
    if (DECODED) store_values(cast.out, position, count, values);
    else if (watcher.wants_codes(cast)) store_codes(cast.out, pack, count, element.bits, codes);
    return finite;
}

// Loads a whole pack of one block again, and casts it by the general path.
DEVICE void recast_pack(const void* x, i64 pack, Scaling scaling, const Cast& cast) {
    Unwatched watcher;
    cast_pack(load_pack(x, pack), pack * PACK, PACK, OneBlock{scaling}, cast, watcher);
}
