"""Other libraries' ways to each operation: ``build(x, threads)`` returns the call to time."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np


def int8_row(torch, x):
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x / scale).round().clamp(-128, 127).to(torch.int8), scale


def fp8(torch, x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


def fp8_row(torch, x):
    scale = x.abs().amax(1, keepdim=True) / 448
    return fp8(torch, x, scale), scale


def fp8_tiles(torch, x):
    tiles = x.reshape(len(x) // 128, 128, -1, 128)
    scale = tiles.abs().amax((1, 3), keepdim=True) / 448
    return fp8(torch, tiles, scale).reshape(x.shape), scale


def fp8_delayed(torch, x):
    """Without the counts of overflows and underflows, which ours includes."""
    return fp8(torch, x, x[0, 0].abs()), x.abs().amax()


def int4_groups(torch, x):
    groups = x.reshape(-1, 128)
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scale = (high - low) / 15
    zero_point = (-low / scale).round()
    codes = ((groups / scale).round() + zero_point).clamp(0, 15).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, scale, zero_point


def torchao_mx(element, torch, x):
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    return to_mx(x, getattr(torch, element), 32)


def torchao_nvfp4(torch, x):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    return nvfp4_quantize(x, 16, x.abs().amax() / 2688)


def bitsandbytes_nf4(torch, x):
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(x, blocksize=64, quant_type="nf4")


def eager(function, x, threads):
    import torch

    torch.set_num_threads(threads)
    call = partial(function, torch, torch.from_numpy(x))
    function(torch, torch.from_numpy(x[:128]))  # so that a missing library shows now
    return call


def compiled(function, x, threads):
    call = eager(function, x, threads)
    torch, tensor = call.args
    return partial(torch.compile(partial(function, torch), dynamic=False), tensor)


def onnxruntime_uint8(x, threads):
    import onnxruntime
    from onnx import parser

    model = parser.parse_model("""<ir_version: 9, opset_import: ["": 19]>
        g (float[M, N] x) => (uint8[M, N] y, float s, uint8 z)
        { y, s, z = DynamicQuantizeLinear(x) }
    """)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return partial(
        onnxruntime.InferenceSession(model.SerializeToString(), options).run, None, {"x": x}
    )


def ggml(name, x, threads, importance=None):
    if "LLAMA_CPP_PREFIX" not in os.environ:
        raise ImportError("LLAMA_CPP_PREFIX names no llama.cpp")
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
    from libggml import quantize

    pool = ThreadPoolExecutor(threads)
    encode = partial(quantize, name=name, importance=importance)
    return lambda: list(pool.map(encode, np.array_split(x, threads)))


PEERS = {
    "int8-row": {"torch.compile": partial(compiled, int8_row)},
    "uint8": {"ONNX Runtime": onnxruntime_uint8},
    "fp8_e4m3-row": {"torch.compile": partial(compiled, fp8_row)},
    "fp8_e4m3-128x128": {"torch.compile": partial(compiled, fp8_tiles)},
    "delayed cast": {"torch.compile": partial(compiled, fp8_delayed)},
    "int4-asym-g128": {"torch.compile": partial(compiled, int4_groups)},
    **{
        name: {"ggml": partial(ggml, name)}
        for name in ("q8_0", "q4_0", "q4_k", "q6_k", "q2_k", "q3_k", "iq4_xs")
    },
    "mxfp4": {
        "ggml": partial(ggml, "mxfp4"),
        "torchao": partial(eager, partial(torchao_mx, "float4_e2m1fn_x2")),
    },
    "mxfp8": {"torchao": partial(eager, partial(torchao_mx, "float8_e4m3fn"))},
    "nf4": {"bitsandbytes": partial(eager, bitsandbytes_nf4)},
    "nvfp4": {"torchao, compiled": partial(compiled, torchao_nvfp4)},
}
