"""Measuring what quantization has cost: in the weights, and in a model's predictions."""
