"""Checkpoints that llm-compressor wrote, beside compressed-tensors' own decompression of them.

`make.py`, beside the fixtures, made them with llm-compressor 0.15.0, compressed-tensors 0.20.1 and
transformers 5.21. That release no longer writes weight_g_idx, so W4A16_ASYM-group is from
llm-compressor 0.8.1, compressed-tensors 0.12.2 and transformers 4.56.2.
"""

import hashlib
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.checkpoint.sources.source import Source
from paths import FIXTURES
from pieces import assert_rows_match
from samples import write_model

STORED = FIXTURES / "llm-compressor"
REORDERED = "W4A16_ASYM-group"
UP = "model.layers.0.mlp.up_proj.weight"
# folder: (the scheme of UP, that of its input)
CASES = {
    "W4A16_ASYM": ("int4-asym-g16 (bf16 scale)", None),
    REORDERED: ("int4-asym-g16-p32 (bf16 scale)", None),
    "W4A16-mixed": ("fp8_e4m3-row (bf16 scale)", "fp8_e4m3-row"),
    "W8A8": ("int8-row (bf16 scale)", "int8-row"),
    "FP8-kv": ("fp8_e4m3 (bf16 scale)", "fp8_e4m3"),
    "FP8_BLOCK": ("fp8_e4m3-32x16 (bf16 scale)", "fp8_e4m3-g16"),
    "NVFP4": ("nvfp4", "nvfp4"),
    "MXFP4": ("mxfp4", "mxfp4"),
    "MXFP6A16": ("mxfp6", None),
}


@pytest.fixture(autouse=True)
def without_compiling():
    with aq.use_backend("reference"):
        yield


def digest(values):
    return hashlib.sha256((values + ml_dtypes.bfloat16(0)).tobytes()).hexdigest()  # no -0.0


def expected(case):
    return json.loads((STORED / case / "expected.json").read_text())


def altered(case, tmp_path, arrays=(), **config):
    """A copy with some arrays replaced, or removed if None, and some of the config replaced."""
    folder = Path(shutil.copytree(STORED / case, tmp_path / case))
    stored = {name: shard.read(name) for name, shard in Source(case, folder).arrays.items()}
    stored = {name: value for name, value in (stored | dict(arrays)).items() if value is not None}
    (folder / "model.safetensors").unlink()
    aq.save(folder / "model.safetensors", stored)
    whole = json.loads((folder / "config.json").read_text())
    whole["quantization_config"].update(config)
    (folder / "config.json").write_text(json.dumps(whole))
    return folder


@pytest.mark.parametrize("case", CASES)
def test_values_are_those_of_compressed_tensors(case, tmp_path):
    aq.dequantize_checkpoint(STORED / case, tmp_path / "out")
    loaded, restored = aq.load(STORED / case), aq.load(tmp_path / "out")
    assert len(expected(case)) == 7
    for name, wanted in expected(case).items():
        assert digest(loaded[name].dequantize()) == digest(restored[name]) == wanted
    assert all(name.endswith(".weight") for name in restored)


@pytest.mark.parametrize("case", CASES)
def test_schemes_are_told_from_the_headers(case):
    checkpoint = open_checkpoint(STORED / case)
    inputs = checkpoint.activations.get(UP.removesuffix(".weight"))
    assert (str(checkpoint.tensors[UP].scheme), inputs and str(inputs)) == CASES[case]
    assert bool(checkpoint.kv_cache) == case.endswith("-kv")


@pytest.mark.parametrize("case", CASES)
def test_rows(case):
    assert_rows_match(STORED / case)


@pytest.mark.parametrize("scheme", ["int3-asym-g32", "int5-asym-row", "int8-asym", "int8-16x32"])
def test_rows_with_zero_points_across_words(scheme, tmp_path):
    aq.quantize_checkpoint(write_model(tmp_path / "in"), tmp_path / "out", scheme, method="minmax")
    assert_rows_match(tmp_path / "out")


def test_reordered_columns_count_as_quantized(tmp_path):
    with pytest.raises(aq.CheckpointError, match="already quantized"):
        aq.quantize_checkpoint(STORED / REORDERED, tmp_path / "out", "int4-g16")


@pytest.mark.parametrize(
    ("arrays", "config"),
    [
        ({f"{UP}_g_idx": np.arange(32, dtype=np.int32) // 16}, {}),
        ({f"{UP}_g_idx": np.full(32, -1, np.int32)}, {}),
        ({}, {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}),
    ],
)
def test_what_changes_no_value(arrays, config, tmp_path):
    loaded = aq.load(altered("W4A16_ASYM", tmp_path, arrays, **config))
    assert loaded[UP].scheme.block == (16,)
    assert digest(loaded[UP].dequantize()) == expected("W4A16_ASYM")[UP]
    assert f"{UP}_g_idx" not in loaded


def test_zero_points_of_a_symmetric_layer_belong_to_it(tmp_path):
    loaded = aq.load(altered("W8A8", tmp_path, {f"{UP}_zero_point": np.zeros((64, 1), np.int8)}))
    assert loaded.keys() == aq.load(STORED / "W8A8").keys()


@pytest.mark.parametrize(
    ("case", "arrays", "cause"),
    [
        (REORDERED, {f"{UP}_g_idx": np.full(32, 2, np.int32)}, "16 columns in each group"),
        (REORDERED, {f"{UP}_g_idx": np.zeros(31, np.int32)}, "implies int32"),
        (REORDERED, {f"{UP}_scale": None}, "weight_scale is missing"),
        ("W8A8", {f"{UP}_scale": None}, "weight_scale is missing"),
        ("W8A8", {f"{UP}_zero_point": np.ones((64, 1), np.int8)}, "says that it is symmetric"),
    ],
)
def test_an_inconsistent_layer_is_named(case, arrays, cause, tmp_path):
    with pytest.raises(aq.FileFormatError, match=f"{UP}: .*{cause}"):
        aq.load(altered(case, tmp_path, arrays))
