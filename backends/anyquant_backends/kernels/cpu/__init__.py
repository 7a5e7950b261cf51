"""Numba kernels over NumPy views of CPU memory."""
