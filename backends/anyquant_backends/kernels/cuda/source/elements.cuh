// One value to a code of FAMILY and back: in full, and by a short way for the usual case.
#pragma once
#include "rounding.cuh"

// Without a zero point, `zero` is -0.0, which changes no sum.
struct Scaling { float scale, zero; };

DEVICE Scaling scaling_of(const BlockParams& params, i64 block) {
    return {params.scale ? params.scale[block] : 1, params.zero ? params.zero[block] : -0.0f};
}

#if FAMILY == CODEBOOK
typedef Codebook Table;
__shared__ float table_levels[TABLE_SIZE], table_midpoints[TABLE_SIZE];

// Lanes read different entries, which shared memory serves at once and constant memory in turn.
DEVICE void share_table(const Table& table, const Element& element) {
    if (threadIdx.x < 1u << element.bits) {
        table_levels[threadIdx.x] = table.levels[threadIdx.x];
        table_midpoints[threadIdx.x] = table.midpoints[threadIdx.x];
    }
    __syncthreads();
}

DEVICE u32 nearest_entry(float level, const Element& element) {
    u32 code = 0;
    if (element.bits == 4) {
#pragma unroll
        for (u32 step = 8; step; step >>= 1) {
            if (table_midpoints[code + step - 1] < level) code += step;
        }
        return code;
    }
#pragma unroll 1
    for (u32 step = 1u << (element.bits - 1); step; step >>= 1) {
        if (table_midpoints[code + step - 1] < level) code += step;
    }
    return code;
}
#else
typedef i64 Table;
DEVICE void share_table(const Table&, const Element&) {}
#endif

// Adding this rounds a magnitude under 2^22 to an integer, which the low bits then hold.
constexpr float ROUNDER = 0x1.8p23f;

DEVICE float level_of(u32 code, const Element& element) {
#if FAMILY == INTEGER
    return from_bits(bits_of(ROUNDER) + (code ^ element.sign_bit)) - (ROUNDER + element.sign_bit);
#elif FAMILY == FLOATING
    return float_level(code, element);
#elif FAMILY == POWER
    return code == element.nan_code ? quiet_nan() : power_of(code + element.lowest_field);
#else
    return table_levels[code];
#endif
}

// `ratio` is a value over its scale, or a value that is not finite.
DEVICE Rounded round_ratio(
    float ratio, float zero, const Element& element, const Rule& rule, u32 position
) {
#if FAMILY == INTEGER
    float level = to_integer(clamp(ratio, -0x1p20f, 0x1p20f), rule, position) + zero;
    float held = clamp(level, element.lowest, element.highest);
    return {(u32)(int)held & ((1u << element.bits) - 1), held != level};
#elif FAMILY == FLOATING
    // Any arithmetic on a NaN would lose its sign.
    return round_to_float(is_finite(ratio) ? ratio + zero : ratio, element, rule, position);
#elif FAMILY == POWER
    return {round_to_power(ratio, element, rule, position), ratio > element.highest};
#else
    float level = ratio + zero;
    return {nearest_entry(level, element), level < element.lowest || level > element.highest};
#endif
}

DEVICE Rounded round_value(
    float x, Scaling scaling, const Element& element, const Rule& rule, u32 position
) {
    if (x != x && !element.nan_code) x = 0;
    if (is_finite(x)) {
        float limit = fminf(fabsf(scaling.scale), element.scale_cap) * element.reach;
        x = clamp(x, -limit, limit) / scaling.scale;
    } else if (x == x && scaling.scale < 0) {
        x = -x;
    }
    return round_ratio(x, scaling.zero, element, rule, position);
}

DEVICE float finite_value(float level, Scaling scaling, float largest) {
    // Adding 0.0 turns the -0.0 of "no zero point" into the identity of subtraction.
    return clamp((level - (scaling.zero + 0.0f)) * scaling.scale, -largest, largest);
}

DEVICE float value_of(u32 code, Scaling scaling, const Element& element, float largest) {
    float level = level_of(code, element);
    if (FAMILY == INTEGER || is_finite(level)) return finite_value(level, scaling, largest);
    return scaling.scale < 0 ? -level : level;
}

// A caller pays only for the fields that it reads. Bits of `code` above the format's are noise.
struct Nearest {
    u32 code;
    float level;
    bool overflows;
};

// The short way: a finite value, rounded to nearest and saturated.
DEVICE Nearest nearest(float x, Scaling scaling, const Element& element) {
    float ratio = x / scaling.scale, zero = scaling.zero;
#if FAMILY == INTEGER
    float low = element.lowest - zero, high = element.highest - zero;
    float sum = (clamp(ratio, low, high) + ROUNDER) + zero, whole = (ratio + ROUNDER) - ROUNDER;
    return {bits_of(sum), sum - ROUNDER, whole < low || whole > high};
#elif FAMILY == FLOATING
    float level = ratio + zero, magnitude = fminf(fabsf(level), element.highest);
    u32 lowest = element.lowest_field << 23, binade = most(bits_of(magnitude) & EXPONENT, lowest);
    // This rounder's last bit is worth one step of the binade.
    float rounder = from_bits(binade + (element.dropped << 23)), sum = magnitude + rounder;
    u32 code = bits_of(sum) + ((binade - lowest) >> element.dropped);
    code |= bits_of(level) >> (32 - element.bits) & element.sign_bit;
    return {code, with_sign(sum - rounder, bits_of(level)), fabsf(level) > element.largest_kept};
#elif FAMILY == POWER
    Rounded found = round_ratio(ratio, zero, element, nearest_rule(), 0);
    return {found.code, level_of(found.code, element), found.overflows};
#else
    float level = ratio + zero;
    u32 code = nearest_entry(level, element);
    return {code, table_levels[code], level < element.lowest || level > element.highest};
#endif
}
