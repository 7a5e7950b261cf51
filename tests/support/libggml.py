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
def _library():
    prefix = Path(os.environ[VARIABLE])
    found = sorted(prefix.glob("lib*/libggml-base.so")) + sorted(prefix.glob("lib/*-base.dylib"))
    if not found:
        raise FileNotFoundError(f"{VARIABLE} is {prefix}, which has no lib/libggml-base.so")
    return ctypes.CDLL(str(found[0]))


@cache
def _quantize_chunk():
    function = _library().ggml_quantize_chunk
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


def dequantize(data, name):
    data, kind = np.ascontiguousarray(data), gguf_type(name)
    out = np.empty(gguf.quant_shape_from_byte_shape(data.shape, kind), np.float32)
    symbol = "ggml_bf16_to_fp32_row" if name == "bf16" else f"dequantize_row_{name}"
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (data, out))
    getattr(_library(), symbol.replace("_k", "_K"))(*pointers, ctypes.c_int64(out.size))
    return out
