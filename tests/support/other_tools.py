"""Checkpoints that other tools wrote, and ways to compare and to damage them.

`make.py`, beside the fixtures, made them with GPTQModel 7.7.0 and ModelOpt 0.49.0.
"""

import json
import shutil

import numpy as np

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.source import Source
from paths import FIXTURES

STORED = FIXTURES / "other-tools"
CASES = sorted(path.name for path in STORED.iterdir() if path.is_dir())
UP = "model.layers.0.mlp.up_proj"


def stored_arrays(folder):
    return {name: file.read(name) for name, file in Source("", folder).arrays.items()}


def altered(source, folder, arrays=(), **settings):
    """A copy with other arrays, of which None removes one, and other quantization settings."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    changed = stored_arrays(source) | dict(arrays)
    aq.save(folder / "model.safetensors", {k: x for k, x in changed.items() if x is not None})
    config = json.loads((folder / "config.json").read_text())
    for key in config.keys() & {"quantization_config", "quantization"}:
        config[key] |= settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def floats(value):
    is_quantized = isinstance(value, aq.QuantizedTensor)
    return np.asarray(value.dequantize("float32") if is_quantized else value, np.float32)


def levels(q):
    """The codes as distances from the lowest, which signed and unsigned formats agree on."""
    return q.codes.astype(int) - getattr(q.scheme.element, "min", 0)


def assert_same_values(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(floats(actual[name]), floats(value), name)


def distance(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
