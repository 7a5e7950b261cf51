"""``compare`` measures an equalized layer against the weight that was rounded."""

import pytest
import torch

import anyquant as aq
from anyquant_plugins.models.evaluation.weight_errors import compare_output
from tiny_models import write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")

READERS = {
    "self_attn.q_proj": "input_layernorm",
    "self_attn.k_proj": "input_layernorm",
    "mlp.gate_proj": "post_attention_layernorm",
}


def sqnrs(source, output):
    comparison = compare_output(str(source), str(output), lambda *_: None)
    return {x.name: x.error.sqnr_db for x in comparison.results[0].layers}, comparison.notices


@pytest.mark.parametrize("format", ["anyquant", "compressed-tensors"])
@pytest.mark.parametrize("scheme", ["int8-row", "int4-g32"])
def test_moved_factors_are_no_error(tmp_path, scheme, format):
    source = write_language_model(tmp_path / "source", hidden_size=64, intermediate_size=128)
    data = {"calibration": write_text(tmp_path / "text.txt"), "samples": 4, "seq_len": 32}
    out, plain = tmp_path / "out", tmp_path / "plain"
    aq.quantize_checkpoint(source, out, scheme, method="smoothquant", format=format, **data)
    aq.quantize_checkpoint(source, plain, scheme, format=format)
    reported, (notice,) = sqnrs(source, out)
    assert "under the same factors" in notice

    old, new = (aq.load(folder, backend="torch") for folder in (source, out))
    for layer, norm in READERS.items():
        layer, norm = (f"model.layers.1.{name}.weight" for name in (layer, norm))
        scaled = old[layer].double() * old[norm].double() / new[norm].double()
        assert not torch.allclose(scaled, old[layer].double(), rtol=0.1)
        noise = scaled - new[layer].dequantize("float32")
        expected = 20 * torch.log10(scaled.norm() / noise.norm()).item()
        assert reported[layer] == pytest.approx(expected, abs=0.4)
    # The rows of v_proj and up_proj are scaled too, by factors that no norm reveals.
    assert reported == pytest.approx(sqnrs(source, plain)[0], abs=4)
