// Decodes packed codes to values.
#include "levels.cuh"

DEVICE float shifted_value(float level, Scaling scaling, float offset, float largest) {
    if (!SHIFTED) return finite_value(level, scaling, largest);
    float value = finite_value(level, scaling, FLOAT32_MAX) + offset;
    return fabsf(value) > largest ? with_sign(largest, bits_of(value)) : value;
}

// Decodes a pack of one block. Returns false if a code is NaN or infinite.
DEVICE bool decode_finite(
    const Codes& codes, Scaling scaling, float offset, const Cast& cast, Values& values
) {
    if (!finite_levels(codes, cast.element, values)) return false;
    EACH_OF_PACK(i) values.at[i] = shifted_value(values.at[i], scaling, offset, cast.largest);
    return true;
}

KERNEL decode(
    const void* data, const Layout layout, const BlockParams params, const float* offsets,
    Cast cast, const Table table
) {
    auto offset_of = [&](i64 block) { return SHIFTED ? offsets[block] : 0.0f; };
    specialize(cast.element);
    const Element& element = cast.element;
    share_table(table, element);
    each_pack(
        layout, params, [&](u32 pack) { return load_codes(data, pack, PACK, element.bits); },
        [&](uint4 bytes, u32 pack, Scaling scaling) {
            Values values;
            Codes codes = split(bytes, element.bits);
            float offset = SHIFTED ? offset_of(block_of(pack, layout)) : 0;
            if (!decode_finite(codes, scaling, offset, cast, values)) return false;
            store_pack(cast.out, pack, values);
            return true;
        },
        [&](i64 position, int count) {
            Cursor cursor(layout, params, position);
            Codes codes = split(load_codes(data, position >> 3, count, element.bits), element.bits);
            Values values = {};
            bool done = cursor.uniform(count)
                && decode_finite(codes, cursor.scaling, offset_of(cursor.block), cast, values);
#pragma unroll 1
            for (int i = 0; i < (done ? 0 : PACK); ++i) {
                float level = level_of(codes.at[0], element), offset = offset_of(cursor.block);
                rotate_in(values.at, SHIFTED && is_finite(level)
                    ? shifted_value(level, cursor.scaling, offset, cast.largest)
                    : value_of(codes.at[0], cursor.scaling, element, cast.largest));
                rotate_in(codes.at, 0u);
                if (i + 1 < count) cursor.advance(position + i + 1);
            }
            store_values(cast.out, position, count, values);
        }
    );
}
