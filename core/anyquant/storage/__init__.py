"""Reads and writes safetensors files, and lays out quantized tensors within them."""
