"""The recipes of FP8 and FP4 training, beside torchao and TransformerEngine."""

import copy
import os
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyquant as aq
from anyquant_plugins.models.frameworks.fp8_recipes import RECIPES

pytestmark = pytest.mark.needs("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def uneven(*shape):
    """Return values whose magnitudes differ along both axes, so that a wrong block shows."""
    return torch.randn(shape) * torch.randn(shape[-1]).exp() * torch.randn(*shape[:-1], 1).exp()


def results_of(model, x, upstream):
    y = model(x := x.clone().requires_grad_())
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    return y, *torch.autograd.grad(y, [x, *parameters], upstream)


def assert_equal_to_rounding(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert aq.error(theirs, ours).sqnr_db > 120


@pytest.mark.needs("torchao")
@pytest.mark.parametrize(("recipe", "name"), [("current", "tensorwise"), ("rowwise", "rowwise")])
def test_gradients_are_those_of_torchao_s_emulation(recipe, name):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model, x, upstream = nn.Sequential(nn.Linear(96, 48)), uneven(4, 16, 96), uneven(4, 16, 48)
    config = replace(Float8LinearConfig.from_recipe_name(name), emulate=True)
    theirs = convert_to_float8_training(copy.deepcopy(model), config=config)
    found = results_of(aq.prepare_fp8(model, recipe=recipe), x, upstream)
    assert_equal_to_rounding(found, results_of(theirs, x, upstream))


@pytest.fixture
def reference(monkeypatch):
    """TransformerEngine's reference quantizers, which are plain Torch, without its CUDA parts."""
    if not (installed := os.environ.get("TRANSFORMER_ENGINE_FOLDER")):
        pytest.skip("TRANSFORMER_ENGINE_FOLDER must name where pip --target put transformer_engine")
    package = "transformer_engine.pytorch"
    dtypes = MagicMock(cast=lambda dtype: dtype)
    bases = SimpleNamespace(QuantizedTensorStorage=object, Quantizer=object)
    for name, module in {
        "custom_recipes": MagicMock(),
        "constants": SimpleNamespace(DType=dtypes),
        "quantized_tensor": bases,
    }.items():
        monkeypatch.setitem(sys.modules, f"{package}.{name}", module)
    folder = Path(installed, *package.split("."))
    names = {}
    for file in ("reference_current_scaling.py", "reference_nvfp4.py"):
        names |= runpy.run_path(str(folder / "custom_recipes" / file))
    return SimpleNamespace(**names)


def three_products(x, weight, upstream, of_input, of_weight, of_gradient):
    """Each function rounds a matrix along its rows, and is told whether that is a transpose."""
    return (
        of_input(x, False) @ of_weight(weight, False).T,
        of_gradient(upstream, False) @ of_weight(weight.T, True).T,
        of_gradient(upstream.T, True) @ of_input(x.T, True).T,
    )


@pytest.mark.parametrize(("recipe", "run", "height"), [("blockwise", 128, 128), ("mxfp8", 32, 1)])
def test_the_fp8_block_recipes_follow_transformer_engine(reference, recipe, run, height):
    """It has a reference for the scale of a block, and documents which values form the blocks."""

    def rounding(height):
        def rounded(x, is_transpose):
            blocks = x.reshape(-1, height, x.shape[1] // run, run)
            scale, inverse, _ = reference._scale_from_amax_tensor(
                x.dtype,
                blocks.abs().amax((1, 3), True),
                torch.float8_e4m3fn,
                eps=0.0,
                pow_2_scales=True,
            )
            return ((blocks * scale).to(torch.float8_e4m3fn).float() * inverse).reshape(x.shape)

        return rounded

    layer, x, upstream = nn.Linear(256, 384, bias=False), uneven(128, 256), uneven(128, 384)
    layer.weight.data = weight = uneven(384, 256)
    expected = three_products(x, weight, upstream, rounding(1), rounding(height), rounding(1))
    assert_equal_to_rounding(
        results_of(aq.prepare_fp8(layer, recipe=recipe), x, upstream), expected
    )


def test_nvfp4_follows_transformer_engine(reference):
    """Its reference has no stochastic rounding, and any random signs may precede its rotation."""
    from anyquant_plugins.precisions.hadamard.rotation import sign_bytes

    quantizer = reference.NVFP4QuantizerRef
    signs = torch.tensor([-1.0 if byte >= 128 else 1.0 for byte in sign_bytes(16)])
    rotation = (
        signs[:, None] * quantizer._build_hadamard_matrix(16, "cpu", torch.float32, False) / 4
    )

    def rounding(height):
        def rounded(x, is_transpose):
            if is_transpose and height == 1:
                x = (x.reshape(-1, 16) @ rotation).reshape(x.shape)
            amax = x.abs().max()
            codes, scales = quantizer._quantize_blockwise_reference(
                x.contiguous(), amax, 16, height, pow_2_scales=False, eps=0.0
            )
            levels = reference.cast_from_fp4x2(codes, torch.float32)
            return levels * scales.float().repeat_interleave(16, 1) * amax / (6 * 448)

        return rounded

    layer, x, upstream = nn.Linear(64, 96, bias=False), uneven(32, 64), uneven(32, 96)
    layer.weight.data = weight = uneven(96, 64)
    expected = three_products(x, weight, upstream, rounding(1), rounding(16), rounding(1))
    nearest = aq.FP8Config("nvfp4"), aq.FP8Config("nvfp4-h16")
    model = aq.prepare_fp8(layer, recipe="nvfp4", backward=nearest)
    assert_equal_to_rounding(results_of(model, x, upstream), expected)


def test_nvfp4_rounds_only_gradients_stochastically():
    layer = aq.prepare_fp8(nn.Linear(32, 32, bias=False), recipe="nvfp4")
    x, upstream = torch.randn(21, 32), torch.randn(21, 32)
    outputs, gradients, _ = zip(*(results_of(layer, x, upstream) for _ in range(64)), strict=True)
    assert all(torch.equal(y, outputs[0]) for y in outputs)
    exact = upstream @ layer.weight.detach()
    averaged = aq.error(exact, torch.stack(gradients).mean(0)).sqnr_db
    assert averaged > aq.error(exact, gradients[0]).sqnr_db + 12


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_layer_saves_half_as_much_of_its_input_as_in_bfloat16(recipe):
    def saved_bytes(layer, rows):
        sizes, x = [], torch.randn(rows, 256, dtype=torch.bfloat16, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            layer(x)
        return sum(sizes)

    plain = nn.Linear(256, 256, dtype=torch.bfloat16)
    layers = aq.prepare_fp8(copy.deepcopy(plain), recipe=recipe), plain
    ours, floats = (saved_bytes(layer, 256) - saved_bytes(layer, 128) for layer in layers)
    assert ours / floats <= {"nvfp4": 4.5, "mxfp8": 8.25, "blockwise": 8.0625}.get(recipe, 8) / 16


@pytest.mark.versions
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_odd_shapes_compiled_and_checkpointed_alike(recipe):
    def run(wrap):
        torch.manual_seed(0)
        layers = nn.Conv1d(6, 10, 3), nn.Linear(7, 21), nn.ReLU(inplace=True), nn.Linear(21, 5)
        model = aq.prepare_fp8(nn.Sequential(*layers), recipe=recipe)
        wrapped, gradients = wrap(model), []
        for size in (3, 5, 2):
            wrapped(torch.randn(size, 6, 9)).square().sum().backward()
            gradients += [parameter.grad.clone() for parameter in model.parameters()]
        return gradients

    expected = run(lambda model: model)
    torch.compiler.reset()
    compiled = run(lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"))
    recomputed = run(lambda model: lambda x: checkpoint(model, x, use_reentrant=False))
    torch.testing.assert_close([compiled, recomputed], [expected] * 2)


def test_weights_are_configured_apart_from_inputs():
    weights = aq.FP8Config("e5m2", "per_channel", delayed_scaling=None)
    layer, x = nn.Linear(16, 8, bias=False), torch.randn(4, 16)
    expected = aq.fake_quantize(x, "fp8_e4m3") @ aq.fake_quantize(layer.weight, "fp8_e5m2-row").T
    torch.testing.assert_close(
        aq.prepare_fp8(layer, recipe="current", weights=weights)(x), expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "mxfp9"}, "mxfp8"),
        ({"weights": "e4m3"}, "FP8Config"),
        ({"backward": (aq.FP8Config(),) * 3}, "pair"),
    ],
)
def test_wrong_options_leave_the_model_alone(options, message):
    with pytest.raises(aq.OptionError, match=message):
        aq.prepare_fp8(layer := nn.Linear(16, 8), **options)
    assert type(layer) is nn.Linear


def test_a_channel_s_axis_is_counted_in_the_input_s_own_shape():
    layer, x = nn.Linear(16, 8, bias=False), uneven(3, 4, 16)
    expected = (
        aq.fake_quantize(x, "fp8_e4m3-ch1") @ aq.fake_quantize(layer.weight, "fp8_e4m3-ch1").T
    )
    aq.prepare_fp8(layer, forward=aq.FP8Config(scaling="per_channel", channel_dim=1))
    torch.testing.assert_close(layer(x), expected)


def test_an_input_beyond_float16_overflows_under_autocast():
    with torch.autocast("cpu", torch.float16):
        assert not aq.prepare_fp8(nn.Linear(16, 8))(1e6 * torch.eye(16)).isfinite().any()


def test_a_scale_rule_needs_scales_that_are_powers_of_two():
    with pytest.raises(aq.OptionError, match="scale_rule is for powers of two"):
        aq.FP8Config("e4m3", scale_rule="rceil")
