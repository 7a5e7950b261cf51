"""Data and comparisons that several test files use."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import anyquant as aq

ML_DTYPES = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "fp8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "fp8_e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "fp6_e2m3": ml_dtypes.float6_e2m3fn,
    "fp6_e3m2": ml_dtypes.float6_e3m2fn,
    "fp4_e2m1": ml_dtypes.float4_e2m1fn,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
}
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (*range(2, 9), 16)]
MINIFLOATS = [name for name in ML_DTYPES if name not in ("fp16", "bf16")]
FLOAT32_MAX = float(np.finfo(np.float32).max)

# name: bits per value, for 512 values
PRESETS = {
    "mxfp8": 8.25,
    "mxfp8_e5m2": 8.25,
    "mxfp6": 6.25,
    "mxfp6_e3m2": 6.25,
    "mxfp4": 4.25,
    "mxint8": 8.25,
    "nvfp4": 4.5 + 32 / 512,
    "nf4": 4.5,
    "nf4_dq": 4.125 + 32 / 512,
}

TABLE = aq.Codebook((-1, -0.5, -0.2, 0, 0.1, 0.3, 0.6, 1))
# Every feature of the data model that no built-in name reaches.
UNNAMED_SCHEMES = [
    aq.Scheme(TABLE, (16,)),
    aq.Scheme("fp4", (16,), scale_dtype=aq.get_scheme("fp8_e4m3")),
    aq.Scheme(TABLE, (8,), scale_dtype=aq.get_scheme("uint8-g4")),
    aq.Scheme("uint4", (16,), scale_dtype="fp16", offset_dtype="fp16"),
    aq.Scheme(
        "uint4",
        (8,),
        scale_dtype=aq.Scheme("uint6", (4,), zero_point=0, scale_dtype="fp16"),
        offset_dtype=aq.Scheme("int7", (4,), scale_dtype="fp16"),
    ),
    aq.Scheme("uint8", axis=0, zero_point=128),
    aq.Scheme(aq.Int(11), (4, None)),
    aq.Scheme(aq.Float(3, 1, 3), (None,)),
]


def weights(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_t(5, shape)).astype(dtype)


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_array(rng, dtype):
    shape = tuple(pick(rng, [1, 2, 3, 7, 16, 33, 64]) for _ in range(rng.integers(1, 4)))
    shape = (*shape[:-1], shape[-1] * pick(rng, [1, 1, 5]))
    limit = float(min(ml_dtypes.finfo(dtype).max, np.finfo(np.float32).max))
    x = rng.standard_t(3, shape) * pick(rng, [1, 1, 1e-3, 100, 1e-38, 1e-6, limit / 4])
    x = pick(rng, [x, x, np.abs(x), -np.abs(x), np.round(x), x * (rng.random(shape) < 0.1)])
    x = np.clip(x, -limit, limit).astype(dtype)
    layouts = [x, x, x.T, x[..., ::-1], x[::2], np.broadcast_to(x[:1], x.shape)]
    return pick(rng, layouts)


def assert_same_bits(actual, expected):
    """Stricter than equality: the same dtype, shape, NaNs and signs of zero."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def assert_same_tensor(actual, expected):
    actual, expected = actual.to("numpy"), expected.to("numpy")
    assert (actual.scheme, actual.shape, actual.dtype) == (
        expected.scheme,
        expected.shape,
        expected.dtype,
    )
    assert actual.parts.keys() == expected.parts.keys()
    for name, part in expected.parts.items():
        same = assert_same_tensor if isinstance(part, aq.QuantizedTensor) else assert_same_bits
        same(actual.parts[name], part)
    assert_same_bits(actual.data, expected.data)


def model_tensors(width=64, dtype=ml_dtypes.bfloat16):
    shapes = {"model.embed_tokens": (50, width), "model.norm": (width,), "lm_head": (50, width)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.self_attn.{name}_proj": (width, width) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.gate": (4, width), f"{layer}.mlp.down_proj": (width, 2 * width)}
    return {
        f"{name}.weight": weights(shape, dtype, i) for i, (name, shape) in enumerate(shapes.items())
    }


def write_model(folder, tensors=None, **config):
    folder.mkdir()
    save_file(model_tensors() if tensors is None else tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"tie_word_embeddings": False, **config}))
    (folder / "tokenizer.json").write_text('{"vocabulary": "é"}', encoding="utf-8")
    return folder


def write_sharded_model(folder):
    tensors, places = model_tensors(), {}
    (write_model(folder) / "model.safetensors").unlink()
    for number, names in enumerate([sorted(tensors)[:7], sorted(tensors)[7:]], 1):
        shard = f"model-{number:05}-of-00002.safetensors"
        save_file({name: tensors[name] for name in names}, folder / shard)
        places |= dict.fromkeys(names, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def contents(path):
    """The bytes of a file, or of each file in a folder."""
    return path.read_bytes() if path.is_file() else {p.name: p.read_bytes() for p in path.iterdir()}
