// Walking a tensor block by block. A team of threads takes a task: a block, or a share of one.
#pragma once
#include "values.cuh"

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

// Every thread makes the same number of calls, if need be with an empty task, so `work` may sync.
template <class Work> DEVICE void each_task(const Walk& walk, Work work) {
    i64 teams = THREADS >> walk.team_shift;
    for (i64 first = blockIdx.x * teams; first < walk.tasks; first += gridDim.x * teams) {
        work(task_of(first + (threadIdx.x >> walk.team_shift), walk));
    }
}

// Calls use(values, position, count) for this thread's items, with BATCH loads in flight.
template <int BATCH, class Use>
DEVICE void each_item(const void* x, const Walk& walk, const Task& task, Use use) {
#pragma unroll 1
    for (i64 first = task.item; first < task.stop; first += BATCH * walk.team) {
        Stored stored[BATCH];
        i64 positions[BATCH];
        int counts[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            i64 item = first + i * walk.team;
            i64 line = walk.lines > 1 ? quotient(item, walk.line_items) : 0;
            i64 column = (item - line * walk.line_items.value) * walk.unit;
            bool inside = item < task.stop && column < task.width;
            positions[i] = task.start + line * walk.line_stride + column;
            counts[i] = inside ? least<i64>(task.width - column, walk.unit) : 0;
            if (inside) stored[i] = load(x, positions[i], counts[i]);
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            if (counts[i]) use(widen(stored[i]), positions[i], counts[i]);
        }
    }
}

// Gives every thread its team's result, combined in an order that only the team's size sets.
template <class T, class Combine> DEVICE T across_team(T value, const Walk& walk, Combine combine) {
#pragma unroll 1
    for (u32 distance = least(walk.team, 32u) >> 1; distance; distance >>= 1) {
        value = combine(value, __shfl_xor_sync(0xFFFFFFFFu, value, distance));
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

// The range of a task's finite values, widened to include 0.
struct Extent { float low, high; };

DEVICE Extent extent_of(const void* x, const Walk& walk, const Task& task, bool* finite) {
    float low = 0, high = 0;
    bool clean = true;
    each_item<4>(x, walk, task, [&](const Values& values, i64, int) {
        EACH_OF_PACK(i) {
            bool counted = is_finite(values.at[i]);
            low = counted ? fminf(low, values.at[i]) : low;
            high = counted ? fmaxf(high, values.at[i]) : high;
            clean &= counted;
        }
    });
    if (!clean) *finite = false;
    // Neither end is ever -0.0.
    return {0.0f - team_max(-low, walk), team_max(high, walk) + 0.0f};
}
