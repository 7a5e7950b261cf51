// Converts float32 to float64. CuPy's own cast would flush subnormals.
#include "basics.cuh"

KERNEL to_float64(const float* x, i64 total, double* out) {
    for (i64 i = thread_index(); i < total; i += thread_count()) out[i] = x[i];
}
