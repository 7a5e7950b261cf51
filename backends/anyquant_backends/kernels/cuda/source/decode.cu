// Packed codes to values.
#include "codes.cuh"
#include "stream.cuh"
#include "values.cuh"

KERNEL decode(
    const void* data, const Layout layout, const BlockParams params, const Cast cast,
    const Table table
) {
    const Element& element = cast.element;
    share_table(table, element);
    each_pack(
        layout.count,
        [&](i64 position, int count) { return load_codes(data, position, count, element.bits); },
        [&](uint4 bytes, i64 position, int count) {
            Cursor cursor(layout, params, position);
            Codes codes = split(bytes, element.bits);
            Values values = {};
            bool plain = cursor.uniform(count);
            EACH_OF_PACK(i) {
                u32 code = codes.at[i];
#if FAMILY == FLOATING
                float level = finite_float_level(code, element);
                plain &= is_finite_float(code, element);
#else
                float level = level_of(code, element);
                plain &= FAMILY == INTEGER || is_finite(level);
#endif
                values.at[i] = finite_value(level, cursor.scaling, cast.largest);
            }
#pragma unroll 1
            for (int i = 0; i < (plain ? 0 : PACK); ++i) {
                rotate_in(values.at, value_of(codes.at[0], cursor.scaling, element, cast.largest));
                rotate_in(codes.at, 0u);
                if (i + 1 < count) cursor.advance(position + i + 1);
            }
            store_values(cast.out, position, count, values);
        }
    );
}
