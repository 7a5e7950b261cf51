"""Writes a quantized model in memory as an ONNX graph, with its own codes and scales."""
