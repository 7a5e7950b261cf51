"""Tells a broken output from one that is only quantized, for ``anyquant verify``."""
