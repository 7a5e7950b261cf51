"""Kernels that more than one backend can use."""
