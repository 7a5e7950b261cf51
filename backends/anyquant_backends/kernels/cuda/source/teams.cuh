// Visits a tensor block by block. A team of threads takes a task, which is a block or a share of
// a long block.
#pragma once
#include "ranges.cuh"

// A block is `lines` stretches of `width` adjacent values, cut into items of `walk.unit` values.
struct Task {
    i64 block, share, start, width, lines;
    i64 item, stop;  // this thread's first item, and the end of the team's
    bool leads;      // true in one thread of the team
};

DEVICE Task task_of(i64 index, const Walk& walk) {
    Task task = {};
    if (index >= walk.tasks) return task;
    const Layout& layout = walk.layout;
    // Neighbouring teams take neighbouring blocks, so that narrow ones are read together.
    if (walk.tasks > walk.blocks.value) task.share = quotient(index, walk.blocks);
    task.block = index - task.share * walk.blocks.value;
    i64 run = task.block;
    task.lines = walk.lines;
    if (layout.columns.value < layout.count) {
        i64 band = quotient(task.block, walk.band_blocks), batch = quotient(band, walk.bands);
        i64 row = (band - batch * walk.bands.value) * layout.height.value;
        run -= band * layout.band_blocks;
        task.start = (batch * layout.rows.value + row) * layout.columns.value;
        if (layout.height.value > 1) task.lines = least(task.lines, layout.rows.value - row);
    }
    i64 column = run * layout.width.value, first = task.share * walk.share_items;
    u32 lane = threadIdx.x & (walk.team - 1);
    task.start += column;
    task.width = least(layout.width.value, layout.columns.value - column);
    task.item = first + lane;
    task.stop = least(first + walk.share_items, task.lines * walk.line_items.value);
    task.leads = lane == 0;
    return task;
}

// Every thread calls `work` equally often, with an empty task if need be, so it may use barriers.
template <class Work> DEVICE void each_task(const Walk& walk, Work work) {
    i64 teams = THREADS >> walk.team_shift;
    for (i64 first = blockIdx.x * teams; first < walk.tasks; first += gridDim.x * teams) {
        work(task_of(first + (threadIdx.x >> walk.team_shift), walk));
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
