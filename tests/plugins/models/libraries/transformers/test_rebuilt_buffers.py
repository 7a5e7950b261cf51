"""Buffers that old checkpoints hold, and transformers no longer loads, reach no output."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.libraries.transformers import survey
from anyquant_plugins.models.libraries.transformers.architecture import architecture_of
from anyquant_plugins.models.libraries.transformers.empty_model import build_empty
from tiny_models import load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")

MASK = torch.ones(1, 1, 64, 64).tril()
BUFFERS = {
    "gpt_neox": {
        "gpt_neox.layers.0.attention.bias": MASK.bool(),
        "gpt_neox.layers.0.attention.masked_bias": torch.tensor(-1e9),
        "gpt_neox.layers.0.attention.rotary_emb.inv_freq": torch.ones(2),
    },
    "gpt2": {"transformer.h.0.attn.bias": MASK},
    "bert": {"bert.embeddings.position_ids": torch.arange(64)[None]},
}


def old_checkpoint(folder, kind):
    file = write_language_model(folder, kind) / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    save_file(tensors | BUFFERS[kind], file, {"format": "pt"})
    return folder


def names_in(folder):
    return open_checkpoint(folder).tensors.keys()


@pytest.mark.parametrize("kind", BUFFERS)
def test_only_the_buffers_are_left_out(tmp_path, kind):
    source = old_checkpoint(tmp_path / "source", kind)
    report = aq.quantize_checkpoint(source, tmp_path / "out")
    assert names_in(source) - names_in(tmp_path / "out") == BUFFERS[kind].keys()
    assert all("rebuilds" in report.skipped[name] for name in BUFFERS[kind])


@pytest.mark.needs("compressed_tensors")
def test_transformers_and_every_check_accept_the_output(tmp_path, command):
    source = old_checkpoint(tmp_path / "source", "gpt_neox")
    assert command("quantize source out --runtime transformers --verify").code == 0
    tokens = torch.arange(16)[None]
    expected, actual = (load_float32(folder)(tokens).logits for folder in (source, "out"))
    assert (actual - expected).norm() < 0.05 * expected.norm()
    compared = command("compare source out --json")
    assert "rebuilds" in compared.out
    assert "not in the output" not in compared.out
    write_text(tmp_path / "text.txt")
    assert command("evaluate source out --text text.txt --samples 2 --seq-len 16").code == 0


@pytest.mark.parametrize(
    "change", [{"auto_map": {"AutoModel": "own.Model"}}, {"model_type": "unknown"}], ids=str
)
def test_a_model_with_other_code_keeps_them(tmp_path, change):
    config = old_checkpoint(tmp_path / "source", "gpt_neox") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    aq.quantize_checkpoint(config.parent, tmp_path / "out", format="anyquant")
    assert names_in(tmp_path / "out") >= BUFFERS["gpt_neox"].keys()


@pytest.mark.parametrize("kind", [*BUFFERS, "llama", "gpt_neo", "esm", "bros", "mra"])
def test_the_table_agrees_with_transformers_and_spares_what_it_loads(kind):
    model = build_empty(hf.AutoModel.from_config, hf.AutoConfig.for_model(kind, vocab_size=64))
    endings = architecture_of({}, {"model_type": kind}).parts[0].rebuilt
    assert endings == survey.rebuilt_buffers(model)
    assert bool(endings) == (kind not in ("bros", "mra"))  # These two still load their buffers.
