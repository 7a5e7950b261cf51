// Visits a tensor block by block. A team of threads takes a task, which is a block or a share of
// a long block.
#pragma once
#include "ranges.cuh"

// A block is `lines` stretches of `width` adjacent values, cut into items of `walk.unit` values.
// `start` and `width` count values in a `Task`, and packs in the cheaper `PackTask`.
template <class Index> struct TaskOf {
    Index block, share, start, width, lines;
    Index item, stop;  // this thread's first item, and the end of the team's
    bool leads;        // true in one thread of the team
};
typedef TaskOf<i64> Task;
typedef TaskOf<u32> PackTask;

template <class Index> DEVICE TaskOf<Index> task_of(Index index, const Walk& walk) {
    TaskOf<Index> task = {};
    if (index >= (Index)walk.tasks) return task;
    const Layout& layout = walk.layout;
    constexpr bool in_packs = sizeof(Index) == sizeof(u32);
    Index columns = (in_packs ? layout.row_packs : layout.columns).value, rows = layout.rows.value;
    Index width = (in_packs ? layout.run_packs : layout.width).value, height = layout.height.value;
    Index blocks = walk.blocks.value, share_items = walk.share_items;
    // Neighbouring teams take neighbouring blocks, so that narrow ones are read together.
    if ((Index)walk.tasks > blocks) task.share = quotient(index, walk.blocks);
    task.block = index - task.share * blocks;
    Index run = task.block;
    task.lines = walk.lines;
    if (layout.columns.value < layout.count) {
        Index band = quotient(task.block, walk.band_blocks), batch = quotient(band, walk.bands);
        Index row = (band - batch * (Index)walk.bands.value) * height;
        run -= band * (Index)layout.band_blocks;
        task.start = (batch * rows + row) * columns;
        if (height > 1) task.lines = least(task.lines, rows - row);
    }
    Index column = run * width, first = task.share * share_items;
    u32 lane = threadIdx.x & (walk.team - 1);
    task.start += column;
    task.width = least(width, columns - column);
    task.item = first + lane;
    task.stop = least(first + share_items, task.lines * (Index)walk.line_items.value);
    task.leads = lane == 0;
    return task;
}

// Every thread calls `work` equally often, with an empty task if need be, so it may use barriers.
template <class Index = i64, class Work> DEVICE void each_task(const Walk& walk, Work work) {
    Index teams = THREADS >> walk.team_shift;
    for (Index first = blockIdx.x * teams; first < (Index)walk.tasks; first += gridDim.x * teams) {
        work(task_of<Index>(first + (threadIdx.x >> walk.team_shift), walk));
    }
}

// Calls use(stored, position, count) for this thread's items, with LOADS loads in flight.
template <int LOADS, class Use>
DEVICE void each_item(const void* x, const Walk& walk, const Task& task, Use use) {
#pragma unroll 1
    for (i64 first = task.item; first < task.stop; first += LOADS * walk.team) {
        Stored stored[LOADS];
        i64 positions[LOADS];
        int counts[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            i64 item = first + i * walk.team;
            i64 line = walk.lines > 1 ? quotient(item, walk.line_items) : 0;
            i64 column = (item - line * walk.line_items.value) * walk.unit;
            bool inside = item < task.stop && column < task.width;
            positions[i] = task.start + line * walk.line_stride + column;
            counts[i] = inside ? least<i64>(task.width - column, walk.unit) : 0;
            if (inside) stored[i] = load(x, positions[i], counts[i]);
        }
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            if (counts[i]) use(stored[i], positions[i], counts[i]);
        }
    }
}

template <class T> DEVICE T shuffled(T value, u32 distance) {
    return __shfl_xor_sync(ALL_LANES, value, distance);
}

// Gives every thread its team's result. The order of combining depends only on the team's size.
template <class T, class Combine> DEVICE T across_team(T value, const Walk& walk, Combine combine) {
#pragma unroll 1
    for (u32 distance = least(walk.team, 32u) >> 1; distance; distance >>= 1) {
        value = combine(value, shuffled(value, distance));
    }
    if (walk.team <= 32) return value;
    __shared__ T of_warp[THREADS / 32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    u32 first = (threadIdx.x & ~(walk.team - 1)) / 32;
    value = of_warp[first];
#pragma unroll 1
    for (u32 warp = 1; warp < walk.team / 32; ++warp) value = combine(value, of_warp[first + warp]);
    __syncthreads();
    return value;
}

template <class T> DEVICE T team_sum(T value, const Walk& walk) {
    return across_team(value, walk, [](T a, T b) { return a + b; });
}

DEVICE float team_max(float value, const Walk& walk) {
    return across_team(value, walk, [](float a, float b) { return fmaxf(a, b); });
}

DEVICE Extent team_extent(Ends ends, const Walk& walk) {
    return extent_of(across_team(ends, walk, [](Ends a, Ends b) { return merged(a, b); }));
}
