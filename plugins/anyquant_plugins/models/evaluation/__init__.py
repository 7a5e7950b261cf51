"""Measures quantization error in a model's weights and in its predictions."""
