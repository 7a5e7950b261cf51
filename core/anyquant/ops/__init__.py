"""The calls on arrays and quantized tensors."""
