// Encodes values under given params. `finite` may be null.
#include "casting.cuh"
#include "stream.cuh"

KERNEL encode(
    const void* x, const Layout layout, const BlockParams params, Cast cast, const Table table,
    bool* finite
) {
    specialize(cast.element);
    share_table(table, cast.element);
    Unwatched watcher;
    each_pack(
        layout, params, [&](u32 pack) { return load_pack(x, pack); },
        [&](const Stored& stored, u32 pack, Scaling scaling) {
            Divider divider = divider_of(scaling, cast);
            Values values = widen(stored);
            if (!all_within(values, divider.limit)) return false;
            cast_fast(values, pack, divider, cast, watcher);
            return true;
        },
        [&](i64 position, int count) {
            Cursor cursor(layout, params, position);
            Stored stored = load(x, position, count);
            bool clean = cast_pack(stored, position, count, cursor, cast, watcher);
            if (!clean && finite) *finite = false;
        }
    );
}
