// Range, params and codes in one launch. A team reads its block twice, the second time from cache.
#include "casting.cuh"
#include "fitting.cuh"
#include "teams.cuh"

KERNEL minmax(
    const void* x, const Walk walk, const Fit fit, const Cast cast, const Table table, bool* finite
) {
    share_table(table, cast.element);
    Unwatched watcher;
    each_task(walk, [&](const Task& task) {
        Extent range = extent_of(x, walk, task, finite);
        OneBlock block = {
            fit_block(range.low, range.high, fit, cast.element, task.block, task.leads)
        };
        each_item<1>(x, walk, task, [&](const Values& values, i64 position, int count) {
            cast_pack(values, position, count, block, cast, watcher);
        });
    });
}
