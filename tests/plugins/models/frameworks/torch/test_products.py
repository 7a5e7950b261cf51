"""Packed layers multiply by their codes, and give what the decoded weights would."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import anyquant as aq
from anyquant_plugins.models.frameworks.torch import operators, products

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.versions,
    pytest.mark.filterwarnings("error::anyquant.AnyquantWarning"),
]

SCHEMES = ["int4-g128", "int4-asym-g32", "int8-row", "int3-g64", "fp8-row", "nf4", "nvfp4", "q4_k"]
SHAPES = [(256,), (1, 256), (2, 3, 256), (5, 30, 256), (0, 256)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def never_decoded(monkeypatch):
    """Make decoding a whole weight fail. Call the result to get the real function."""
    decode = operators.decode
    monkeypatch.setattr(operators, "decode", None)
    return lambda layer: decode(layer.weight_quantizer.tensor, None)


def packed(scheme="int4-g32", inputs=256, outputs=72, **options):
    return aq.quantize_model(nn.Linear(inputs, outputs), scheme, **options)


def decoded(layer):
    return layer.weight_quantizer.tensor.dequantize("float32")


def in_doubles(x, weight, bias):
    return functional.linear(x.double(), weight.double(), bias.double()).to(x.dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_layer_gives_the_decoded_product_without_decoding(scheme, never_decoded, monkeypatch):
    monkeypatch.setattr(products, "_PANEL", 0)
    monkeypatch.setattr(products, "_LEAST_PANEL_ROWS", 32)
    layer = packed(scheme)
    for shape in SHAPES[:-1]:
        x = torch.randn(shape)
        expected = in_doubles(x, never_decoded(layer), layer.bias)
        torch.testing.assert_close(layer(x), expected)
        with torch.inference_mode():
            torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_layer_computes_in_the_model_s_dtype(dtype, shape):
    layer, x = packed().to(dtype), torch.randn(shape).to(dtype)
    found, expected = layer(x), in_doubles(x, decoded(layer), layer.bias)
    step = max(4 * torch.finfo(dtype).eps, 1e-6)
    torch.testing.assert_close(found, expected, rtol=0, atol=step)


@pytest.mark.parametrize("batch", [13, 16, 33, 130])
@pytest.mark.parametrize(
    ("scheme", "inputs"),
    [("int4-g32", 4128), ("int3-row", 22), ("fp8-row", 255), ("q4_k", 256), ("tcq2", 256)],
)
def test_many_bfloat16_inputs_are_summed_in_float32(scheme, inputs, batch):
    layer = packed(scheme, inputs, 37).bfloat16()
    x = torch.randn(inputs, batch).bfloat16().T
    x[1, -1] = torch.nan
    expected = in_doubles(x, decoded(layer), layer.bias)
    torch.testing.assert_close(layer(x), expected, rtol=2**-7, atol=2**-7, equal_nan=True)


@pytest.mark.parametrize("batch", [2, 140])
@pytest.mark.parametrize("activations", [None, "int8-row"])
def test_inputs_need_not_be_contiguous(batch, activations):
    layer, wide = packed("int8-row", activations=activations), torch.randn(512, batch)
    for x in (wide.T[:, ::2], wide[:256, 0].expand(batch, 256), (wide[:256] * 1j).conj().imag.T):
        assert torch.equal(layer(x), layer(x.resolve_neg().contiguous()))


def test_weight_only_layers_keep_their_inputs_precision():
    layer, x = packed("int8-row"), torch.randn(1, 256)
    x[0, 0] = 1e4  # Rounding the input would erase all the other values.
    with torch.no_grad():
        torch.testing.assert_close(layer(x), in_doubles(x, decoded(layer), layer.bias))


@pytest.mark.parametrize("batch", [1, 140])
def test_nan_reaches_only_its_own_row(batch):
    layer, x = packed(inputs=100), torch.randn(batch + 1, 100)
    x[0, 99] = torch.nan
    assert layer(x).isnan().all(1).tolist() == layer(x).isnan().any(1).tolist()
    assert layer(x).isnan().any(1).tolist() == [True] + [False] * batch


def test_misfits_raise_as_in_a_float_layer():
    for x in (torch.randn(2, 255), torch.randn(2, 256).double(), torch.ones(2, 256).long()):
        with pytest.raises(RuntimeError):
            packed()(x)


def test_a_buffer_of_the_wrong_size_is_never_read():
    layer = packed()
    layer.weight_quantizer.codes = layer.weight_quantizer.codes[:100].clone()
    with pytest.raises(aq.ShapeError, match="buffers do not hold"):
        layer(torch.randn(1, 256))


def test_a_layer_follows_its_buffers():
    layer, other, x = packed(), packed(), torch.randn(1, 256)
    layer(x)
    for assign in (False, True):
        layer.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        assert torch.equal(layer(x), other(x))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), other(x))
    assert layer.to("meta")(x.to("meta")).shape == (1, 72)


def test_threads_may_share_a_layer_and_their_number_changes_nothing():
    layer, inputs = packed(inputs=512, outputs=512), torch.randn(64, 3, 512)
    expected, threads = [layer(x) for x in inputs], torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        with ThreadPoolExecutor(4) as pool:
            assert all(map(torch.equal, pool.map(layer, inputs), expected))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("batch", [1, 6, 140])
@pytest.mark.parametrize("activations", ["int8-row", "uint8-row", "int8", "int8-asym"])
@pytest.mark.parametrize("scheme", ["int8-row", "uint8-row", "int4-g64", "nf4"])
def test_rounded_inputs_give_the_product_of_both_roundings(scheme, activations, batch):
    calibration = None if activations.endswith("row") else [torch.randn(64, 256)]
    layer = packed(scheme, activations=activations, calibration=calibration)
    x = 1.5 * torch.randn(batch, 256)
    found, expected = (x.clone().requires_grad_() for _ in range(2))
    reference = in_doubles(layer.input_quantizer(expected), decoded(layer), layer.bias)
    torch.testing.assert_close(out := layer(found), reference)
    (out.square().sum() + reference.square().sum()).backward()
    torch.testing.assert_close(found.grad, expected.grad)


@pytest.mark.parametrize("activations", ["int8-row", "uint8-row", "int8-asym"])
def test_the_integer_product_of_a_gpu_gives_the_outputs_of_the_cpu_kernels(
    activations, never_decoded, monkeypatch
):
    calibration = None if activations.endswith("row") else [torch.randn(64, 256)]
    layer, x = (
        packed("int8-row", activations=activations, calibration=calibration),
        torch.randn(3, 8, 256),
    )
    expected = layer(x)
    monkeypatch.setattr(products._ProductPlan, "addresses", lambda *_: None)
    monkeypatch.setattr(products.InputRounding, "values", None)
    monkeypatch.setattr("anyquant_backends.torch.cuda.capability", lambda device: 80)
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("batch", [1, 140])
def test_an_infinite_input_reaches_only_its_own_row(batch):
    layer, x = packed("int8-row", activations="int8-row"), torch.randn(batch, 256)
    x[-1, 3] = torch.inf
    assert layer(x).isfinite().any(1).tolist() == [True] * (batch - 1) + [False]


def test_a_hook_still_sees_the_rounded_input():
    layer, x, seen = packed("int8-row", activations="int8-row"), torch.randn(2, 256), []
    expected = layer(x)
    layer.register_forward_hook(lambda _, given, out: seen.extend(given))
    torch.testing.assert_close(layer(x), expected)
    assert torch.equal(seen[0], aq.fake_quantize(x, "int8-row"))


@pytest.mark.parametrize("scheme", ["nf4", "int8-row"])
def test_gradients_reach_the_input_and_no_float_weight_is_kept(scheme, never_decoded):
    layer, x, saved = packed(scheme), torch.randn(2, 20, 256, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = layer(x)
    assert not saved

    def gradients(out):
        first = torch.autograd.grad(out.square().sum(), (x, layer.bias), create_graph=True)
        return *first, *torch.autograd.grad(first[0].square().sum(), x)

    expected = gradients(functional.linear(x, never_decoded(layer), layer.bias))
    torch.testing.assert_close(gradients(out), expected, atol=1e-4, rtol=1e-5)


def test_a_recording_of_a_layer_s_work_is_consistent():
    layer = packed("int8-row", activations="int8-row")
    x, call = torch.randn(3, 256, requires_grad=True), layer.input_quantizer.operands()
    arguments = x, layer.bias, *layer.weight_quantizer.operands(), *call, "saturate"
    assert set(torch.library.opcheck(torch.ops.anyquant.linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("batch", [1, 140])
def test_autocast_sets_the_dtype(batch):
    layer, x = packed(), torch.randn(batch, 256, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = layer(x), functional.linear(x, decoded(layer), layer.bias)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)
    gradients = [torch.autograd.grad(each.sum(), x)[0] for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=0.02, rtol=0)


def test_torch_s_transforms_see_an_ordinary_product():
    layer, x = packed(), torch.randn(3, 256)
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x))
    torch.testing.assert_close(torch.func.jacrev(layer)(x[0]), decoded(layer))
    with torch.autograd.forward_ad.dual_level():
        out = layer(torch.autograd.forward_ad.make_dual(x, x))
        tangent = torch.autograd.forward_ad.unpack_dual(out).tangent
    torch.testing.assert_close(tangent, x @ decoded(layer).T)


class Reader(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(64, 64), use

    def forward(self, x):
        return self.use(x, self.layer.weight, self.layer.bias)


MULTIPLYING = {
    "linear": functional.linear,
    "operator": lambda x, weight, bias: x @ weight.T,
    "matmul": lambda x, weight, bias: torch.matmul(x.to(weight.dtype), weight.t()),
}
OTHER_USES = {
    "untransposed": lambda x, weight, bias: x @ weight,
    "left": lambda x, weight, bias: weight @ x.T,
    "both": lambda x, weight, bias: weight @ weight.T,
    "keyword": lambda x, weight, bias: functional.linear(x, weight=weight, bias=bias),
    "slice": lambda x, weight, bias: functional.linear(x, weight[:8].float()),
    "list": lambda x, weight, bias: torch.cat([weight, x]) * weight.shape[0],
    "numpy": lambda x, weight, bias: torch.tensor(weight.detach().numpy()),
}


@pytest.mark.parametrize("use", MULTIPLYING | OTHER_USES)
def test_a_model_s_own_code_may_use_the_weight(use, monkeypatch):
    function, x = (MULTIPLYING | OTHER_USES)[use], torch.randn(3, 64)
    model = aq.quantize_model(Reader(function), "int4-g32")
    expected = function(x, decoded(model.layer), model.layer.bias)
    if use in MULTIPLYING:
        monkeypatch.setattr(operators, "decode", None)
    torch.testing.assert_close(model(x), expected)


def test_a_model_s_own_code_cannot_write_to_the_weight():
    model = aq.quantize_model(Reader(lambda x, weight, bias: weight.mul_(2)), "int4-g32")
    with pytest.raises(aq.OptionError, match="cannot be set or changed in place"):
        model(torch.randn(1, 64))
