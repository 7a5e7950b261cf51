// Multiplies a few rows of values by the transpose of a packed matrix, whose packs are all whole.
// A warp takes ROWS rows of the matrix, and the `count` rows of values, which are at most PACKS.
#include "levels.cuh"

constexpr int ROWS = 2;

DEVICE Values centred_levels(uint4 bytes, float zero, bool has_zero, const Element& element) {
    Codes codes = split(bytes, element.bits);
    Values levels;
    if (!finite_levels(codes, element, levels) && FAMILY == FLOATING) {
        EACH_OF_PACK(i) levels.at[i] = level_of(codes.at[i], element);
    }
    if (has_zero) {
        EACH_OF_PACK(i) levels.at[i] -= zero;
    }
    return levels;
}

KERNEL multiply(
    const void* x, const i64 count, const void* data, const i64 rows, const i64 row_packs,
    const Layout layout, const BlockParams params, Element element, const Table table, void* out
) {
    specialize(element);
    share_table(table, element);
    const u32 lane = threadIdx.x % 32, packs = row_packs;
    for (i64 top = thread_index() / 32 * ROWS; top < rows; top += thread_count() / 32 * ROWS) {
        float sums[ROWS][PACKS] = {};
#pragma unroll 1
        for (u32 first = lane; first < packs; first += 32 * BATCH) {
            uint4 bytes[BATCH][ROWS];
            Scaling scalings[BATCH][ROWS];
            UNROLLED(turn, BATCH) UNROLLED(row, ROWS) {
                u32 pack = least(first + 32 * turn, packs - 1);
                pack += least<u32>(top + row, rows - 1) * packs;
                bytes[turn][row] = load_codes(data, pack, PACK, element.bits);
                scalings[turn][row] = scaling_of(params, block_of(pack, layout));
            }
            UNROLLED(turn, BATCH) {
                if (first + 32 * turn >= packs) break;
                Values levels[ROWS];
                UNROLLED(row, ROWS) {
                    float zero = scalings[turn][row].zero;
                    levels[row] = centred_levels(bytes[turn][row], zero, params.zero, element);
                }
                UNROLLED(input, PACKS) {
                    u32 pack = least<u32>(input, count - 1) * packs + first + 32 * turn;
                    Values values = widen(load_pack(x, pack));
                    UNROLLED(row, ROWS) {
                        float sum = 0;
                        EACH_OF_PACK(i) sum = fused(levels[row].at[i], values.at[i], sum);
                        sums[row][input] = fused(sum, scalings[turn][row].scale, sums[row][input]);
                    }
                }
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
