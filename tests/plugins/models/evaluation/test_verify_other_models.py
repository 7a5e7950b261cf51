"""Each kind of model gets fitting inputs, and is run by its own library."""

import json

import pytest
import transformers as hf
from safetensors.torch import save_file

import anyquant as aq
from damage import (
    assert_fails,
    assert_passes,
    drop,
    edit_arrays,
    multiply_scales,
    swap,
    verify,
)
from model_kinds import MODELS, write_model
from tiny_models import write_language_model

pytestmark = [pytest.mark.needs("torch", "transformers"), pytest.mark.slow]


@pytest.mark.parametrize("format", [None, "anyquant"])
@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_runs_on_inputs_that_reach_all_of_it(name, format, tmp_path):
    config, inputs = MODELS[name]
    source = write_model(tmp_path / "source", name, config)
    aq.quantize_checkpoint(source, tmp_path / "out", format=format)
    report = assert_passes(source, tmp_path / "out")
    assert report["inputs"] == inputs
    assert max(each["relative"] for each in report["from_source"].values()) > 1e-3


def test_a_model_without_a_known_input_is_not_run_and_does_not_pass(tmp_path):
    source = write_model(tmp_path / "source", "PatchTSTModel", {"num_hidden_layers": 1})
    aq.quantize_checkpoint(source, tmp_path / "out")
    report = verify(source, tmp_path / "out")
    assert report["status"] == "not run"
    assert "no input could be made for PatchTSTModel" in report["not_run"]
    assert report["tensors"]["rounded"]


def write_sentence_transformer(folder):
    write_language_model(folder, "bert", hf.AutoModel)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, pad_token="<end>")
    tokenizer.save_pretrained(folder)
    parts = [("", "Transformer"), ("1_Pooling", "Pooling")]
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(parts)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    write_pooling(folder, "mean_tokens")
    return folder


def write_pooling(folder, mode):
    modes = {f"pooling_mode_{each}": each == mode for each in ("mean_tokens", "cls_token")}
    config = {"word_embedding_dimension": 32, **modes}
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))


def test_a_sentence_transformer_is_loaded_with_its_pooling(tmp_path):
    source, out = write_sentence_transformer(tmp_path / "source"), tmp_path / "out"
    aq.quantize_checkpoint(source, out)
    report = assert_passes(source, out)
    assert report["runtime"] == "Sentence Transformers"
    assert report["from_source"]["sentence_embedding"]["relative"] > 1e-3
    write_pooling(out, "cls_token")
    assert_fails(source, out, "sentence_embedding")
    (out / "1_Pooling/config.json").unlink()
    assert_fails(source, out, "does not run in Sentence Transformers")


def write_diffusers(folder):
    import diffusers

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"sample_size": 8, "block_out_channels": [32], "cross_attention_dim": 32}
    diffusers.UNet2DConditionModel(**blocks, **sizes).save_pretrained(folder)
    return "down_blocks.0.resnets.0.conv1.weight", "down_blocks.0.resnets.0.conv2.weight"


def write_timm(folder):
    timm = pytest.importorskip("timm", reason="timm needs torchvision, which needs its own Torch")
    model = timm.create_model("resnet10t")
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "resnet10t", "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    return "layer1.0.conv1.weight", "layer1.0.conv2.weight"


@pytest.mark.parametrize("damage", ["dropped", "swapped", "doubled"])
@pytest.mark.parametrize("library", ["diffusers", "timm"])
def test_the_printed_lines_of_other_libraries_are_run(library, damage, tmp_path):
    source, out = tmp_path / "source", tmp_path / 'it\'s "out"'
    first, second = {"diffusers": write_diffusers, "timm": write_timm}[library](source)
    aq.quantize_checkpoint(source, out)
    assert assert_passes(source, out)["runtime"] == library
    changes = {"dropped": drop(first), "swapped": swap(first, second)}
    edit_arrays(out, changes.get(damage) or multiply_scales(first))
    assert_fails(source, out, first)
