"""The mmproj file of a vision-language model, run by llama.cpp beside transformers."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import anyquant as aq
import gguf_models
import libmtmd
import llama_cpp
import vision_models
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.evaluation.verification.verdict import verify_output

pytestmark = pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers", "PIL")

PROMPT = f"The river{libmtmd.MARKER} rises in the"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return vision_models.write_model(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")


@pytest.fixture
def source(qwen, tmp_path):
    return shutil.copytree(qwen, tmp_path / "model")


@pytest.fixture
def mmproj(out):
    return out.with_name("mmproj-out.gguf")


def files_beside(out):
    return sorted(path.name for path in out.parent.iterdir() if path.name != "model")


def distances(source, kind, out, mmproj):
    """Return the relative errors of the embeddings and of the logits."""
    seen = libmtmd.see(out, mmproj, vision_models.picture(kind), PROMPT)
    pairs = zip(
        (seen["embeddings"], seen["logits"]), vision_models.see(source, kind, seen), strict=True
    )
    return [
        np.linalg.norm(found - expected) / np.linalg.norm(expected) for found, expected in pairs
    ]


@pytest.mark.llama_cpp
@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_each_tower_sees_as_its_source(kind, tmp_path, out, mmproj):
    source = vision_models.write_model(tmp_path / kind, kind)
    aq.quantize_checkpoint(source, out, "fp16")
    embeddings, logits = distances(source, kind, out, mmproj)
    assert embeddings < 2e-3
    assert logits < 1e-2


@pytest.mark.llama_cpp
def test_a_bfloat16_tower_becomes_float16_and_can_be_quantized_alone(tmp_path, out, mmproj):
    source = vision_models.write_model(tmp_path / "model", "gemma3", "bfloat16")
    aq.quantize_checkpoint(source, out, "q8_0")
    aq.quantize_checkpoint(mmproj, small := tmp_path / "small.gguf", "q8_0")
    for path, kind in ((mmproj, "f16"), (small, "q8_0")):
        assert set(llama_cpp.tensor_types(path).values()) == {kind, "f32"}
        assert distances(source, "gemma3", out, path)[0] < 0.02


@pytest.mark.llama_cpp
def test_calibration_and_rewrites_keep_the_two_files_in_step(tmp_path, out, mmproj, text):
    source = vision_models.write_model(tmp_path / "model", "idefics3")
    options = {"calibration": text, "samples": 4, "seq_len": 32}
    aq.quantize_checkpoint(source, out, "q8_0", method=["rotate", "compensated"], **options)
    assert distances(source, "idefics3", out, mmproj)[1] < 0.05
    verdict = verify_output(open_checkpoint(source), str(out), lambda *_: None)
    assert (verdict.status, verdict.recorded) == ("passed", True)


def test_the_dry_run_and_a_size_count_both_files(qwen, out, mmproj):
    planned = aq.quantize_checkpoint(qwen, out, dry_run=True)
    assert not files_beside(out)
    report = aq.quantize_checkpoint(qwen, out)
    size = out.stat().st_size + mmproj.stat().st_size
    assert planned.output_bytes == report.output_bytes == size
    assert report.output == str(out)
    assert [notice for notice in report.notices if "file" in notice] == [
        next(notice for notice in planned.notices if "--mmproj" in notice)
    ]
    aq.quantize_checkpoint(qwen, out, size=size - 5000, force=True)
    assert out.stat().st_size + mmproj.stat().st_size <= size - 5000


def test_an_interrupted_run_shows_neither_file_and_resumes(
    qwen, tmp_path, out, mmproj, monkeypatch
):
    def stop(name, done, total):
        if name == "visual.merger.mlp.0.weight":
            raise KeyboardInterrupt

    aq.quantize_checkpoint(qwen, tmp_path / "whole" / "out.gguf")
    monkeypatch.setattr("anyquant_plugins.models.checkpoint.sources.pieces.PIECE", 500)
    with pytest.raises(KeyboardInterrupt):
        aq.quantize_checkpoint(qwen, out, progress=stop)
    assert not list(tmp_path.glob("*.gguf"))
    assert any("interrupted" in notice for notice in aq.quantize_checkpoint(qwen, out).notices)
    assert mmproj.read_bytes() == (tmp_path / "whole" / mmproj.name).read_bytes()


def test_the_tower_is_replaced_with_its_model(qwen, wide_model, out, mmproj):
    mmproj.write_text("mine")
    with pytest.raises(aq.OutputExistsError, match=mmproj.name):
        aq.quantize_checkpoint(qwen, out)
    report = aq.quantize_checkpoint(qwen, out, force=True, shard_size=60_000)
    parts = ["out-00001-of-00002.gguf", "out-00002-of-00002.gguf"]
    assert files_beside(out) == [mmproj.name, *parts]
    assert "It is split into 2 files; open the first." in report.notices
    aq.quantize_checkpoint(wide_model, out, force=True)
    assert files_beside(out) == [out.name]


def test_a_tower_that_the_user_quantized_is_kept(qwen, wide_model, tmp_path, out, mmproj):
    aq.quantize_checkpoint(qwen, out)
    aq.quantize_checkpoint(mmproj.rename(tmp_path / "floats.gguf"), mmproj, "q8_0")
    aq.quantize_checkpoint(wide_model, out, force=True)
    assert mmproj.exists()


def with_vision(**changes):
    def change(folder):
        vision = json.loads((folder / "config.json").read_text())["vision_config"]
        gguf_models.edit_json(folder / "config.json", vision_config=vision | changes)

    return change


def with_pixels(**changes):
    return lambda folder: gguf_models.edit_json(folder / "preprocessor_config.json", **changes)


def with_tensor(name, value):
    def change(folder):
        tensors = load_file(path := folder / "model.safetensors") | {f"visual.{name}": value}
        save_file({key: own for key, own in tensors.items() if own is not None}, path)

    return change


OBSTACLES = {
    "no preprocessor_config.json": lambda folder: (folder / "preprocessor_config.json").unlink(),
    "window_size = 56": with_vision(window_size=56),
    "uneven intervals": with_vision(fullatt_block_indexes=[0, 3]),
    "hidden_act = 'relu'": with_vision(hidden_act="relu"),
    "5 blocks": with_vision(depth=5),
    "image_mean must be 3 numbers": with_pixels(image_mean=[0.5]),
    "rescale_factor": with_pixels(rescale_factor=1),
    "4 blocks": with_tensor("blocks.2.attn.proj.bias", None),
    "llama.cpp's mm.2.weight": with_tensor("merger.mlp.2.weight", None),
    "holds no floats": with_tensor("merger.ln_q.weight", np.ones(32, "i1")),
    "no place for visual.gate": with_tensor("gate", np.ones(3, "f2")),
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_a_tower_that_llama_cpp_would_run_otherwise_is_left_out(cause, source, out):
    OBSTACLES[cause](source)
    report = aq.quantize_checkpoint(source, out)
    assert files_beside(out) == [out.name]
    assert any("tower is left out" in notice and cause in notice for notice in report.notices)
    assert "only the language model" in report.skipped["visual.blocks.0.attn.qkv.weight"]


def test_a_value_beyond_float16_is_refused(source, out):
    with_tensor("merger.mlp.2.weight", np.full((64, 128), 1e5, "f4"))(source)
    with pytest.raises(aq.ScaleError, match=r"merger\.mlp\.2\.weight"):
        aq.quantize_checkpoint(source, out)
    assert not files_beside(out)


def test_the_processor_s_own_config_comes_first(source, out, mmproj):
    nested = {"image_processor": {"image_mean": [0.25, 0.5, 0.75]}}
    (source / "processor_config.json").write_text(json.dumps(nested))
    aq.quantize_checkpoint(source, out)
    assert llama_cpp.metadata(mmproj)[gguf.Keys.ClipVision.IMAGE_MEAN] == [0.25, 0.5, 0.75]


def test_each_file_of_a_list_gets_its_tower(source, out):
    aq.quantize_checkpoint(source, out, ["Q4_K_M", "Q8_0"])
    models = ["out-Q4_K_M.gguf", "out-Q8_0.gguf"]
    assert files_beside(out) == [*(f"mmproj-{name}" for name in models), *models]
