// Counts each block's histogram. The counts must start as zeros.
#include "teams.cuh"

// A histogram is too large for shared memory, but few of its bins are hit often. Shared memory is
// therefore a direct-mapped cache: the first bin that maps to a place keeps it, and any other bin
// is counted in global memory. A place holds the bin's tag in its high bits and a count below.
constexpr u32 PLACES = 8192, COUNT_BITS = 20, COUNT_MASK = (1u << COUNT_BITS) - 1;

KERNEL count_bins(const void* x, const Walk walk, const Bins bins, u64* counts) {
    __shared__ u32 places[PLACES];
    i64 side = (i64)bins.depth << bins.mantissa_bits, share = walk.share_items * walk.unit;
    bool gathered = walk.team == THREADS && share >= 2 * PLACES && share <= COUNT_MASK
        && 2 * side / PLACES < (1u << (32 - COUNT_BITS)) - 1;
    each_task(walk, [&](const Task& task) {
        // A key is the bin's number, followed by the sign as its lowest bit.
        auto add = [&](u32 key, u64 count) {
            atomicAdd(counts + (task.block * 2 + key % 2) * side + key / 2, count);
        };
        if (gathered) {
            for (u32 i = threadIdx.x; i < PLACES; i += THREADS) places[i] = 0;
            __syncthreads();
        }
        each_item<1>(x, walk, task, [&](const Stored& stored, i64, int count) {
            Values values = widen(stored);
            EACH_OF_PACK(i) {
                u32 bits = bits_of(values.at[i]), octave = bits >> 23 & 0xFF;
                if (i >= count || octave == 0xFF) continue;
                if (octave == 0) bits = 0;
                u32 slot = bins.slots ? bins.slots[task.block * bins.slot_stride + octave] : octave;
                u32 fraction = (bits & 0x7FFFFF) >> (23 - bins.mantissa_bits);
                u32 key = (slot << bins.mantissa_bits | fraction) << 1 | bits >> 31;
                u32 *place = places + key % PLACES, tag = key / PLACES + 1;
                u32 held = gathered ? *(volatile u32*)place : 0;
                if (gathered && !held) held = atomicCAS(place, 0u, tag << COUNT_BITS);
                if (gathered && (!held || held >> COUNT_BITS == tag)) atomicAdd(place, 1u);
                else add(key, 1);
            }
        });
        if (gathered) {
            __syncthreads();
            for (u32 i = threadIdx.x; i < PLACES; i += THREADS) {
                u32 held = places[i];
                if (held) add(((held >> COUNT_BITS) - 1) * PLACES + i, held & COUNT_MASK);
            }
        }
    });
}
