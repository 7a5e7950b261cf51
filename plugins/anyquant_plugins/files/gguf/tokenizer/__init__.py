"""A model's tokenizer files as GGUF's metadata."""
