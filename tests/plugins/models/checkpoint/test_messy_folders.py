"""Model folders as people really have them, through the command."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import anyquant as aq
from samples import assert_same_bits, model_tensors, weights, write_model, write_sharded_model

FORMATS = ["compressed-tensors", "anyquant"]
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 99\n"


@pytest.fixture
def sharded(command):
    return write_sharded_model(Path("sharded"))


@pytest.fixture
def quantized(command):
    """The files that a source gives."""

    def run(source):
        result = command(f"quantize '{source}' 'Größe 模型/out 1' --force")
        assert result.code == 0, result.err
        return {path.name: path.read_bytes() for path in Path("Größe 模型/out 1").iterdir()}

    return run


def test_a_snapshot_in_the_hub_cache(quantized, refusal, sharded):
    expected, snapshot = quantized(sharded), Path("my caché/snapshots/abc")
    snapshot.mkdir(parents=True)
    blobs = shutil.move(sharded, "my caché/blobs")
    for number, path in enumerate(sorted(Path(blobs).iterdir())):
        path.rename(path.with_name(str(number)))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    assert quantized(snapshot) == expected
    assert not any(path.is_symlink() for path in Path("Größe 模型/out 1").iterdir())
    for name, blob in [("tokenizer.json", 4), (SHARD, 2), ("config.json", 0)]:
        (snapshot / name).resolve().unlink()
        message = refusal(f"quantize '{snapshot}' out")
        assert f"{name} is a link to ../../blobs/{blob}, which is missing" in message


@pytest.mark.parametrize("spelling", [str.upper, str.title])
@pytest.mark.parametrize("layout", ["one file", "index", "shards alone"])
def test_file_names_in_another_letter_case(quantized, sharded, layout, spelling):
    folder = Path("model") if layout == "one file" else sharded
    if layout == "shards alone":
        (folder / INDEX).unlink()
    expected = quantized(folder)
    for path in list(folder.iterdir()):
        path.rename(path.with_name(spelling(path.name)))
    assert quantized(folder) == expected


def test_of_two_spellings_the_usual_one_counts(quantized, refusal):
    expected = quantized("model")
    Path("model/Config.json").write_text('{"other": 1}')
    assert quantized("model") == expected
    Path("model/config.json").rename("model/CONFIG.json")
    assert "both CONFIG.json and Config.json could be config.json" in refusal("inspect model")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_as_windows_saves_it_is_written_as_runtimes_read_it(quantized, sharded, encoding):
    expected = quantized(sharded)
    for path in sharded.glob("*.json"):
        text = path.read_text("utf-8")
        lines = text if path.name == "tokenizer.json" else json.dumps(json.loads(text), indent=1)
        path.write_text(lines, encoding, newline="\r\n")
    assert quantized(sharded) == expected


def test_what_archivers_leave_behind_is_ignored(quantized, sharded):
    (sharded / INDEX).unlink()
    expected = quantized(sharded)
    for name in (f"._{INDEX}", f"._{SHARD}", "._config.json", ".DS_Store"):
        (sharded / name).write_bytes(b"\0\5\26\7")
    assert quantized(sharded) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_mixed_dtypes_and_odd_tensors_survive_the_round_trip(command, format):
    floats = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
    layers = {f"layers.{i}.fc.weight": weights((8, 32), each) for i, each in enumerate(floats)}
    odd = {
        "steps": np.array(3),
        "temperature": np.array(0.5, np.float32),
        "positions.weight": np.arange(64, dtype=np.int32).reshape(2, 32),
        "mask": np.eye(3, dtype=bool),
        "no_rows.weight": np.zeros((0, 32), np.float16),
        "no_columns.weight": np.zeros((32, 0), np.float32),
        "poids é 重み": weights(5),
    }
    write_model(Path("mixed"), layers | odd)
    assert command(f"quantize mixed out --scheme int8-row --format {format}").code == 0
    assert "11 tensors, 4 quantized" in command("inspect out").out
    assert command("dequantize out plain").code == 0
    plain = aq.load("plain")
    for name, array in odd.items():
        assert_same_bits(plain[name], array)
    for name, array in layers.items():
        assert aq.error(array, plain[name]).sqnr_db > 35


@pytest.mark.parametrize("format", FORMATS)
def test_a_vision_language_mixture_of_experts(command, format):
    block = "model.language_model.layers.0"
    linear = [f"{block}.self_attn.q_proj", f"{block}.mlp.shared_expert.up_proj"]
    linear += [f"{block}.mlp.experts.{n}.{each}_proj" for n in (0, 1) for each in ("gate", "up")]
    kept = {
        f"{block}.mlp.gate": "router",
        f"{block}.mlp.shared_expert_gate": "router",
        "model.language_model.embed_tokens": "embedding",
        "model.visual.blocks.0.attn.qkv": "vision or audio tower",
        "model.vision_tower.encoder.layers.0.mlp.fc1": "vision or audio tower",
        "model.multi_modal_projector.linear_1": "vision or audio tower",
        "lm_head": "output head",
    }
    tensors = {f"{name}.weight": weights((8, 32)) for name in [*linear, *kept]}
    tensors["model.visual.patch.proj.weight"] = weights((4, 3, 2, 2))
    write_model(Path("vlm"), tensors, vision_config={}, text_config={"vocab_size": 50})
    report = json.loads(command(f"quantize vlm out --scheme int4-g32 --format {format} --json").out)
    assert {layer["name"] for layer in report["layers"]} == {f"{name}.weight" for name in linear}
    assert {name: report["skipped"][f"{name}.weight"] for name in kept} == kept


@pytest.mark.parametrize("name", [SHARD, INDEX, "config.json", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(refusal, sharded, name):
    (sharded / name).write_text(POINTER)
    message = refusal("quantize sharded out")
    assert f"{name} is a Git LFS pointer" in message
    assert "git lfs pull" in message


def test_a_missing_shard_is_named(refusal, sharded):
    (sharded / SHARD).unlink()
    assert f"sharded lacks the shard {SHARD}" in refusal("quantize sharded out")
    save_file({"other": model_tensors()["lm_head.weight"]}, sharded / SHARD)
    assert f"which {INDEX} lists" in refusal("quantize sharded out")


@pytest.mark.parametrize(
    ("flags", "recipe", "message"),
    [
        ("--recipe r.toml", 'shceme = "int8"', "no key 'shceme'; did you mean 'scheme'"),
        ("--recipe r.toml", 'scheme = "int8"\n[rules]\nqproj = "keep"', "'qproj' matches no layer"),
        ("--recipe r.toml", POINTER, "r.toml is a Git LFS pointer"),
        ("--calibration r.toml", POINTER, "r.toml is a Git LFS pointer"),
        ("--recipe ~draft.toml", "", "cannot read ~draft.toml"),
        ("--ignore qproj", "", "'qproj' matches no tensor"),
        ("--include lmhead", "", "'lmhead' matches no tensor"),
    ],
)
def test_a_slip_in_a_recipe_or_pattern_is_named(refusal, flags, recipe, message):
    Path("r.toml").write_text(recipe)
    assert message in refusal(f"quantize model out {flags}")


@pytest.mark.parametrize("suffix", ["safetensors", "gguf", "ONNX", "npz", "npy", "bin", "pt"])
def test_a_mistyped_file_is_not_taken_for_a_hub_id(refusal, monkeypatch, suffix):
    monkeypatch.delattr("anyquant_plugins.models.hub.source.current_snapshot")
    assert refusal(f"inspect models/lama.{suffix}").endswith(f"lama.{suffix} does not exist\n")
