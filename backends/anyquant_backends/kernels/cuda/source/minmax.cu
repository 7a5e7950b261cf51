// Finds the range, the params and the codes of each block in one launch. A team keeps its block in
// registers, PACKS packs to a thread, so memory is read once. Every pack must be whole.
#include "casting.cuh"
#include "fitting.cuh"
#include "teams.cuh"

constexpr u32 NO_PACK = ~0u;

// The index in the tensor of this thread's pack number `turn`.
DEVICE u32 pack_of(u32 turn, const PackTask& task, const Walk& walk) {
    u32 item = task.item + turn * walk.team, line = quotient(item, walk.line_items);
    u32 column = item - line * (u32)walk.line_items.value;
    u32 pack = task.start + line * (u32)(walk.line_stride >> 3) + column;
    return item < task.stop && column < task.width ? pack : NO_PACK;
}

KERNEL minmax(
    const void* x, const Walk walk, const Fit fit, Cast cast, const Table table, bool* finite
) {
    specialize(cast.element);
    share_table(table, cast.element);
    Unwatched watcher;
    each_task<u32>(walk, [&](const PackTask& task) {
        u32 packs[PACKS];
        Stored stored[PACKS];
        UNROLLED(i, PACKS) {
            packs[i] = pack_of(i, task, walk);
            // Loading the block's first pack again is cheaper than a branch, and keeps the range.
            stored[i] = load_pack(x, packs[i] == NO_PACK ? task.start : packs[i]);
        }
        bool clean = true;
        Ends ends = ends_of({});
        UNROLLED(i, PACKS) ends = merged(ends, finite_ends_of(stored[i], clean));
        Extent range = team_extent(ends, walk);
        Scaling scaling = fit_block(range, fit, cast.element, task.block, task.leads);
        Divider divider = divider_of(scaling, cast);
        if (clean && peak_of(range) <= divider.limit) {
            UNROLLED(i, PACKS) {
                if (packs[i] == NO_PACK) continue;
                cast_fast(widen(stored[i]), packs[i], divider, cast, watcher);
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
