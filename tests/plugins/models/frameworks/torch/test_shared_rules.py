"""Rules that hold for a model's layers whether or not calibration data reaches them."""

import pytest
import torch
from torch import nn

import anyquant as aq

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.versions,
    pytest.mark.filterwarnings("ignore::anyquant.AnyquantWarning"),
]


class Siblings(nn.Module):
    """gate_proj and up_proj are fused by name. ``other`` shares an input with the first of them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mlp = nn.ModuleDict({x: nn.Linear(32, 16) for x in ("gate_proj", "other", "up_proj")})
        for power, name in enumerate(("gate_proj", "up_proj", "other")):
            self.mlp[name].weight.data *= 4**power

    def forward(self, x):
        return self.mlp.gate_proj(x) + self.mlp.other(x) + self.mlp.up_proj(x.flip(-1))


@pytest.mark.parametrize("method", ["mse", "gptq"])
@pytest.mark.parametrize(("scheme", "activations"), [("nvfp4", None), ("fp8", "fp8-row")])
def test_names_decide_which_layers_share_a_tensor_scale(method, scheme, activations):
    data = [torch.randn(64, 32)] if method == "gptq" else None
    model = aq.quantize_model(
        Siblings(), scheme, method=method, activations=activations, calibration=data
    )
    gate, other, up = (layer.weight_quantizer.tensor for layer in model.mlp.values())
    gate, other, up = (
        float((q.parts["scale"] if q.scheme.tensor_scale else q).scale) for q in (gate, other, up)
    )
    assert gate == up < other / 2


@pytest.mark.parametrize("allowed", [True, False])
def test_negative_scales_apply_to_layers_that_get_no_data(allowed):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(16, 32),
        nn.TransformerEncoderLayer(32, 2, 32, batch_first=True),
        *(nn.Linear(32, 32) for _ in range(2)),
    ).eval()
    model[1].self_attn.add_zero_attn = True  # It then bypasses its projections.
    model[3].weight = model[2].weight
    tokens = [torch.randint(16, (4, 16))]
    aq.quantize_model(
        model, "int4-g16", method="gptq", calibration=tokens, include="0", negative_scales=allowed
    )
    for name in ("0", "1.self_attn.out_proj", "1.linear1", "2"):
        scale = model.get_submodule(name).weight_quantizer.tensor.scale
        assert bool((scale < 0).any()) == allowed, name


def test_errors_of_a_model_that_is_one_layer_start_with_their_cause():
    layer = nn.Linear(32, 4)
    layer.weight.data[0, 0] = torch.nan
    for call in (aq.quantize_model, aq.prepare_qat):
        with pytest.raises(aq.NonFiniteError, match=r"^1 value is NaN"):
            call(layer, "int8-row")
    with pytest.raises(aq.NonFiniteError, match=r"^the input of the model: "):
        aq.quantize_model(
            nn.Linear(32, 4), activations="int8", calibration=[torch.full((2, 32), torch.inf)]
        )
