// Converts float64 to float32 as the definition does. CuPy's own cast would flush subnormals.
#include "basics.cuh"

KERNEL from_float64(const double* x, i64 total, float* out) {
    for (i64 i = thread_index(); i < total; i += thread_count()) {
        double value = x[i];
        float narrowed = value > FLOAT32_MAX || value < -FLOAT32_MAX ? infinity() : (float)value;
        out[i] = with_sign(narrowed, (u64)__double_as_longlong(value) >> 32);
    }
}
