"""Numba kernels for the reference steps in the parent package."""
