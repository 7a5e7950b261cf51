// Bit casts, index arithmetic and the instructions that need inline PTX.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define EACH_OF_PACK(i) UNROLLED(i, PACK)

constexpr u32 SIGN = 0x80000000u;
constexpr u32 EXPONENT = 0x7F800000u;
constexpr float FLOAT32_MAX = 3.402823466e+38f;
constexpr u32 ALL_LANES = 0xFFFFFFFFu;

struct Extent { float low, high; };

DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE float infinity() { return from_bits(EXPONENT); }
DEVICE float quiet_nan() { return from_bits(0x7FC00000u); }
DEVICE bool is_finite(float value) { return fabsf(value) < infinity(); }
DEVICE float clamp(float value, float low, float high) { return fminf(fmaxf(value, low), high); }
DEVICE float with_sign(float value, u32 sign) {
    return from_bits((bits_of(value) & ~SIGN) | (sign & SIGN));
}
template <class T> DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T most(T a, T b) { return a > b ? a : b; }

// The reciprocal is rounded down, so the estimate is right or one too small.
DEVICE i64 quotient(i64 number, const Divisor& divisor) {
    i64 estimate = __umul64hi(number, divisor.reciprocal);
    return estimate + (number - estimate * divisor.value >= divisor.value);
}

// The number and the divisor must be under 2^31.
DEVICE u32 quotient(u32 number, const Divisor& divisor) {
    return (__umulhi(number, divisor.multiplier) + number) >> divisor.shift;
}

DEVICE i64 thread_index() { return (i64)blockIdx.x * THREADS + threadIdx.x; }
DEVICE i64 thread_count() { return (i64)gridDim.x * THREADS; }

#ifdef __CUDA_ARCH__
DEVICE float half_to_float(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE u16 float_to_half(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

// Computes a * b + c with one rounding. The tests reject any fused operation without this PTX comment.
DEVICE float fused(float a, float b, float c) {
    float result;
    asm("fma.rn.f32 %0, %1, %2, %3; // intended" : "=f"(result) : "f"(a), "f"(b), "f"(c));
    return result;
}
#endif
