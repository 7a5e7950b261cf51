// Walking a tensor in memory order, for kernels whose params are given.
#pragma once
#include "elements.cuh"

// The params of the value at a position, and of those that follow it.
struct Cursor {
    const Layout& layout;
    const BlockParams& params;
    i64 block, left_in_run, left_in_row;
    Scaling scaling;

    DEVICE Cursor(const Layout& layout, const BlockParams& params, i64 position)
        : layout(layout), params(params) {
        locate(position);
        scaling = scaling_of(params, block);
    }

    DEVICE void locate(i64 position) {
        i64 column = position;
        block = 0;
        if (layout.columns.value < layout.count) {
            i64 row = quotient(position, layout.columns), batch = quotient(row, layout.rows);
            i64 band = quotient(row - batch * layout.rows.value, layout.height);
            column -= row * layout.columns.value;
            block = batch * layout.batch_blocks + band * layout.band_blocks;
        }
        i64 run = quotient(column, layout.width);
        block += run;
        left_in_run = (run + 1) * layout.width.value - column;
        left_in_row = layout.columns.value - column;
    }

    DEVICE bool uniform(int count) const { return left_in_run >= count && left_in_row >= count; }

    DEVICE void advance(i64 position) {
        if (--left_in_row == 0) {
            locate(position);
        } else if (--left_in_run == 0) {
            ++block;
            left_in_run = layout.width.value;
        } else {
            return;
        }
        scaling = scaling_of(params, block);
    }
};

// Each pack is fetched a turn before it is used, so that memory works while the thread does.
template <class Fetch, class Use> DEVICE void each_pack(i64 total, Fetch fetch, Use use) {
    auto count_at = [&](i64 position) { return (int)least<i64>(total - position, PACK); };
    i64 position = thread_index() * PACK, step = thread_count() * PACK;
    if (position >= total) return;
    auto next = fetch(position, count_at(position));
    for (; position < total; position += step) {
        auto fetched = next;
        if (position + step < total) next = fetch(position + step, count_at(position + step));
        use(fetched, position, count_at(position));
    }
}
