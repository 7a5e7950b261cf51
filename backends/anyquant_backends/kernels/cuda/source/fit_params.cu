// Computes params from ranges, for blocks that one launch cannot both measure and encode.
#include "fitting.cuh"

KERNEL fit_params(
    const float* low, const float* high, i64 blocks, const Fit fit, const Element element,
    const Table table
) {
    share_table(table, element);
    for (i64 block = thread_index(); block < blocks; block += thread_count()) {
        fit_block({low[block], high[block]}, fit, element, block, true);
    }
}
