"""Converts a model's tokenizer files to GGUF metadata."""
