// Visits a tensor pack by pack, for kernels whose params are given.
#pragma once
#include "elements.cuh"

// Tracks the params of consecutive values, starting at a position.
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

// Returns the block of a pack whose index is below `layout.whole_packs`.
DEVICE u32 block_of(u32 pack, const Layout& layout) {
    if (layout.columns.value == layout.count) return quotient(pack, layout.run_packs);
    u32 row = quotient(pack, layout.row_packs), batch = quotient(row, layout.rows);
    u32 band = quotient(row - batch * (u32)layout.rows.value, layout.height);
    u32 run = quotient(pack - row * (u32)layout.row_packs.value, layout.run_packs);
    return batch * (u32)layout.batch_blocks + band * (u32)layout.band_blocks + run;
}

// A thread loads BATCH packs and their params before it uses any, and offers each to
// fast(fetched, pack, scaling). If that returns false, or the pack is short or spans blocks, the
// pack goes to general(position, count). The tensor is visited from its end, which the kernel
// before this one has probably left in the L2 cache.
template <class Fetch, class Fast, class General>
DEVICE void each_pack(
    const Layout& layout, const BlockParams& params, Fetch fetch, Fast fast, General general
) {
    i64 last_chunk = (u64)(layout.count - 1) / (BATCH * THREADS * PACK);
    for (i64 chunk = last_chunk - blockIdx.x; chunk >= 0; chunk -= gridDim.x) {
        i64 first = chunk * BATCH * THREADS + threadIdx.x;
        u32 pending = (1u << BATCH) - 1;
        if (first < layout.whole_packs) {
            u32 last = layout.whole_packs - 1;
            decltype(fetch(0)) fetched[BATCH];
            Scaling scalings[BATCH];
            UNROLLED(i, BATCH) fetched[i] = fetch(least((u32)first + i * THREADS, last));
            UNROLLED(i, BATCH) {
                u32 block = block_of(least((u32)first + i * THREADS, last), layout);
                scalings[i] = scaling_of(params, block);
            }
            UNROLLED(i, BATCH) {
                u32 pack = (u32)first + i * THREADS;
                if (pack <= last && fast(fetched[i], pack, scalings[i])) pending &= ~(1u << i);
            }
        }
#pragma unroll 1
        for (i64 position = first * PACK; pending; pending >>= 1, position += THREADS * PACK) {
            if (pending & 1 && position < layout.count) {
                general(position, (int)least<i64>(layout.count - position, PACK));
            }
        }
    }
}
