"""Quantizing and training Flax NNX models."""
