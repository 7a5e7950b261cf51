// Sums each task's squared error under each candidate. No float is added atomically, so every run
// gives the same sums.
#include "elements.cuh"
#include "teams.cuh"

// `importance`, if any, repeats every `period` values. `sums` is (shares, candidates, blocks).
KERNEL squared_errors(
    const void* x, const Walk walk, const BlockParams params, i64 candidates, const Element element,
    const Table table, const float* weights, const float* importance, const Divisor period,
    float* sums
) {
    share_table(table, element);
    each_task(walk, [&](const Task& task) {
        i64 blocks = walk.blocks.value;
        float weight = weights[task.block];
#pragma unroll 1
        for (i64 candidate = 0; candidate < candidates; ++candidate) {
            Scaling scaling = scaling_of(params, candidate * blocks + task.block);
            float sum = 0;
            each_item<1>(x, walk, task, [&](const Stored& stored, i64 position, int count) {
                Values values = widen(stored);
                i64 phase = position - quotient(position, period) * period.value;
                EACH_OF_PACK(i) {
                    bool counted = i < count && is_finite(values.at[i]);
                    float ratio = (counted ? values.at[i] : 0) / scaling.scale;
                    float level = nearest(ratio, scaling.zero, element).level;
                    float restored = finite_value(level, scaling, FLOAT32_MAX);
                    float error = (values.at[i] - restored) * weight;
                    if (counted) sum += error * error * (importance ? importance[phase] : 1);
                    if (++phase == period.value) phase = 0;
                }
            });
            sum = team_sum(sum, walk);
            if (task.leads) sums[(task.share * candidates + candidate) * blocks + task.block] = sum;
        }
    });
}
