// Values to packed codes, or to what those stand for, under given params.
#include "casting.cuh"
#include "stream.cuh"

KERNEL encode(
    const void* x, const Layout layout, const BlockParams params, const Cast cast,
    const Table table, bool* finite
) {
    share_table(table, cast.element);
    Unwatched watcher;
    each_pack(
        layout.count,
        [&](i64 position, int count) { return load(x, position, count); },
        [&](const Stored& stored, i64 position, int count) {
            Cursor cursor(layout, params, position);
            if (!cast_pack(widen(stored), position, count, cursor, cast, watcher)) *finite = false;
        }
    );
}
