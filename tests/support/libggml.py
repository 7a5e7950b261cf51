"""ggml's own encoder, from the llama.cpp installation that LLAMA_CPP_PREFIX names."""

import ctypes
import os
from functools import cache
from pathlib import Path

import gguf
import numpy as np

VARIABLE = "LLAMA_CPP_PREFIX"


def gguf_type(name):
    return gguf.GGMLQuantizationType[name.upper()]


@cache
def _quantize_chunk():
    prefix = Path(os.environ[VARIABLE])
    found = sorted(prefix.glob("lib*/libggml-base.so")) + sorted(prefix.glob("lib/*-base.dylib"))
    if not found:
        raise FileNotFoundError(f"{VARIABLE} is {prefix}, which has no lib/libggml-base.so")
    function = ctypes.CDLL(str(found[0])).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    function.restype = ctypes.c_size_t
    return function


def quantize(x, name, importance=None):
    """GGUF's bytes for a matrix, on one thread."""
    x, kind = np.ascontiguousarray(x, np.float32), gguf_type(name)
    data = np.empty(gguf.quant_shape_to_byte_shape(x.shape, kind), np.uint8)
    weights = None if importance is None else np.ascontiguousarray(importance, np.float32)
    address = None if weights is None else weights.ctypes.data
    written = _quantize_chunk()(kind, x.ctypes.data, data.ctypes.data, 0, *x.shape, address)
    assert written == data.size
    return data
