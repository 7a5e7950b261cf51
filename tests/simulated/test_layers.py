"""Quantized layers on a device give the CPU's outputs, and never wait in their steady state."""

import copy

import pytest
import torch
from torch import nn

import anyquant as aq
from anyquant_backends.kernels import self_check
from anyquant_plugins.models.frameworks.torch import cuda_products, device_products
from simulated_device import DEVICE, watching

pytestmark = pytest.mark.needs("torch")


def assert_near(found, expected):
    """bfloat16 has 8 bits, and may round an input to the next code."""
    least = 30 if expected.dtype == torch.bfloat16 else 100
    assert (found.dtype, found.device) == (expected.dtype, DEVICE)
    assert aq.error(expected.float(), found.cpu().float()).sqnr_db > least


def steady_call(model, *inputs):
    """Compare a layer on the device with itself on the CPU, and return the log of a later call."""
    expected, moved = model(*inputs), copy.deepcopy(model).to(DEVICE)
    inputs = [x.to(DEVICE) for x in inputs]
    moved(*inputs)
    with watching() as log:
        found = moved(*inputs)
    assert not log.waits
    assert_near(*(y[0] if isinstance(y, tuple) else y for y in (found, expected)))
    return log


def linear(scheme, activations=None, dtype=torch.float32, shape=(256, 128), rows=4):
    model, x = (
        nn.Sequential(nn.Linear(*shape, dtype=dtype)),
        torch.randn(rows, shape[0], dtype=dtype),
    )
    is_static = activations in ("int8", "uint8", "int8-asym", "fp8_e4m3", "nvfp4")
    options = {"calibration": [x], "method": "minmax"} if is_static else {}
    return aq.quantize_model(model, scheme, activations=activations, **options), x


@pytest.mark.usefixtures("with_or_without_cupy")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("scheme", "activations"),
    [
        *((scheme, None) for scheme in ("int4-g64", "int8-row", "nf4", "nvfp4", "mxfp4", "q4_k")),
        *((scheme, None) for scheme in ("int4-g64-h64", "trellis3", "fp8_e4m3-128x128")),
        *(("int8-row", own) for own in ("int8-row", "int8-asym", "int8-g32", "int4-g64-h64")),
        ("fp8_e4m3-row", "fp8_e4m3"),
        ("nvfp4", "nvfp4"),
        ("mxfp4", "mxfp4"),
    ],
)
def test_a_linear_layer_never_waits(scheme, activations, dtype):
    steady_call(*linear(scheme, activations, dtype, (256, 16)))


@pytest.mark.usefixtures("with_or_without_cupy")
@pytest.mark.parametrize(
    ("build", "shapes", "activations"),
    [
        (lambda: nn.Conv2d(16, 16, 3), [(2, 16, 5, 5)], "int8-row"),
        (lambda: nn.MultiheadAttention(32, 2), [(5, 2, 32)] * 3, None),
        (lambda: nn.GRUCell(32, 32), [(5, 32)], None),
    ],
    ids=["convolution", "attention", "recurrent"],
)
def test_other_layers_never_wait(build, shapes, activations):
    model = aq.quantize_model(build(), "int8-row", activations=activations)
    steady_call(model, *map(torch.randn, shapes))


@pytest.mark.usefixtures("with_or_without_cupy")
@pytest.mark.parametrize("scheme", ["int8-row", "int4-g32", "q4_k"])
def test_an_embedding_never_waits_and_still_refuses_a_wrong_index(scheme):
    model = aq.quantize_model(nn.Sequential(nn.Embedding(40, 256)), scheme, include="0")
    steady_call(model, torch.tensor([[3, 39], [0, 3]]))
    for index in (40, -1):
        with pytest.raises(RuntimeError, match="outside an embedding of 40 rows"):
            model.to(DEVICE)(torch.tensor([index], device=DEVICE))


@pytest.mark.parametrize(
    ("scheme", "activations", "capability", "operator"),
    [
        ("int4-g32", None, 80, "addmm"),
        *(("int8-row", own, 80, "_int_mm") for own in ("int8-row", "int8-asym", "uint8-asym-row")),
        ("int8", "int8", 80, "_int_mm"),
        ("int8-row", "int8-row", 0, "addmm"),
        ("fp8_e4m3", "fp8_e4m3", 89, "_scaled_mm_v2"),
        ("fp8_e4m3", "fp8_e4m3", 80, "addmm"),
        ("fp8_e4m3-row", "fp8_e4m3", 90, "_scaled_mm_v2"),
        ("fp8_e4m3-row", "fp8_e4m3-row", 90, "_scaled_mm_v2"),
        ("fp8_e4m3-128x128", "fp8_e4m3-g128", 90, "_scaled_mm_v2"),
        ("fp8_e4m3-128x128", "fp8_e4m3-g128", 100, "addmm"),
        ("mxfp8", "mxfp8", 100, "_scaled_mm_v2"),
        ("nvfp4", "nvfp4", 100, "_scaled_mm_v2"),
        ("nvfp4", "nvfp4", 90, "addmm"),
    ],
)
def test_torch_s_product_is_used_where_the_device_has_it(
    gpu, scheme, activations, capability, operator
):
    gpu(capability)
    log = steady_call(*linear(scheme, activations, torch.bfloat16))
    assert [name for name in log.operators if "mm" in name] == [operator]


