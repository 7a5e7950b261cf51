"""A convolution of 8-bit weights and inputs gives the outputs of its decoded floats."""

import copy

import pytest
import torch
from torch import nn

import anyquant as aq
from anyquant_plugins.models.frameworks.torch import convolution, operators

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


def packed(scheme="int8-row", activations="uint8", **geometry):
    layer, x = nn.Conv2d(32, 64, (3, 2), **geometry), torch.randn(2, 32, 9, 8) + 0.5
    options = {
        "method": "minmax",
        "convention": "signed_extreme",
        "activations": activations,
        "calibration": [x],
    }
    return aq.quantize_model(layer.requires_grad_(False), scheme, **options), x


def in_floats(layer, x):
    return layer(x.clone().requires_grad_()).detach()


@pytest.mark.parametrize(
    "schemes", [("int8-row", "uint8"), ("int8", "int8"), ("int8-row", "int8-asym")], ids=str
)
@pytest.mark.parametrize(
    "geometry",
    [{}, {"padding": (2, 1), "stride": 2, "bias": False}, {"dilation": 2, "groups": 4}],
    ids=str,
)
def test_integers_give_the_outputs_of_floats(monkeypatch, schemes, geometry):
    if not convolution._is_exact():
        pytest.skip("oneDNN has no exact integer sums on this processor")
    layer, x = packed(*schemes, **geometry)
    expected = in_floats(layer, x)
    monkeypatch.setattr(operators, "decode", None)
    found = layer(x)
    assert found.is_contiguous()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "geometry", [{"padding": "valid"}, {"padding": 1, "padding_mode": "reflect"}]
)
def test_other_paddings_are_left_to_floats(geometry):
    layer, x = packed(**geometry)
    assert torch.equal(layer(x), in_floats(layer, x))


def test_a_nan_spreads_as_in_floats():
    layer, x = packed()
    x[1, 3, 0, 0] = torch.nan
    assert layer(x).isnan().sum(dim=(1, 2, 3)).tolist() == [0, 64]


def test_loading_other_weights_changes_the_outputs():
    (layer, x), (other, _) = packed(), packed()
    layer(x)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(x), other(x))
    assert torch.equal(copy.deepcopy(layer)(x), other(x))
