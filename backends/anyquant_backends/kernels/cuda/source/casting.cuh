// A pack of values to codes, or to what those codes stand for.
#pragma once
#include "codes.cuh"
#include "elements.cuh"
#include "values.cuh"

// A source of params. `uniform` says whether one `scaling` serves the whole pack.
struct OneBlock {
    Scaling scaling;
    DEVICE bool uniform(int) const { return true; }
    DEVICE void advance(i64) {}
};

struct Unwatched {
    DEVICE void see(float, float, bool) {}
};

// Returns whether the pack was finite. The watcher sees each value, its level and any overflow.
template <class Source, class Watcher>
DEVICE bool cast_pack(
    Values values, i64 position, int count, Source source, const Cast& cast, Watcher& watcher
) {
    const Element& element = cast.element;
    bool finite = all_finite(values);
    Codes codes = {};
    if (cast.plain && finite && count == PACK && source.uniform(count)) {
        if (cast.decoded) {
            EACH_OF_PACK(i) {
                float level = nearest(values.at[i], source.scaling, element).level;
                values.at[i] = finite_value(level, source.scaling, cast.largest);
            }
        } else {
            EACH_OF_PACK(i) {
                Nearest found = nearest(values.at[i], source.scaling, element);
                watcher.see(values.at[i], found.level, found.overflows);
                codes.at[i] = found.code;
            }
        }
    } else {
#pragma unroll 1
        for (int i = 0; i < PACK; ++i) {
            float x = values.at[0];
            Rounded found = round_value(x, source.scaling, element, cast.rule, position + i);
            if (i < count) watcher.see(x, level_of(found.code, element), found.overflows);
            if (cast.decoded) x = value_of(found.code, source.scaling, element, cast.largest);
            rotate_in(values.at, x);
            rotate_in(codes.at, found.code);
            if (i + 1 < count) source.advance(position + i + 1);
        }
    }
    if (cast.out == nullptr) return finite;
    if (cast.decoded) store_values(cast.out, position, count, values);
    else store_codes(cast.out, position, count, element.bits, codes);
    return finite;
}
