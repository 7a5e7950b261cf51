"""A ruined model, another tokenizer, another config or another source does not pass."""

import json
import shutil

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import anyquant as aq
import gguf_models
from damage import assert_fails, assert_passes, command, edit_arrays, verify
from model_kinds import MODELS, write_model

pytestmark = [pytest.mark.needs("torch", "sentencepiece", "transformers"), pytest.mark.slow]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_models.write_model(tmp_path_factory.mktemp("source"))


@pytest.fixture(params=["recorded", "unrecorded"])
def out(source, tmp_path, request):
    aq.quantize_checkpoint(source, tmp_path / "out", "int8-row")
    edit_arrays(tmp_path / "out", lambda _: None, keeps_record=request.param == "recorded")
    return tmp_path / "out"


def test_a_faithful_copy_of_a_speech_model_can_be_ruined(tmp_path):
    name, out = "WhisperForConditionalGeneration", tmp_path / "out"
    source = write_model(tmp_path / "source", name, MODELS[name][0] | {"init_std": 0.5})
    result = command("quantize", source, out, "--scheme", "int2-g32", "--verify")
    assert result.exit_code == 4
    assert result.stdout.splitlines()[-1].startswith(f"Ruined: {out} is faithful to its source")
    report = verify(source, out)
    assert (report["status"], report["problems"]) == ("ruined", [])
    assert (report["loss"]["output"], report["loss"]["measure"]) == ("logits", "KL divergence")


def removed(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


def cut_short(folder):
    path = folder / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:-100])


def with_other_ids(folder):
    path = folder / "tokenizer.json"
    content = json.loads(path.read_bytes())
    vocabulary = content["model"]["vocab"]
    first, second = list(vocabulary)[20:22]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    path.write_text(json.dumps(content))


def with_another_chat_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")


@pytest.mark.parametrize("damage", [removed, cut_short, with_other_ids, with_another_chat_template])
def test_another_tokenizer_is_broken(source, out, damage):
    damage(out)
    assert not assert_fails(source, out, "The tokenizer")["damaged"]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_another_end_of_text_is_broken(source, out, file):
    gguf_models.edit_json(out / file, eos_token_id=7)
    assert_fails(source, out, f"{file} differs from the source's in eos_token_id")


def test_files_that_are_saved_again_with_the_same_meaning_pass(source, out):
    for path in out.glob("[!.]*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=7))
    assert_passes(source, out)


def test_the_local_paths_that_an_output_drops_are_not_missed(source, tmp_path):
    local = shutil.copytree(source, tmp_path / "local")
    gguf_models.edit_json(local / "config.json", _name_or_path=str(local))
    gguf_models.edit_json(local / "tokenizer_config.json", name_or_path=str(local))
    (local / "token.txt").write_text("secret")
    aq.quantize_checkpoint(local, tmp_path / "out", "int8-row")
    assert_passes(local, tmp_path / "out")


@pytest.mark.parametrize("scheme", ["int8-row", "int4-g32"])
def test_an_output_that_lacks_a_slight_adapter_is_broken(source, scheme, tmp_path):
    torch.manual_seed(0)
    layer, adapter = "model.layers.1.self_attn.k_proj", tmp_path / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["k_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    factors = {
        f"base_model.model.{layer}.lora_{side}.weight": torch.randn(shape) / 50
        for side, shape in {"A": (4, 64), "B": (32, 4)}.items()
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    aq.quantize_checkpoint(source, tmp_path / "out", scheme)
    report = verify(source, tmp_path / "out", "--adapter", adapter)
    assert (report["status"], list(report["damaged"])) == ("failed", [f"{layer}.weight"])


def test_speech_whose_length_depends_on_the_weights_is_not_verified(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "flow_size": 32, "ffn_dim": 32, "upsample_initial_channel": 32}
    config = hf.VitsConfig(**sizes, num_hidden_layers=1, speaking_rate=0.2, initializer_range=0.3)
    hf.VitsModel(config).save_pretrained(source := tmp_path / "source")
    aq.quantize_checkpoint(source, tmp_path / "out", "int2-row", format="anyquant")
    report = verify(source, tmp_path / "out")
    assert (report["status"], report["problems"]) == ("not run", [])
    assert "depend on its weights" in report["not_run"]
