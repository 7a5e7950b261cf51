"""A loaded mixture of experts rounds the experts' inputs, as its checkpoint says."""

import copy

import pytest
import torch
from torch.nn import functional

import anyquant as aq
from manual import run_command
from tiny_models import load_float32, write_language_model

pytestmark = pytest.mark.needs("torch", "transformers")

TOKENS, SCHEME = torch.tensor([[3, 14, 15, 9, 26]]), "fp8_e4m3-row"


@pytest.fixture
def out(tmp_path):
    source = write_language_model(tmp_path / "source", "mixtral", num_local_experts=4)
    aq.quantize_checkpoint(source, tmp_path / "out", SCHEME, activations=SCHEME)
    return tmp_path / "out"


@torch.no_grad()
def test_the_inputs_of_both_products_are_rounded(out, tmp_path, monkeypatch):
    aq.dequantize_checkpoint(out, tmp_path / "decoded", dtype="float32")
    floats = load_float32(tmp_path / "decoded")
    floats.set_experts_implementation("eager")
    packed = aq.load_pretrained(out, dtype="float32")
    torch.manual_seed(0)
    x = torch.randn(4, floats.config.hidden_size)
    routed = x, torch.tensor([[0, 1], [2, 3], [1, 2], [3, 0]]), torch.full((4, 2), 0.5)
    actual = packed.model.layers[0].mlp.experts(*routed)
    experts, linear = floats.model.layers[0].mlp.experts, functional.linear
    assert aq.error(experts(*routed), actual).sqnr_db < 40
    monkeypatch.setattr(functional, "linear", lambda x, w: linear(aq.fake_quantize(x, SCHEME), w))
    assert aq.error(experts(*routed), actual).sqnr_db > 80


def test_such_a_model_generates_in_half_precision_and_can_be_copied(out):
    model = aq.load_pretrained(out, dtype="bfloat16")
    assert not any(tensor.is_meta for tensor in model.state_dict().values())
    logits = model(TOKENS).logits
    assert logits.dtype == torch.bfloat16
    assert torch.equal(copy.deepcopy(model)(TOKENS).logits, logits)
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2).shape == (1, 7)


@pytest.mark.parametrize("save", [aq.save_model, aq.export_model])
def test_it_is_not_saved_under_names_that_its_class_lacks(out, tmp_path, save):
    with pytest.raises(aq.CheckpointError, match="experts is assembled"):
        save(aq.load_pretrained(out), tmp_path / "again.safetensors")


def test_verify_passes_it(out, tmp_path):
    assert "Verified" in run_command(f"anyquant verify {tmp_path / 'source'} {out}")
