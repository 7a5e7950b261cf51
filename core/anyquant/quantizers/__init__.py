"""The five ready-made quantizers: thin layers over schemes, observers and ``quantize``."""
