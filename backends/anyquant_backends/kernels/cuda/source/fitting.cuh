// Computes a block's params from its range, rounded as they will be stored.
#pragma once
#include "elements.cuh"

DEVICE float portion(float width, const Portion& levels) {
    return fminf(width, levels.widest) / levels.count;
}

DEVICE float power_scale(float amax, const Fit& fit) {
    int field = most(bits_of(amax) >> 23, 1u);
    field += (amax * power_of(254 - field) > fit.mantissa_limit) - fit.top_exponent;
    int lowest = most(fit.storage.lowest_field, 1u), highest = fit.storage.highest_field;
    return power_of(least(most(field, lowest), highest));
}

DEVICE float ideal_scale(float low, float high, const Fit& fit) {
    bool power = fit.mantissa_limit > 0;
    if (fit.asymmetric) {
        float scale = portion(high * 0.5f - low * 0.5f, fit.above);
        return power ? power_scale(scale, fit) : scale;
    }
    if (power) return power_scale(fabsf(fit.below.count > 0 ? fmaxf(high, -low) : high), fit);
    // Division preserves order, so with equal divisors only the larger end needs dividing.
    bool mirrored = fit.below.count == fit.above.count;
    float scale = portion(mirrored ? fmaxf(high, -low) : high, fit.above);
    if (!mirrored && fit.below.count > 0) scale = fmaxf(scale, portion(-low, fit.below));
    return fit.signed_extreme && high > -low ? -scale : scale;
}

// If `record` is true, the params are also written to `fit.params`.
DEVICE Scaling fit_block(
    Extent range, const Fit& fit, const Element& element, i64 block, bool record
) {
    float low = range.low, high = range.high;
    float ideal = ideal_scale(low, high, fit), scale = ideal, zero = fit.fixed_zero;
    float smallest = fit.smallest;
    if (fit.tensor_scale) {
        float outer = *fit.tensor_scale;
        float level = nearest_float_level(ideal / outer, fit.storage);
        scale = clamp(level * outer, -FLOAT32_MAX, FLOAT32_MAX);
        smallest *= outer;
    } else if (fit.rounded) {
        u32 code = round_to_float(ideal, fit.storage, nearest_rule(), 0).code;
        scale = finite_float_level(code, fit.storage);
    }
    if (fabsf(scale) < smallest) scale = ideal < 0 ? -smallest : smallest;
    if (fit.asymmetric) {
        Rounded found = round_ratio(element.lowest - low / scale, 0, element, nearest_rule(), 0);
        zero = level_of(found.code, element) + 0.0f;
    }
    if (record) {
        fit.params.scale[block] = scale;
        if (fit.params.zero) fit.params.zero[block] = zero;
        if (fit.fits && fabsf(ideal) > fit.storage.highest) *fit.fits = false;
    }
    return {scale, zero};
}
