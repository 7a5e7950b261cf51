"""An output holds every part of the model's folder, and no other copy of the weights."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import anyquant as aq
from samples import write_model

OPTIONS = {"scheme": "int8-row", "method": "minmax"}
PARTS = [
    "chat_template.json",
    "bpe.codes",
    "1_Pooling/config.json",
    "2_Dense/model.safetensors",
    "3_Old/pytorch_model.bin",
    "4_Router/query_0_Dense/config.json",
    "additional_chat_templates/tool_use.jinja",
    "qformer_tokenizer/vocab.txt",
    "alphabet.json",
    "language_model/5gram.bin",
]
LITTER = [
    "README.md",
    "pytorch_model.bin",
    "model.fp16.safetensors",
    "model.safetensors.index.fp16.json",
    "tf_model.h5",
    "optimizer.pt",
    "2_Dense/pytorch_model.bin",
    "2_Dense/.DS_Store",
    "2_Dense/onnx/model.onnx",
    "onnx/config.json",
    "openvino/openvino_model.xml",
    "original/params.json",
    "checkpoint-500/config.json",
    ".git/config",
    ".cache/huggingface/config.json",
]


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def name_modules(folder, *paths):
    (folder / "modules.json").write_text(json.dumps([{"path": path} for path in paths]))


def files_of(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("format", ["compressed-tensors", "anyquant"])
def test_the_parts_are_carried_and_the_litter_is_not(model, out, tmp_path, format):
    aq.quantize_checkpoint(model, tmp_path / "bare", format=format, **OPTIONS)
    fill(model, PARTS + LITTER)
    name_modules(model, "", "1_Pooling", "./2_Dense/", "3_Old", "4_Router", "5_Normalize")
    report = aq.quantize_checkpoint(model, out, format=format, **OPTIONS)
    assert files_of(out) == {*files_of(tmp_path / "bare"), *PARTS, "modules.json"}
    assert not any("Left out" in notice for notice in report.notices)
    aq.dequantize_checkpoint(out, tmp_path / "floats")
    assert [(tmp_path / "floats" / name).read_text() for name in PARTS] == PARTS


def test_what_is_left_out_is_named_if_it_may_matter(model, out, tmp_path):
    aq.quantize_checkpoint(model, tmp_path / "earlier", **OPTIONS)
    shutil.move(tmp_path / "earlier", model / "small_tokenizer")
    fill(model, ["heads/a.json", "sparse_linear.pt", "language_model/model.safetensors"])
    report = aq.quantize_checkpoint(model, out, **OPTIONS)
    assert not any("/" in name for name in files_of(out))
    left = "Left out heads/, language_model/, small_tokenizer/, sparse_linear.pt of"
    assert any(notice.startswith(left) for notice in report.notices)


@pytest.mark.parametrize(
    "name", ["..", "../secret", "a/../..", "..\\secret", "/etc", "C:a", ".git", 3]
)
def test_a_module_cannot_lie_outside_the_folder(model, out, name):
    name_modules(model, name)
    with pytest.raises(aq.FileFormatError, match="which is not a subfolder of the model"):
        aq.quantize_checkpoint(model, out)


@pytest.mark.parametrize("name", ["link", "link/inner", "real"])
def test_a_link_to_a_folder_is_not_followed(model, out, tmp_path, name):
    fill(tmp_path, ["secret/inner/key", "model/real/config.json"])
    (model / "link").symlink_to(tmp_path / "secret")
    (model / "real" / "link").symlink_to(tmp_path / "secret")
    name_modules(model, name)
    with pytest.raises(aq.FileFormatError, match="link is a link, and the model needs that folder"):
        aq.quantize_checkpoint(model, out)


@pytest.mark.parametrize("text", ["", "{}", "[3]", "[" * 100_000], ids=len)
def test_a_damaged_list_of_modules_is_refused(model, out, text):
    (model / "modules.json").write_text(text)
    with pytest.raises(aq.FileFormatError, match=r"modules\.json is not"):
        aq.quantize_checkpoint(model, out)


def test_a_subfolder_that_changes_during_the_run_is_noticed(model, out):
    fill(model, ["1_Pooling/config.json"])
    name_modules(model, "1_Pooling")
    with pytest.raises(aq.CheckpointError, match="changed while it was read"):
        aq.quantize_checkpoint(model, out, progress=lambda *_: fill(model, ["1_Pooling/new"]))


def test_a_pipeline_names_its_models(tmp_path, out):
    fill(tmp_path, ["model_index.json", "scheduler/config.json", "all-in-one.safetensors"])
    fill(tmp_path, ["unet/diffusion_pytorch_model.safetensors", "text/model.safetensors"])
    with pytest.raises(aq.FileFormatError, match=r"several models; name one .*/text, .*/unet$"):
        aq.dequantize_checkpoint(tmp_path, out)


@pytest.mark.parametrize(
    ("read", "spare"),
    [
        ([""], [".fp16", ".non_ema"]),
        ([".fp16"], []),
        (["-00001-of-00002", "-00002-of-00002"], [".fp16"]),
        ([""], [".fp16-00001-of-00001", "-00001-of-00001.bf16"]),
    ],
)
def test_one_variant_of_a_components_weights_is_read(tmp_path, read, spare):
    for number, name in enumerate(read + spare):
        path = tmp_path / f"diffusion_pytorch_model{name}.safetensors"
        save_file({f"w{number}": np.ones(2)}, path)
    assert list(aq.load(tmp_path)) == [f"w{number}" for number in range(len(read))]
