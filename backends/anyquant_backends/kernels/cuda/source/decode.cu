// Decodes packed codes to values.
#include "levels.cuh"

// Decodes a pack of one block. Returns false if a code is NaN or infinite.
DEVICE bool decode_finite(const Codes& codes, Scaling scaling, const Cast& cast, Values& values) {
    if (!finite_levels(codes, cast.element, values)) return false;
    EACH_OF_PACK(i) values.at[i] = finite_value(values.at[i], scaling, cast.largest);
    return true;
}

KERNEL decode(
    const void* data, const Layout layout, const BlockParams params, Cast cast, const Table table
) {
    specialize(cast.element);
    const Element& element = cast.element;
    share_table(table, element);
    each_pack(
        layout, params, [&](u32 pack) { return load_codes(data, pack, PACK, element.bits); },
        [&](uint4 bytes, u32 pack, Scaling scaling) {
            Values values;
            if (!decode_finite(split(bytes, element.bits), scaling, cast, values)) return false;
            store_pack(cast.out, pack, values);
            return true;
        },
        [&](i64 position, int count) {
            Cursor cursor(layout, params, position);
            Codes codes = split(load_codes(data, position >> 3, count, element.bits), element.bits);
            Values values = {};
            bool done = cursor.uniform(count) && decode_finite(codes, cursor.scaling, cast, values);
#pragma unroll 1
            for (int i = 0; i < (done ? 0 : PACK); ++i) {
                rotate_in(values.at, value_of(codes.at[0], cursor.scaling, element, cast.largest));
                rotate_in(codes.at, 0u);
                if (i + 1 < count) cursor.advance(position + i + 1);
            }
            store_values(cast.out, position, count, values);
        }
    );
}
