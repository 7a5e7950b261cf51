"""Selects the backend that owns an array, and the kernels that handle a call."""
