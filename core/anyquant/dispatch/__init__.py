"""Which backend holds an array, and which kernels serve a call."""