@pytest.mark.parametrize("shape", [(40, 24), (96, 20), (100, 16), (200, 128)], ids=str)
@pytest.mark.parametrize("rows", [0, 1, 17, 70])
@pytest.mark.parametrize(
    "schemes", [("int4-g32", None), ("int8-row", "int8-asym-row"), ("fp8_e4m3-row", "fp8_e4m3-row")]
)
def test_any_shape_runs(gpu, schemes, rows, shape):
    model, x = linear(*schemes, torch.bfloat16, shape, rows)
    if rows:
        steady_call(model, x)
    assert model.to(DEVICE)(x.to(DEVICE)).shape == (rows, shape[1])


@pytest.mark.parametrize("activations", ["int8", "int8-row", "fp8_e4m3", "fp8_e4m3-row"])
def test_nan_reaches_only_its_own_row(gpu, activations):
    model, x = linear(activations.partition("-")[0] + "-row", activations)
    x[1, 5], x[2, 7] = torch.nan, torch.inf
    finite = model.to(DEVICE)(x.to(DEVICE)).isfinite().cpu()
    assert finite.sum(dim=1).tolist() == [128, 0, 0, 128]


@pytest.mark.parametrize("scheme", ["int4-g32", "uint4-asym-g128", "q4_1", "q4_k", "int4-g64-h64"])
def test_a_few_rows_are_multiplied_by_the_codes_as_they_now_are(gpu, scheme):
    gpu(cupy=True)
    (model, x), (other, _) = (linear(scheme, None, torch.bfloat16, (256, 16)) for _ in range(2))
    assert not [name for name in steady_call(model, x).operators if "mm" in name]
    model.to(DEVICE)(x.to(DEVICE))
    model.load_state_dict(other.state_dict())
    assert_near(model(x.to(DEVICE)), other(x))


def test_a_product_that_fails_its_check_gives_way_with_one_warning(gpu, monkeypatch):
    monkeypatch.setattr(self_check, "PROBLEMS", {})
    monkeypatch.setattr(cuda_products, "_scales", lambda *_: 1 / 0)
    monkeypatch.setattr(cuda_products, "multiply_int8", lambda a, b: -torch._int_mm(a, b))
    with pytest.warns(aq.AnyquantWarning, match="Please report") as warned:
        logs = [
            steady_call(*linear(scheme, scheme, torch.bfloat16))
            for scheme in ("fp8_e4m3-row", "int8-row")
        ]
    assert len(warned) == 1
    assert all("addmm" in log.operators for log in logs)
    assert sorted(self_check.PROBLEMS.values()) == [
        "ZeroDivisionError: division by zero",
        "it differs from the reference",
    ]
    self_check.PROBLEMS.clear()


@pytest.mark.parametrize("scheme", ["nf4", "int4-g64-h64"])
def test_a_weight_is_decoded_a_panel_at_a_time_in_both_passes(gpu, monkeypatch, scheme):
    monkeypatch.setattr(device_products, "_PANEL", 256 * 32)
    model, x = linear(scheme)
    assert steady_call(model, x).operators["addmm"] == 4
    (expected,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)
    loss = model.to(DEVICE)(x := x.detach().to(DEVICE).requires_grad_()).square().sum()
    with watching() as log:
        (found,) = torch.autograd.grad(loss, x)
    assert (log.operators["mm"], log.waits) == (4, {})
    assert_near(found, expected)


@pytest.mark.parametrize(
    "schemes", [("int4-g32", None), ("int8-row", "int8-asym"), ("nf4", "nvfp4")]
)
def test_a_compiled_layer_never_waits(gpu, schemes):
    model, x = linear(*schemes, torch.bfloat16)
    expected, x = model(x), x.to(DEVICE)
    compiled = torch.compile(model.to(DEVICE), fullgraph=True, backend="aot_eager")
    compiled(x)
    with watching() as log:
        found = compiled(x)
    assert not log.waits
    assert_near(found, expected)


def test_what_a_propagating_call_cannot_raise_becomes_nan(gpu):
    x, scheme = torch.tensor([[1.0], [1e9]]), aq.get_scheme("int4-row", scale_dtype="fp16")
    with pytest.raises(aq.ScaleError):
        aq.quantize(x.to(DEVICE), scheme)
    values = aq.quantize(x.to(DEVICE), scheme, nonfinite="propagate").dequantize()
    assert values.isfinite().flatten().tolist() == [True, False]
