"""Reads block-FP8 checkpoints, whose scales are named ``weight_scale_inv``."""
