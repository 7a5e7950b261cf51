// Encodes for delayed scaling, and tallies each block's amax, overflows and underflows.
#include "casting.cuh"
#include "teams.cuh"

struct Counter {
    u32 amax, overflows, underflows;

    DEVICE void see(float x, float level, bool overflowed) {
        amax = most(amax, bits_of(x) & ~SIGN);
        overflows += overflowed;
        underflows += level == 0 && x != 0 && is_finite(x);
    }

    DEVICE bool wants_codes(const Cast& cast) const { return cast.out != nullptr; }
};

// The totals must start as zeros. If `cast.out` is null, no codes are written.
KERNEL tally(
    const void* x, const Walk walk, const BlockParams params, Cast cast, const Table table,
    u32* amax, u64* overflows, u64* underflows
) {
    specialize(cast.element);
    share_table(table, cast.element);
    each_task(walk, [&](const Task& task) {
        Counter counter = {};
        OneBlock block = {scaling_of(params, task.block)};
        Divider divider = divider_of(block.scaling, cast);
        each_item<2>(x, walk, task, [&](const Stored& stored, i64 position, int count) {
            Values values = widen(stored);
            if (count == PACK && all_within(values, divider.limit)) {
                cast_fast(values, position >> 3, divider, cast, counter);
            } else {
                cast_pack(stored, position, count, block, cast, counter);
            }
        });
        float peak = team_max(from_bits(least(counter.amax, EXPONENT)), walk);
        u32 over = team_sum(counter.overflows, walk), under = team_sum(counter.underflows, walk);
        if (!task.leads) return;
        atomicMax(amax + task.block, bits_of(peak));
        if (over) atomicAdd(overflows + task.block, (u64)over);
        if (under) atomicAdd(underflows + task.block, (u64)under);
    });
}
