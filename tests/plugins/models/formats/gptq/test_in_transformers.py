"""Our GPTQ and AWQ outputs, loaded by transformers with GPTQModel's layers."""

import os

import pytest
import torch
import transformers as hf

import anyquant as aq
from damage import assert_faithful
from other_tools import STORED, distance
from tiny_models import write_language_model

pytestmark = pytest.mark.needs("gptqmodel", "optimum", "torch", "transformers")

TOKENS = torch.arange(24)[None]


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 4)  # GPTQModel cannot start on two.


def assert_agrees(folder):
    theirs, found = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float16, device_map="cpu", output_loading_info=True
    )
    assert not any(found[f"{kind}_keys"] for kind in ("missing", "unexpected", "mismatched"))
    assert any(hasattr(module, "qweight") for module in theirs.modules())
    with torch.no_grad():
        ours = aq.load_pretrained(folder, dtype="float32")(TOKENS).logits
        assert distance(theirs(TOKENS).logits.float(), ours) < 0.02  # Its kernels use 16 bits.


@pytest.mark.parametrize(
    ("format", "scheme", "kind", "ignore"),
    [
        ("gptq", None, "llama", ()),
        *(("gptq", f"int{bits}-g32", "llama", ()) for bits in (2, 3, 4)),
        ("gptq", "uint4-g64", "qwen2", ()),
        ("gptq", "int4-g32", "llama", ("layers.0.mlp.up_proj", "o_proj")),
        ("awq", None, "llama", ()),
        ("awq", "int4-g64", "qwen2", ("layers.0.mlp.up_proj",)),
    ],
)
def test_an_output_runs(format, scheme, kind, ignore, tmp_path):
    source = write_language_model(
        tmp_path / "source", kind, hidden_size=128, initializer_range=0.05
    )
    aq.quantize_checkpoint(source, tmp_path / "out", scheme, format=format, ignore=ignore)
    assert_agrees(tmp_path / "out")


def test_an_activation_order_runs(tmp_path):
    aq.quantize_checkpoint(STORED / "gptq-4-ordered", tmp_path / "out", format="gptq")
    assert_agrees(tmp_path / "out")


def test_a_model_in_memory_runs(tmp_path):
    source = write_language_model(tmp_path / "source", hidden_size=128, initializer_range=0.05)
    model = aq.quantize_model(hf.AutoModelForCausalLM.from_pretrained(source), "int4-g32")
    aq.export_model(model, tmp_path / "out", format="awq")
    assert_agrees(tmp_path / "out")


@pytest.mark.parametrize("format", ["gptq", "awq"])
def test_verify(format, tmp_path):
    source = write_language_model(tmp_path / "source", hidden_size=128, initializer_range=0.05)
    aq.quantize_checkpoint(source, tmp_path / "out", "int4-g32", format=format)
    assert_faithful(source, tmp_path / "out")
