"""gpt-oss's MXFP4 experts, beside transformers' own decoding of them."""

import numpy as np
import pytest
import torch
import transformers as hf

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources import pieces
from gpt_oss import write_gpt_oss
from other_tools import altered, assert_same_values, distance, floats
from pieces import assert_rows_match

pytestmark = pytest.mark.needs("torch", "transformers", "accelerate")

DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt-oss"))


def test_the_values_and_the_model_are_those_of_transformers(folder):
    config = hf.Mxfp4Config(dequantize=True)
    theirs = hf.GptOssForCausalLM.from_pretrained(folder, quantization_config=config)
    tensors, state = aq.load(folder), theirs.state_dict()
    assert tensors[DOWN].bits_per_value == 4.25
    assert_same_values(tensors, {name: x.float().numpy() for name, x in state.items()})
    assert_rows_match(folder)
    with torch.no_grad():
        tokens, ours = torch.arange(16)[None], aq.load_pretrained(folder, dtype="float32")
        assert distance(ours(tokens).logits, torch.nn.Module.float(theirs)(tokens).logits) < 1e-4


@pytest.mark.parametrize("format", ["mlx", "anyquant"])
@pytest.mark.parametrize("piece", [256, 2**21])
def test_it_converts_exactly(folder, format, piece, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", piece)
    aq.quantize_checkpoint(folder, tmp_path / "out", format=format)
    assert_same_values(aq.load(tmp_path / "out"), aq.load(folder))
    aq.dequantize_checkpoint(tmp_path / "out", tmp_path / "floats")
    np.testing.assert_array_equal(aq.load(tmp_path / "floats")[DOWN], floats(aq.load(folder)[DOWN]))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"_scales": None}, "_scales is missing"),
        ({"_blocks": np.zeros((4, 64, 3, 8), "u1")}, "the config implies"),
        ({"_scales": np.full((4, 64, 3), 255, "u1")}, "NaN"),
    ],
)
def test_an_inconsistent_layer_is_named(folder, arrays, cause, tmp_path):
    with pytest.raises(aq.AnyquantError, match=f"{DOWN}: .*{cause}"):
        aq.load(altered(folder, tmp_path, {DOWN + end: x for end, x in arrays.items()}))
