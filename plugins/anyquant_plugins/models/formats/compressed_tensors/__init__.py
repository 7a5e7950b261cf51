"""The compressed-tensors checkpoint format, which transformers and vLLM load."""
