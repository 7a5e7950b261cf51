// Each block's range. Where blocks are shared out, `low` and `high` start as zeros.
#include "teams.cuh"

KERNEL block_range(const void* x, const Walk walk, float* low, float* high, bool* finite) {
    each_task(walk, [&](const Task& task) {
        Extent range = extent_of(x, walk, task, finite);
        if (!task.leads) return;
        if (walk.tasks == walk.blocks.value) {
            low[task.block] = range.low;
            high[task.block] = range.high;
        } else {  // on either side of zero, the bits grow with the magnitude
            atomicMax((u32*)low + task.block, bits_of(range.low));
            atomicMax((u32*)high + task.block, bits_of(range.high));
        }
    });
}
