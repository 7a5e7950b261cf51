// Unpacks codes into one or two bytes each. `sign_bit` is 0 unless they are signed.
#include "codes.cuh"

KERNEL unpack(const void* data, i64 total, i64 bits, i64 sign_bit, void* fields) {
    i64 step = thread_count() * PACK;
    for (i64 position = thread_index() * PACK; position < total; position += step) {
        int count = least<i64>(total - position, PACK);
        Codes codes = split(load_codes(data, position / PACK, count, bits), bits);
        EACH_OF_PACK(i) codes.at[i] = (codes.at[i] ^ (u32)sign_bit) - (u32)sign_bit;
        store_codes(fields, position / PACK, count, bits <= 8 ? 8 : 16, codes);
    }
}
