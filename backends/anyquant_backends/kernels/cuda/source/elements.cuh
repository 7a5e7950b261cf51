// Converts one value to a code of FAMILY and back. `nearest` is a fast path for the usual case.
#pragma once
#include "rounding.cuh"

// Without a zero point, `zero` is -0.0, which changes no sum.
struct Scaling { float scale, zero; };

DEVICE Scaling scaling_of(const BlockParams& params, i64 block) {
    return {params.scale ? params.scale[block] : 1, params.zero ? params.zero[block] : -0.0f};
}

// Adding this rounds a magnitude under 2^22 to an integer, which the low bits then hold.
constexpr float ROUNDER = 0x1.8p23f;

// Makes the width of a code a constant in the variants that are compiled for one.
DEVICE void specialize(Element& element) {
    if (BITS) element.bits = BITS;
}

#if FAMILY == CODEBOOK
typedef Codebook Table;
__shared__ float table_levels[TABLE_SIZE], table_midpoints[TABLE_SIZE];
__shared__ float cell_midpoints[CELLS + 1];
__shared__ u32 cell_codes[CELLS + 1];

// Lanes read different entries. Shared memory serves them at once, unlike constant memory.
DEVICE void share_table(const Table& table, const Element& element) {
    if (threadIdx.x < 1u << element.bits) {
        table_levels[threadIdx.x] = table.levels[threadIdx.x];
        table_midpoints[threadIdx.x] = table.midpoints[threadIdx.x];
    }
    u32 cell = THREADS - 1 - threadIdx.x;  // Other warps do this, so both copies overlap.
    if (GRID && cell <= CELLS) {
        cell_codes[cell] = table.cell_codes[cell];
        cell_midpoints[cell] = table.cell_midpoints[cell];
    }
    __syncthreads();
}

// With a grid, each cell holds at most one midpoint, so one comparison replaces the search.
DEVICE u32 nearest_entry(float level, const Element& element) {
    if (GRID) {
        float place = __saturatef(fused(level, element.grid_factor, element.grid_start));
        u32 cell = bits_of(fused(place, CELLS, ROUNDER)) - bits_of(ROUNDER);
        return cell_codes[cell] + (cell_midpoints[cell] < level);
    }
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

DEVICE float level_of(u32 code, const Element& element) {
#if FAMILY == INTEGER
    return from_bits(code ^ (bits_of(ROUNDER) | element.sign_bit)) - (ROUNDER + element.sign_bit);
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
    // "No zero point" is -0.0. Adding 0.0 makes it +0.0, which can be subtracted without effect.
    float value = (level - (scaling.zero + 0.0f)) * scaling.scale;
    // `clamp` would turn the NaN of a scale into a number.
    return fabsf(value) > largest ? with_sign(largest, bits_of(value)) : value;
}

DEVICE float value_of(u32 code, Scaling scaling, const Element& element, float largest) {
    float level = level_of(code, element);
    if (FAMILY == INTEGER || is_finite(level)) return finite_value(level, scaling, largest);
    return scaling.scale < 0 ? -level : level;
}

// The compiler drops the fields that a caller does not read. Bits of `code` above the format's
// width are arbitrary.
struct Nearest {
    u32 code;
    float level;
    bool overflows;
};

// The fast rounding: to nearest, saturating. `ratio` is a finite value over its scale.
DEVICE Nearest nearest(float ratio, float zero, const Element& element) {
#if FAMILY == INTEGER
    float low = element.lowest - zero, high = element.highest - zero;
    float sum = (clamp(ratio, low, high) + ROUNDER) + zero, whole = (ratio + ROUNDER) - ROUNDER;
    return {bits_of(sum), sum - ROUNDER, whole < low || whole > high};
#elif FAMILY == FLOATING
    float level = ratio + zero;
    bool overflows = fabsf(level) > element.largest_kept;
    return {nearest_float_code(level, element), nearest_float_level(level, element), overflows};
#elif FAMILY == POWER
    Rounded found = round_ratio(ratio, zero, element, nearest_rule(), 0);
    return {found.code, level_of(found.code, element), found.overflows};
#else
    float level = ratio + zero;
    u32 code = nearest_entry(level, element);
    return {code, table_levels[code], level < element.lowest || level > element.highest};
#endif
}
