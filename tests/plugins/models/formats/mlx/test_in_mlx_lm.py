"""Folders that mlx-lm writes and loads, beside our reading and writing of them."""

import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from mlx_lm.utils import load_model

import anyquant as aq
from anyquant_plugins.models.formats.mlx.families import FAMILIES
from damage import assert_fails, assert_faithful, command, edit_arrays, multiply_scales
from gpt_oss import write_gpt_oss
from other_tools import STORED, UP, distance, floats
from sweep.tiny_architectures import tiny
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("mlx_lm", "torch", "transformers")

TOKENS = torch.arange(3, 15)[None]
AFFINE = [
    ("affine", bits, size) for bits, size in zip((2, 3, 4, 5, 6, 8), (32, 64, 128) * 2, strict=True)
]
MODES = [*AFFINE, ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN |= {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
# mlx-lm knows only the released forms of these types, which the tiny ones must be changed to.
RELEASED = {
    "deepseek_v2": {"rope_parameters": YARN},
    "gpt_neox": {"intermediate_size": 256},
    "gpt_oss": {"rope_parameters": YARN},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": None},
}


def in_mlx(folder):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(TOKENS.numpy())).astype(mx.float32))


def assert_agrees(folder, tolerance=1e-3):
    with torch.no_grad():
        ours = aq.load_pretrained(folder, dtype="float32")(input_ids=TOKENS).logits
    assert distance(in_mlx(folder), ours) < tolerance


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    return write_language_model(tmp_path_factory.mktemp("source"), **sizes, **rope)


@pytest.mark.parametrize(("mode", "bits", "size"), MODES)
def test_its_files_decode_to_its_values(source, mode, bits, size, tmp_path):
    out = tmp_path / "out"
    mlx_lm.convert(str(source), str(out), True, q_group_size=size, q_bits=bits, q_mode=mode)
    tensors, stored = aq.load(out), mx.load(str(out / "model.safetensors"))
    assert tensors.keys() == aq.load(source).keys()
    for module in (name[:-7] for name in stored if name.endswith(".scales")):
        parts = [stored[f"{module}.scales"], stored.get(f"{module}.biases")]
        parts = [x.astype(mx.float32) if mode == "affine" else x for x in parts]
        theirs = mx.dequantize(
            stored[f"{module}.weight"], *parts, size, bits, mode, dtype=mx.float32
        )
        np.testing.assert_array_equal(floats(tensors[f"{module}.weight"]), np.array(theirs))


@pytest.mark.parametrize(("mode", "bits", "size"), MODES)
def test_it_runs_every_mode(source, mode, bits, size, tmp_path):
    scheme = f"int{bits}-g{size}" if mode == "affine" else mode
    report = aq.quantize_checkpoint(source, tmp_path / "out", scheme, format="mlx")
    assert min(layer.sqnr_db for layer in report.layers) > min(4 * bits, 30)
    assert_agrees(tmp_path / "out")


def tiny_source(kind, scratch):
    made = tiny(kind, scratch)
    if kind not in RELEASED:
        return made.folder
    config = made.model_class.config_class.from_pretrained(made.folder).to_dict() | RELEASED[kind]
    torch.manual_seed(0)
    config = made.model_class.config_class(**config | {"initializer_range": 0.1})
    made.model_class(config).save_pretrained(scratch / "released")
    return scratch / "released"


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_runs_every_family(kind, tmp_path):
    source = tiny_source(kind, tmp_path)
    aq.quantize_checkpoint(source, tmp_path / "out", format="mlx")
    assert_agrees(tmp_path / "out")
    result = json.loads(command("compare", source, tmp_path / "out", "--json").stdout)
    assert result["results"][0]["error"]["sqnr_db"] > 40


@pytest.mark.parametrize("kind", ["mixtral", "mamba", "gpt_oss", "gemma4_text"])
def test_we_run_what_it_rearranges(kind, tmp_path):
    folder = shutil.copytree(tiny_source(kind, tmp_path), tmp_path / "source")
    aq.quantize_checkpoint(folder, tmp_path / "ours", format="mlx")
    config = json.loads((tmp_path / "ours/config.json").read_text())
    del config["quantization"], config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    if kind == "gpt_oss":  # mlx-lm takes its experts only as they were released.
        folder = write_gpt_oss(tmp_path / "mxfp4")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 1e4}))
    model, config = load_model(folder)
    model, config = mlx_lm.utils.quantize_model(model, config, 32, 5)
    mlx_lm.utils.save_model(tmp_path / "theirs", model)
    mlx_lm.utils.save_config(config, tmp_path / "theirs/config.json")
    assert_agrees(tmp_path / "theirs")


def test_it_runs_converted_codes(tmp_path):
    for name, source in [("a", STORED / "gptq-3"), ("b", write_gpt_oss(tmp_path / "gpt-oss"))]:
        aq.quantize_checkpoint(source, tmp_path / name, format="mlx")
        assert_agrees(tmp_path / name)


def test_a_calibrated_budget_runs_generates_and_verifies(source, tmp_path):
    out, text = tmp_path / "out", write_text(tmp_path / "text.txt")
    options = {"calibration": text, "samples": 4, "seq_len": 32}
    report = aq.quantize_checkpoint(source, out, runtime="mlx", size=260_000, **options)
    assert len({layer.scheme for layer in report.layers}) > 1
    assert_agrees(out)
    assert isinstance(mlx_lm.generate(*mlx_lm.load(str(out)), "w1 w2", max_tokens=2), str)
    assert assert_faithful(source, out)["runtime"] == "mlx-lm"
    edit_arrays(out, multiply_scales(UP))
    assert_fails(source, out, UP)


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "gpt2", "gemma3"])
def test_verify_follows_the_renaming(kind, source, tmp_path):
    folder = shutil.copytree(tiny_source(kind, tmp_path), tmp_path / "source")
    for path in source.glob("tokenizer*"):
        shutil.copy(path, folder)
    aq.quantize_checkpoint(folder, tmp_path / "out", format="mlx")
    assert_faithful(folder, tmp_path / "out")
