// Decodes a pack of codes to their levels, quickly as long as all of those are finite.
#pragma once
#include "codes.cuh"
#include "stream.cuh"
#include "values.cuh"

// Returns false if a code is NaN or infinite.
DEVICE bool finite_levels(const Codes& codes, const Element& element, Values& levels) {
#if FAMILY == FLOATING
    EACH_OF_PACK(i) levels.at[i] = finite_float_level(codes.at[i], element);
    if (element.nan_code && !all_within(levels, element.highest)) return false;
    if (element.unsigned_zero) {
        EACH_OF_PACK(i) if (codes.at[i] == element.sign_bit) return false;
    }
    return true;
#else
    EACH_OF_PACK(i) levels.at[i] = level_of(codes.at[i], element);
    return FAMILY == INTEGER || all_within(levels, FLOAT32_MAX);
#endif
}
