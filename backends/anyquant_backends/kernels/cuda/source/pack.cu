// Packs int32 codes.
#include "codes.cuh"

KERNEL pack(const u32* fields, i64 total, i64 bits, void* data) {
    i64 step = thread_count() * PACK;
    for (i64 position = thread_index() * PACK; position < total; position += step) {
        int count = least<i64>(total - position, PACK);
        Codes codes;
        EACH_OF_PACK(i) codes.at[i] = i < count ? fields[position + i] : 0;
        store_codes(data, position / PACK, count, bits, codes);
    }
}
