"""Numba kernels that work on NumPy views of CPU memory."""
