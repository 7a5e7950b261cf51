"""Targets for the readers of other tools' checkpoints."""

import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.cli.summaries import contents
from other_tools import CASES, STORED, stored_arrays
from samples import weights, write_model

WORDS = [
    "gptq",
    "gptq_v2",
    "gptq_p",
    "awq",
    "gemm",
    "modelopt",
    "NVFP4",
    "mxfp4",
    "affine",
    "nvfp4",
]
WORDS += ["bitsandbytes", "bits", "dynamic", "sym", "mode", "float16", "gpt_oss", "qwen3_5", "gpt2"]
DTYPES = ["int8", "uint8", "int32", "uint32", "int64", "float16", "float32", "bool"]
STATE = {"blocksize": 64, "shape": [4, 96], "dtype": "float16"}
STATE |= {"nested_blocksize": 256, "nested_offset": 0.5}
STATE_NAME = "a.weight.quant_state.bitsandbytes__nf4"


@cache
def folders():
    """The config and the arrays of a small checkpoint in each format."""
    made = {
        case: (
            json.loads((STORED / case / "config.json").read_text()),
            stored_arrays(STORED / case),
        )
        for case in CASES
    }
    experts = {f"x.experts.{at}.up_proj.weight": weights((2, 64)) for at in range(2)}
    for scheme in ("int3-g32", "mxfp4"):
        with tempfile.TemporaryDirectory() as name:
            source = write_model(
                Path(name, "m"), experts | {"a.weight": weights((2, 64))}, model_type="olmoe"
            )
            aq.quantize_checkpoint(source, out := Path(name, "q"), scheme, format="mlx")
            made[scheme] = json.loads((out / "config.json").read_text()), stored_arrays(out)
    nibbles = {"a.weight": np.zeros((192, 1), "u1"), "a.weight.absmax": np.ones(6, "u1")}
    nibbles |= {"a.weight.quant_map": np.linspace(-1, 1, 16, dtype="f4")}
    nibbles |= {"a.weight.nested_quant_map": np.ones(256, "f4")}
    nibbles |= {"a.weight.nested_absmax": np.ones(1, "f4"), STATE_NAME: None}
    nibbles |= {"b.weight": np.ones((2, 8), "i1"), "b.SCB": np.ones(2, "f4")}
    blocks = {"x_blocks": np.zeros((2, 4, 2, 16), "u1"), "x_scales": np.ones((2, 4, 2), "u1")}
    for method, arrays in [("bitsandbytes", nibbles), ("mxfp4", blocks)]:
        made[f"by {method}"] = {"quantization_config": {"quant_method": method}}, arrays
    return made


def changed_array(choose, x):
    filled = np.full(x.shape, choose.pick([0, 1, 255]), "u1").astype(choose.pick(DTYPES))
    lost = np.full(x.nbytes, 255, "u1").view(x.dtype).reshape(x.shape)
    flat = x.reshape(-1)
    return choose.pick(
        [x[None], flat, flat[:0], flat[:1].reshape(()), x.T, np.atleast_1d(x)[1:], filled, lost]
    )


def other_tool(choose, folder):
    config, arrays = folders()[choose.pick(sorted(folders()))]
    arrays, config = dict(arrays), dict(config)
    if STATE_NAME in arrays:
        arrays[STATE_NAME] = np.frombuffer(choose.encoded(STATE, WORDS) or b" ", "u1")
    for _ in range(choose.pick([0, 0, 1, 2])):
        name = choose.pick(sorted(arrays))
        arrays[name] = changed_array(choose, arrays[name])
        if choose.rarely():
            del arrays[name]
    for key in sorted(config.keys() & {"quantization", "quantization_config"}):
        config[key] = choose.changed(config[key], WORDS)
    config = choose.changed(config, WORDS) if choose.rarely() else config
    (folder / "config.json").write_text(json.dumps(config))
    aq.save(folder / "model.safetensors", arrays)
    checkpoint = open_checkpoint(folder)
    json.dumps(contents(checkpoint))
    for name, info in checkpoint.tensors.items():
        value = checkpoint.read(name)
        assert (value.dequantize() if info.scheme else value).shape == info.shape
