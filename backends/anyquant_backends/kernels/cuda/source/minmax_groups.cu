// Does the work of `minmax` for consecutive groups of 2, 4, 8, 16 or 32 packs. A warp loads
// adjacent packs, which belong to many groups, and then each lane fits a different group.
#include "casting.cuh"
#include "fitting.cuh"
#include "ranges.cuh"

constexpr u32 WARP_PACKS = 32 * BATCH;

KERNEL minmax_groups(
    const void* x, i64 total_packs, i64 group_shift, const Fit fit, Cast cast, const Table table,
    bool* finite
) {
    __shared__ Ends all_ends[THREADS / 32][WARP_PACKS / 2];
    __shared__ Divider all_dividers[THREADS / 32][WARP_PACKS / 2];
    specialize(cast.element);
    share_table(table, cast.element);
    Unwatched watcher;
    u32 total = total_packs, shift = group_shift, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Ends* group_ends = all_ends[warp];
    Divider* dividers = all_dividers[warp];
    for (u32 chunk = blockIdx.x; chunk <= (total - 1) / (BATCH * THREADS); chunk += gridDim.x) {
        u32 first = chunk * BATCH * THREADS + warp * WARP_PACKS;
        Stored stored[BATCH];
        UNROLLED(i, BATCH) stored[i] = load_pack(x, least(first + 32 * i + lane, total - 1));
        bool clean = true;
        Ends ends[BATCH];
        UNROLLED(i, BATCH) ends[i] = finite_ends_of(stored[i], clean);
        if (!clean) *finite = false;
#pragma unroll 1
        for (u32 distance = 1u << (shift - 1); distance; distance >>= 1) {
            UNROLLED(i, BATCH) ends[i] = merged(ends[i], shuffled(ends[i], distance));
        }
        if (lane >> shift << shift == lane) {
            UNROLLED(i, BATCH) group_ends[(32 * i + lane) >> shift] = ends[i];
        }
        __syncwarp();

#pragma unroll 1
        for (u32 group = lane; group < WARP_PACKS >> shift; group += 32) {
            Extent range = extent_of(group_ends[group]);
            u32 block = (first >> shift) + group;
            bool inside = block < total >> shift;
            Scaling scaling = fit_block(range, fit, cast.element, block, inside);
            Divider divider = divider_of(scaling, cast);
            if (!inside || peak_of(range) > divider.limit) divider.limit = -1;
            dividers[group] = divider;
        }
        __syncwarp();

        u32 pending = 0;
        UNROLLED(i, BATCH) {
            u32 offset = 32 * i + lane;
            Divider divider = dividers[offset >> shift];
            if (!clean || divider.limit < 0) pending |= 1u << i;
            else cast_fast(widen(stored[i]), first + offset, divider, cast, watcher);
        }
#pragma unroll 1
        for (u32 offset = lane; pending; pending >>= 1, offset += 32) {
            if (pending & 1 && first + offset < total) {
                recast_pack(x, first + offset, dividers[offset >> shift].scaling, cast);
            }
        }
    }
}
