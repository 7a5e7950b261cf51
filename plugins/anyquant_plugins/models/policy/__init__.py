"""Layers, recipes, and the quantization policy that checkpoints and models in memory share."""
