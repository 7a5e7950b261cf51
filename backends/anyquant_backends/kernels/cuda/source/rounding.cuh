// Rounds to integers and to float formats, in every rounding mode.
#pragma once
#include "basics.cuh"

DEVICE u32 mix(u32 bits) {
    bits = (bits ^ bits >> 16) * FIRST_MULTIPLIER;
    bits = (bits ^ bits >> 13) * SECOND_MULTIPLIER;
    return bits ^ bits >> 16;
}

DEVICE float to_integer(float steps, const Rule& rule, u32 position) {
    if (rule.mode == NEAREST_EVEN) return rintf(steps);
    if (rule.mode == STOCHASTIC) {
        u32 bits = mix(mix(position ^ rule.first_key) + rule.second_key) >> 8;
        float below = floorf(steps);
        return below + (float)((float)bits * 0x1p-24f < steps - below);
    }
    if (rule.mode == UP) return ceilf(steps);
    if (rule.mode == DOWN) return floorf(steps);
    float whole = truncf(steps);
    bool away = rule.mode == NEAREST_AWAY && fabsf(steps - whole) >= 0.5f;
    return away ? whole + with_sign(1, bits_of(steps)) : whole;
}

DEVICE Rule nearest_rule() {
    Rule rule = {};
    rule.mode = NEAREST_EVEN;
    return rule;
}

struct Rounded {
    u32 code;
    bool overflows;
};

// Returns the float32 exponent field of a magnitude, clamped to the exponents of the format.
DEVICE u32 field_of(float magnitude, const Element& format) {
    return least(most(bits_of(magnitude) >> 23, format.lowest_field), format.highest_field);
}

// Returns 2^(field - 127), where field 0 is the first subnormal binade.
DEVICE float power_of(u32 field) { return from_bits(field ? field << 23 : 1u << 22); }

DEVICE u32 round_to_power(float level, const Element& format, const Rule& rule, u32 position) {
    bool lost = !rule.nonsaturating && rule.keep_infinity && fabsf(level) == infinity();
    if (level != level || lost) return format.nan_code;
    float held = clamp(level, format.lowest, format.ceiling);
    u32 field = field_of(held, format);
    u32 steps = to_integer(held * power_of(254 - field), rule, position);
    return least(field - format.lowest_field + steps - 1, format.nan_code - !rule.nonsaturating);
}

DEVICE Rounded round_to_float(float level, const Element& format, const Rule& rule, u32 position) {
    u32 sign = bits_of(level) & SIGN;
    bool nan = level != level, infinite = fabsf(level) == infinity();
    float magnitude = nan ? 0 : fminf(fabsf(level), format.ceiling);
    u32 field = field_of(magnitude, format);
    float steps = with_sign(magnitude * power_of(254 - field) * format.steps, sign);
    u32 code = (u32)fabsf(to_integer(steps, rule, position));
    code += (field - format.lowest_field) << (23 - format.dropped);

    bool overflows = code > format.max_code;
    bool inward = rule.mode == TOWARD_ZERO || rule.mode == (sign ? UP : DOWN);
    bool escapes = rule.nonsaturating ? infinite || (overflows && !inward)
                                      : infinite && rule.keep_infinity;
    code = least(code, format.max_code);
    if (format.nan_code) code = nan ? format.nan_code : escapes ? format.max_code + 1 : code;
    if (sign && (code || !format.unsigned_zero)) code |= format.sign_bit;
    return {code, overflows};
}

// Moves a code's fields into those of a float32, and corrects the exponent bias by multiplying.
// This is right for subnormals too.
DEVICE float finite_float_level(u32 code, const Element& format) {
    int spread = (int)(code << (32 - format.bits)) >> (32 - format.bits - format.dropped);
    return from_bits(spread & (SIGN | (format.sign_bit - 1) << format.dropped)) * format.rebias;
}

// Rounds to nearest and saturates, in a format that `has_fast_rounding` accepts. It adds a number
// whose last bit is worth one step of the format, so that the float32 addition does the rounding.
DEVICE float nearest_float_level(float level, const Element& format) {
    float magnitude = fminf(fabsf(level), format.highest);
    u32 binade = most(bits_of(magnitude) & EXPONENT, format.lowest_field << 23);
    float rounder = from_bits(binade + (format.dropped << 23));
    return with_sign((magnitude + rounder) - rounder, bits_of(level));
}

// The same rounding, but the low bits of the rounder start at the first code of the binade, so
// the low bits of the sum are the code.
DEVICE u32 nearest_float_code(float level, const Element& format) {
    float magnitude = fminf(fabsf(level), format.highest);
    u32 field = most(bits_of(magnitude) >> 23, format.lowest_field);
    u32 steps = 1u << (23 - format.dropped);
    u32 start = (format.dropped << 23) - format.lowest_field * steps;
    float sum = magnitude + from_bits(field * ((1u << 23) + steps) + start);
    return bits_of(sum) | (bits_of(level) >> (32 - format.bits) & format.sign_bit);
}

DEVICE bool is_finite_float(u32 code, const Element& format) {
    bool nan = format.unsigned_zero && code == format.sign_bit;
    return (code & (format.sign_bit - 1)) <= format.max_code && !nan;
}

DEVICE float float_level(u32 code, const Element& format) {
    if (is_finite_float(code, format)) return finite_float_level(code, format);
    bool infinite = format.has_infinity && (code & (format.sign_bit - 1)) == format.max_code + 1;
    return with_sign(infinite ? infinity() : quiet_nan(), code << (32 - format.bits));
}
