"""Reads the models that are released in FP8, NVFP4 or MXFP4."""
