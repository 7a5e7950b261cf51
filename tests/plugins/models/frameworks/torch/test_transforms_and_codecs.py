"""Transforms and codecs in Torch: gradients, packed layers and calibrated methods."""

import copy

import pytest
import torch
from torch import nn

import anyquant as aq
from anyquant import extend as ax
from anyquant.dispatch.transforms import transformed
from anyquant.registry.entries import registry
from example_plugins import Shear

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


@pytest.fixture(autouse=True)
def registered():
    torch.manual_seed(0)
    aq.register("transform", "shear", Shear)
    yield
    registry().remove("aq.register")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["int4-row-h32", "int4-row-hrow", "int4-row-shear8"])
def test_the_gradient_is_straight_through_between_the_two_transforms(name, compiled):
    scheme, upstream = aq.get_scheme(name), torch.randn(4, 96)
    x, scale = torch.randn(4, 96, requires_grad=True), torch.full((4, 1), 0.15, requires_grad=True)
    forward = transformed(torch.eye(96), scheme)
    inner = aq.fake_quantize(x @ forward, scheme.plain, params=aq.Params(scale))
    expected = torch.autograd.grad(inner @ forward.inverse(), (x, scale), upstream)

    def rounded(x, scale):
        return aq.fake_quantize(x, name, params=aq.Params(scale))

    rounded = torch.compile(rounded, backend="aot_eager", fullgraph=True) if compiled else rounded
    found = torch.autograd.grad(rounded(x, scale), (x, scale), upstream)
    assert not torch.allclose(expected[0], upstream, atol=0.1)  # Some values are clipped.
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_a_codec_passes_the_whole_gradient():
    x, upstream = torch.randn(4, 64, requires_grad=True), torch.randn(4, 64)
    torch.testing.assert_close(
        torch.autograd.grad(aq.fake_quantize(x, "trellis2"), x, upstream)[0], upstream
    )


@pytest.mark.parametrize("batch", [1, 200])
@pytest.mark.parametrize(
    ("scheme", "activations"),
    [
        ("int4-g32-h64", None),
        ("int8-row-shear8", "int8-row"),
        ("int4-row-hrow", "int4-row-hrow"),
        ("trellis3", None),
        ("binary-row", None),
    ],
)
def test_a_packed_layer_acts_as_its_decoded_weight_does(scheme, activations, batch, tmp_path):
    layer, x = nn.Linear(192, 24), torch.randn(batch, 192, requires_grad=True)
    weight = aq.quantize(
        layer.weight.detach(),
        scheme,
        method="mse",
        **({"negative_scales": False} if activations else {}),
    )
    model = aq.quantize_model(copy.deepcopy(layer), scheme, activations=activations)
    aq.save_model(model, tmp_path / "m.safetensors")
    model = aq.load_model(nn.Linear(192, 24), tmp_path / "m.safetensors")
    rounded = aq.fake_quantize(x, activations) if activations else x
    expected, upstream = (
        nn.functional.linear(rounded, weight.dequantize(), layer.bias),
        torch.randn(batch, 24),
    )
    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        torch.testing.assert_close(run(x), expected, atol=1e-4, rtol=1e-4)
        gradients = [
            torch.autograd.grad(y, x, upstream, retain_graph=True) for y in (run(x), expected)
        ]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    torch.compiler.reset()


def problem():
    """A layer whose inputs have a few strong directions, as a transformer's have."""
    layer = nn.Sequential(nn.Linear(256, 64, bias=False))
    return layer, torch.randn(2048, 256) @ (
        torch.randn(256, 256) / torch.arange(1, 257)[:, None] ** 0.7
    )


def output_error(layer, x, scheme, **options):
    with torch.no_grad():
        return (
            (aq.quantize_model(copy.deepcopy(layer), scheme, **options)(x) - layer(x))
            .square()
            .mean()
        )


@pytest.mark.parametrize("method", ["gptq", "compensated"])
@pytest.mark.parametrize(
    "scheme", ["int3-g64-h64", "int3-row-shear8", "trellis3", "trellis2-g128-h128"]
)
def test_calibration_helps_transforms_and_codecs(scheme, method):
    layer, x = problem()
    calibrated = output_error(layer, x, scheme, method=method, calibration=[x])
    assert calibrated < 0.5 * output_error(layer, x, scheme)


class Shrinking(ax.LayerMethod):
    def __init__(self, factor=0.5):
        self.factor = factor

    def solve(self, problem):
        return aq.quantize(problem.weight * self.factor, problem.scheme)


@pytest.mark.parametrize(
    "arguments",
    [
        {"method": Shrinking, "factor": 0.25},
        {"method": Shrinking(0.25)},
        {"method": "shrinking", "factor": 0.25},
    ],
)
def test_a_layer_method_is_given_as_a_class_an_object_or_a_name(arguments):
    aq.register("layer_method", "shrinking", Shrinking)
    layer, x = problem()
    expected = aq.fake_quantize(layer[0].weight.detach() * 0.25, "int8-row")
    assert torch.equal(
        aq.quantize_model(layer, "int8-row", calibration=[x], **arguments)[0].weight, expected
    )


def test_a_layer_method_is_refused_without_data_or_with_stray_options():
    layer, x = problem()
    with pytest.raises(aq.CalibrationError, match="Shrinking needs calibration data"):
        aq.quantize_model(layer, method=Shrinking)
    with pytest.raises(aq.OptionError, match="when you create it"):
        aq.quantize_model(layer, method=Shrinking(), factor=1, calibration=[x])


@pytest.mark.parametrize("method", ["gptq", "awq", "compensated"])
def test_a_preset_whose_mse_takes_no_importance_is_calibrated_with_a_notice(method):
    aq.register("scheme", "own", aq.Scheme(aq.Int(4), (32,)))
    aq.register(
        "method", "own:mse", lambda blocks: ax.params_from_range(*blocks.range, blocks.scheme)
    )
    layer, x = problem()
    with pytest.warns(aq.AnyquantWarning, match="takes no importance"):
        calibrated = output_error(layer, x, "own", method=method, calibration=[x])
    assert calibrated <= output_error(layer, x, "own")


def test_widths_are_checked_before_any_work():
    model = nn.Sequential(nn.Linear(64, 48), nn.Linear(48, 8))
    with pytest.raises(aq.ShapeError, match=r"1: .* width 48"):
        aq.quantize_model(model, "trellis2")
    with pytest.raises(aq.ShapeError, match="the input of 1"):
        aq.quantize_model(model, "int8-row", activations="int8-row-h64")


@pytest.mark.needs("onnx")
def test_onnx_refuses_a_transform(tmp_path):
    model = aq.quantize_model(nn.Sequential(nn.Linear(64, 48)), "int8-row-h16")
    with pytest.raises(aq.SchemeError, match="cannot hold the transform"):
        aq.export_model(model, tmp_path / "m.onnx", example=torch.ones(2, 64))
