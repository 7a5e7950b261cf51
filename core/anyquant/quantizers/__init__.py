"""The five ready-made quantizers, which are thin wrappers of observers and ``quantize``."""
