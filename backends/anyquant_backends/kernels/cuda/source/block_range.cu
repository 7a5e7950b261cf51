// Finds each block's range. If several teams share a block, `low` and `high` must start as zeros.
#include "teams.cuh"

KERNEL block_range(const void* x, const Walk walk, float* low, float* high, bool* finite) {
    each_task(walk, [&](const Task& task) {
        Ends ends = ends_of({});
        bool clean = true;
        each_item<4>(x, walk, task, [&](const Stored& stored, i64, int) {
            ends = merged(ends, finite_ends_of(stored, clean));
        });
        if (!clean) *finite = false;
        Extent range = team_extent(ends, walk);
        if (!task.leads) return;
        if (walk.tasks == walk.blocks.value) {
            low[task.block] = range.low;
            high[task.block] = range.high;
        } else {  // For floats of one sign, a larger magnitude is a larger unsigned integer.
            atomicMax((u32*)low + task.block, bits_of(range.low));
            atomicMax((u32*)high + task.block, bits_of(range.high));
        }
    });
}
