// Multiplies `count` rows of values, at most PACKS, by the transpose of a packed matrix.
// A warp takes ROWS rows of the matrix. A lane takes RUN packs of one block at a time.
#include "levels.cuh"

constexpr int ROWS = 4;

struct Run { uint4 packs[RUN]; };

DEVICE Run load_run(const void* data, u32 first, int bits) {
    Run run;
    if (BITS * RUN < 16) {
        UNROLLED(i, RUN) run.packs[i] = load_codes(data, first + i, PACK, bits);
        return run;
    }
    UNROLLED(i, BITS * RUN / 16) {
        uint4 vector = ((const uint4*)data)[first / RUN * (BITS * RUN / 16) + i];
        const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
        UNROLLED(j, BITS == 4 ? 4 : 2) {
            run.packs[(BITS == 4 ? j : 2 * i + j) % RUN] = BITS == 4
                ? make_uint4(words[j], 0, 0, 0)
                : make_uint4(words[2 * j % 4], words[(2 * j + 1) % 4], 0, 0);
        }
    }
    return run;
}

// Scales and offsets are read in the dtype that they are stored in.
DEVICE float stored_at(const void* part, u32 block, u32 dtype) {
    if (dtype == FLOAT32) return ((const float*)part)[block];
    u32 bits = ((const u16*)part)[block];
    return dtype == BFLOAT16 ? from_bits(bits << 16) : half_to_float(bits);
}

DEVICE Values levels_of(uint4 bytes, const Element& element) {
    Codes codes = split(bytes, element.bits);
    Values levels;
    if (!finite_levels(codes, element, levels) && FAMILY == FLOATING) {
        EACH_OF_PACK(i) levels.at[i] = level_of(codes.at[i], element);
    }
    return levels;
}

KERNEL multiply(
    const void* x, const i64 count, const void* data, const i64 rows, const i64 row_packs,
    const Layout layout, const void* scales, const float* zeros, const void* offsets,
    const i64 stored, Element element, const Table table, void* out
) {
    specialize(element);
    share_table(table, element);
    const u32 lane = threadIdx.x % 32, packs = row_packs;
    for (i64 top = thread_index() / 32 * ROWS; top < rows; top += thread_count() / 32 * ROWS) {
        float sums[ROWS][PACKS] = {};
#pragma unroll 1
        for (u32 column = lane * RUN; column < packs; column += 32 * RUN) {
            Run runs[ROWS];
            float scale[ROWS], shift[ROWS], dots[ROWS][PACKS] = {}, totals[PACKS] = {};
            UNROLLED(row, ROWS) {
                u32 first = least<u32>(top + row, rows - 1) * packs + column;
                u32 block = block_of(first, layout);
                runs[row] = load_run(data, first, element.bits);
                scale[row] = scales ? stored_at(scales, block, stored) : 1;
                shift[row] = offsets ? stored_at(offsets, block, stored) : 0;
                if (zeros) shift[row] -= zeros[block] * scale[row];
            }
            UNROLLED(pack, RUN) {
                Values levels[ROWS];
                UNROLLED(row, ROWS) levels[row] = levels_of(runs[row].packs[pack], element);
                UNROLLED(input, PACKS) {
                    u32 place = least<u32>(input, count - 1) * packs + column + pack;
                    Values values = widen(load_pack(x, place));
                    EACH_OF_PACK(i) {
                        if (SHIFTED) totals[input] += values.at[i];
                        UNROLLED(row, ROWS) {
                            float& dot = dots[row][input];
                            dot = fused(levels[row].at[i], values.at[i], dot);
                        }
                    }
                }
            }
            UNROLLED(row, ROWS) UNROLLED(input, PACKS) {
                float& sum = sums[row][input];
                sum = fused(dots[row][input], scale[row], sum);
                if (SHIFTED) sum = fused(totals[input], shift[row], sum);
            }
        }
        UNROLLED(row, ROWS) UNROLLED(input, PACKS) {
            Values sum = {sums[row][input]};
            UNROLLED(step, 5) sum.at[0] += __shfl_xor_sync(ALL_LANES, sum.at[0], 1 << step);
            bool is_inside = top + row < rows && input < count;
            if (lane == 0 && is_inside) store_values(out, input * rows + top + row, 1, sum);
        }
    }
}
