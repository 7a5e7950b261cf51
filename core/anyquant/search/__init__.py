"""Exhaustive search among the rows of a quantized matrix."""
