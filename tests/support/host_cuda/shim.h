// As much of CUDA as the kernels use, so that g++ can compile their source for the host.
#include <stddef.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // thread blocks run one after another

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim;
struct alignas(16) uint4 { unsigned x, y, z, w; };

void __syncthreads();
unsigned exchange_in_warp(unsigned value, unsigned distance);

inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline void __syncwarp() { exchange_in_warp(0, 0); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (low | (unsigned long long)high << 32) >> (shift & 31);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = low | (unsigned long long)high << 32;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}

template <class Half> unsigned max_of_halves(unsigned a, unsigned b) {
    unsigned low = (Half)a > (Half)b ? a : b, high = (Half)(a >> 16) > (Half)(b >> 16) ? a : b;
    return (low & 0xFFFF) | (high & 0xFFFF0000);
}

inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

#define __vmaxu2 max_of_halves<unsigned short>
#define __vmaxs2 max_of_halves<short>
#define fused __builtin_fmaf
#define fabsf __builtin_fabsf
#define fminf __builtin_fminf
#define fmaxf __builtin_fmaxf
#define rintf __builtin_rintf
#define floorf __builtin_floorf
#define ceilf __builtin_ceilf
#define truncf __builtin_truncf

// As on the device, a converted NaN loses its sign.
inline float half_to_float(unsigned short bits) {
    float value = __builtin_bit_cast(_Float16, bits);
    return value != value ? __uint_as_float(0x7FFFFFFF) : value;
}

inline unsigned short float_to_half(float value) {
    return value != value ? 0x7FFF : __builtin_bit_cast(unsigned short, (_Float16)value);
}

template <class T> T __shfl_xor_sync(unsigned, T value, unsigned distance) {
    return __builtin_bit_cast(T, exchange_in_warp(__builtin_bit_cast(unsigned, value), distance));
}

// Threads switch only at barriers and shuffles, so plain updates are atomic.
template <class T> T atomicAdd(T* place, T value) { return (*place += value) - value; }

template <class T> T atomicMax(T* place, T value) {
    T old = *place;
    *place = value > old ? value : old;
    return old;
}

template <class T> T atomicCAS(T* place, T expected, T value) {
    T old = *place;
    *place = old == expected ? value : old;
    return old;
}

struct Argument {
    const char* bytes;
    size_t size;
};

template <class T> T read_argument(const Argument& argument) {
    T value;
    memcpy(&value, argument.bytes, sizeof value);
    return value;
}

// Calls a kernel with arguments given as bytes; false if their number or a size is wrong.
template <class... Parameters>
bool call_with(void (*kernel)(Parameters...), const Argument* arguments, size_t count) {
    size_t checked = 0;
    if (count != sizeof...(Parameters)) return false;
    if (!((arguments[checked++].size == sizeof(Parameters)) && ...)) return false;
    struct Caller {  // braces evaluate in order
        Caller(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
    };
    Caller{kernel, read_argument<Parameters>(*arguments++)...};
    return true;
}
