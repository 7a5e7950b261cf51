"""Numba kernels for the definitions in the package above."""
