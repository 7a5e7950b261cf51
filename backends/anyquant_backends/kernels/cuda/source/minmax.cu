// Finds the range, the params and the codes of each block in one launch. A team keeps its block in
// registers, PACKS packs to a thread, so memory is read once. Every pack must be whole.
#include "casting.cuh"
#include "fitting.cuh"
#include "teams.cuh"

constexpr u32 NO_PACK = ~0u;

// The index in the tensor of this thread's pack number `turn`.
DEVICE u32 pack_of(u32 turn, const Task& task, const Walk& walk) {
    u32 item = (u32)task.item + turn * walk.team;
    u32 line = walk.lines > 1 ? small_quotient(item, walk.line_items) : 0;
    u32 column = item - line * (u32)walk.line_items.value;
    bool inside = item < (u32)task.stop && column < (u32)(task.width >> 3);
    return inside ? (u32)(task.start >> 3) + line * (u32)(walk.line_stride >> 3) + column : NO_PACK;
}

KERNEL minmax(
    const void* x, const Walk walk, const Fit fit, Cast cast, const Table table, bool* finite
) {
    specialize(cast.element);
    share_table(table, cast.element);
    Unwatched watcher;
    each_task(walk, [&](const Task& task) {
        u32 packs[PACKS];
        Stored stored[PACKS] = {};
        UNROLLED(i, PACKS) {
            packs[i] = pack_of(i, task, walk);
            if (packs[i] != NO_PACK) stored[i] = load_pack(x, packs[i]);
        }
        bool clean = true;
        Ends ends = ends_of({});
        UNROLLED(i, PACKS) ends = merged(ends, finite_ends_of(stored[i], clean));
        Extent range = team_extent(ends, walk);
        Scaling scaling = fit_block(range.low, range.high, fit, cast.element, task.block, task.leads);
        Divider divider = divider_of(scaling, cast);
        if (clean && peak_of(range) <= divider.limit) {
            UNROLLED(i, PACKS) {
                if (packs[i] != NO_PACK) cast_fast(widen(stored[i]), packs[i], divider, cast, watcher);
            }
            return;
        }
        if (!clean) *finite = false;
#pragma unroll 1
        for (u32 turn = 0; turn < PACKS; ++turn) {
            u32 pack = pack_of(turn, task, walk);
            if (pack != NO_PACK) recast_pack(x, pack, scaling, cast);
        }
    });
}
