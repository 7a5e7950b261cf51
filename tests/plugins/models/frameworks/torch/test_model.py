"""``aq.quantize_model`` on plain Torch modules."""

import copy
import pickle

import pytest
import torch
from torch import nn

import anyquant as aq

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.versions,
    pytest.mark.filterwarnings("error::anyquant.AnyquantWarning"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(20, 32), nn.Linear(32, 32)
        self.head = nn.Linear(32, 20, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.called(input=x @ self.read.weight.T)


def rounded(weight, scheme, **options):
    matrix = weight.detach().flatten(1)
    return aq.fake_quantize(matrix, scheme, method="mse", **options).reshape(weight.shape)


def unchanged(model, before):
    state = model.state_dict()
    same_types = [type(m) for m in model.modules()] == [type(m) for m in before.modules()]
    theirs = before.state_dict()
    return (
        same_types
        and list(state) == list(theirs)
        and all(torch.allclose(state[k], theirs[k], 0, 0, equal_nan=True) for k in state)
        and not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())
    )


@pytest.mark.parametrize("scheme", ["int4-g32", "int3-asym-row", "fp8_e4m3", "nvfp4", "nf4"])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(32, 8), (3, 32)),
        (lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular"), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, stride=2), (2, 4, 7, 7)),
        (lambda: nn.Conv3d(2, 3, 2, bias=False), (1, 2, 3, 3, 3)),
    ],
)
@pytest.mark.usefixtures("float_products")
def test_a_layer_computes_with_its_rounded_weight(build, shape, scheme):
    layer, x = build(), torch.randn(shape)
    expected = copy.deepcopy(layer)
    expected.weight.data = rounded(layer.weight, scheme)
    assert aq.quantize_model(layer, scheme) is layer
    assert isinstance(layer, type(expected))
    assert torch.equal(layer(x), expected(x))


def test_memory_falls_to_the_packed_size():
    layer = aq.quantize_model(nn.Linear(256, 256, bias=False), "int4-g64")
    assert list(layer.parameters()) == []
    held = sum(each.untyped_storage().nbytes() for each in layer.buffers())
    assert 0 < held - 256 * 256 * 4.5 / 8 < 400


@pytest.mark.parametrize("scheme", ["int4-g16", "int3-row", "int8", "nvfp4", "int8-4x4"])
@pytest.mark.parametrize("width", [32, 5])
def test_an_embedding_on_request_keeps_its_subclass_s_forward(scheme, width):
    class Scaled(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens) * 2

    model, tokens = nn.Sequential(Scaled(20, width)), torch.tensor([[3, 19, 3], [0, 1, 7]])
    expected = rounded(model[0].weight, scheme)[tokens] * 2
    aq.quantize_model(model, aq.Recipe("int8", {"0": scheme}))
    assert torch.equal(model(tokens), expected)
    with pytest.raises(IndexError):
        model(torch.tensor([-1]))


def test_tied_weights_are_kept_together_or_packed_once(tmp_path):
    model, tokens = aq.quantize_model(Tied(), "int4-row"), torch.arange(20)
    assert model.head.weight is model.embed.weight
    with pytest.raises(aq.OptionError, match="embed and head share one weight"):
        aq.quantize_model(Tied(), aq.Recipe("int4-row", {"head": "int8-row"}))

    model, recipe = Tied(), aq.Recipe("int8-row", {"re:embed|head": "int8-row"})
    expected = rounded(model.head.weight, "int8-row", negative_scales=False)
    aq.quantize_model(model, recipe, method="mse", activations="int8", calibration=[tokens])
    assert torch.equal(model.head.weight, expected)
    assert model.head.weight_quantizer is model.embed.weight_quantizer
    assert model.head.input_quantizer.scale > 0
    aq.save_model(model, tmp_path / "m.safetensors")
    assert sum(name.endswith("codes") for name in aq.load(tmp_path / "m.safetensors")) == 2
    assert torch.equal(aq.load_model(Tied(), tmp_path / "m.safetensors")(tokens), model(tokens))


@pytest.mark.parametrize("activations", [None, "int8-row", "int8"])
def test_torch_s_own_transformer_is_quantized_whole(activations):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 6, 32)
    batch = {"src": x, "src_key_padding_mask": torch.arange(6) >= torch.tensor([[6], [4]])}
    expected = model(**batch)
    calibration = [batch] if activations == "int8" else None
    aq.quantize_model(model, "int8-row", activations=activations, calibration=calibration)
    for layer in (model.layers[0].self_attn.in_proj, model.layers[0].self_attn.out_proj):
        assert hasattr(layer, "weight_quantizer")
        assert hasattr(layer, "input_quantizer") == (activations is not None)
    with torch.no_grad():
        assert 25 < aq.error(expected[:, :4], model(**batch)[:, :4]).sqnr_db < 80


def test_a_parent_that_bypasses_a_layer_is_reported_once():
    model, x = Reader(), torch.randn(4, 32)
    before = copy.deepcopy(model)
    with pytest.raises(aq.CalibrationError, match="no calibration batch calls read"):
        aq.quantize_model(model, "int8-row", activations="int8", calibration=[x])
    assert unchanged(model, before)
    aq.quantize_model(model, "int8-row", activations="int8-row")
    with pytest.warns(aq.AnyquantWarning, match="weights of read were read"):
        first = model(x)
    assert torch.equal(model(x), first)


def test_layers_that_cannot_be_packed_are_named():
    model = mlp()
    nn.utils.parametrizations.weight_norm(model[0])
    with pytest.warns(aq.AnyquantWarning, match="0 stays in floating point.*parametrization"):
        aq.quantize_model(model, "int8")
    with pytest.raises(aq.OptionError, match="cannot be set"):
        model[2].weight = nn.Parameter(torch.zeros(8, 64))


@pytest.mark.parametrize("scheme", ["int8-row", "fp8_e4m3-g16"])
@pytest.mark.usefixtures("float_products")
def test_dynamic_activations_run_along_the_sum(scheme):
    linear, conv, x = nn.Linear(32, 8), nn.Conv1d(32, 8, 1), torch.randn(2, 5, 32)
    conv.weight.data, conv.bias.data = linear.weight.data[..., None].clone(), linear.bias.data
    for layer in (linear, conv):
        aq.quantize_model(layer, "int8-row", activations=scheme)
    expected = nn.functional.linear(aq.fake_quantize(x, scheme), linear.weight, linear.bias)
    assert torch.equal(linear(x), expected)
    torch.testing.assert_close(conv(x.mT).mT, expected)


@pytest.mark.parametrize("method", [None, "minmax"])
@pytest.mark.parametrize(
    ("scheme", "observer"), [("int8", None), ("int8-asym", "percentile"), ("fp8_e4m3", "mse")]
)
@pytest.mark.usefixtures("float_products")
def test_static_activations_take_the_observer_s_scale(scheme, observer, method):
    layer, batches = nn.Linear(32, 8), [torch.randn(40, 32) + 1 for _ in range(3)]
    expected = aq.observer(observer or "minmax", scheme)
    for batch in batches:
        expected.update(batch)
    options = {"method": method or "gptq", "observer": observer, "calibration": iter(batches)}
    aq.quantize_model(layer, "int8-row", activations=scheme, **options)
    x = 3 * batches[0]
    inputs = aq.fake_quantize(x, scheme, params=expected.params())
    assert torch.equal(layer(x), nn.functional.linear(inputs, layer.weight, layer.bias))


def test_calibration_lowers_the_error_and_a_budget_is_met():
    model, x = mlp(), torch.randn(512, 6) @ torch.randn(6, 32)

    def error(**options):
        return aq.error(model(x), aq.quantize_model(copy.deepcopy(model), "int3-g32", **options)(x))

    assert error(calibration=[(x,)]).mse < error().mse / 2
    aq.quantize_model(model, "int4-g32", calibration=[x], bits=6)
    packed = [model[index].weight_quantizer.tensor for index in (0, 2)]
    assert 5 < 8 * sum(q.nbytes for q in packed) / sum(q.size for q in packed) <= 6


@pytest.mark.parametrize("scheme", ["int4-asym-g32", "nvfp4", "bf16"])
def test_the_state_survives_every_way_of_copying(scheme, tmp_path):
    x = torch.randn(200, 32)

    def quantized():
        return aq.quantize_model(mlp(), scheme, activations="int8-asym", calibration=[x])

    model, other = quantized(), quantized()
    other.load_state_dict(model.state_dict())
    aq.save_model(model, tmp_path / "m.safetensors")
    for twin in (
        other,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        aq.load_model(mlp(), model.state_dict()),
        aq.load_model(mlp(), tmp_path / "m.safetensors"),
    ):
        assert torch.equal(twin(x), model(x))


def test_a_change_of_dtype_or_device_leaves_codes_and_scales_alone():
    model = aq.quantize_model(mlp(), "int4-g32")
    weight = model[0].weight
    assert model.to(torch.bfloat16)(torch.ones(2, 32, dtype=torch.bfloat16)).dtype == torch.bfloat16
    assert torch.equal(model[0].weight, weight.bfloat16())
    assert torch.equal(model.float()[0].weight, weight)
    assert {each.device.type for each in model.to("meta").buffers()} == {"meta"}


def test_a_state_is_never_read_as_another():
    state = aq.quantize_model(mlp(), "int4-g32").state_dict()
    with pytest.raises(aq.CheckpointError, match=r"is fp4_e2m1-g32 .* state has int4-g32"):
        aq.quantize_model(mlp(), "fp4-g32").load_state_dict(state)
    for model, given, problem in [
        (nn.Sequential(nn.Linear(64, 32)), state, "has shape"),
        (mlp()[:1], state, "no place for 2.bias"),
        (mlp().append(nn.LayerNorm(8)), state, "lacks 3.weight"),
        (mlp(), mlp().state_dict(), "no quantized layer"),
    ]:
        before = copy.deepcopy(model)
        with pytest.raises(aq.CheckpointError, match=problem):
            aq.load_model(model, given)
        assert unchanged(model, before)


@pytest.mark.parametrize(
    ("options", "error", "problem"),
    [
        ({"method": "gptq"}, aq.OptionError, "needs calibration"),
        ({"method": "mse", "nonsense": 1}, aq.OptionError, "nonsense"),
        ({"activations": "int8"}, aq.CalibrationError, "static, and need calibration data"),
        ({"activations": "int8-ch0"}, aq.SchemeError, "per row or group"),
        ({"observer": "mse"}, aq.OptionError, "observer .* needs per-tensor activations"),
        ({"bits": 4.5}, aq.CalibrationError, r"\(bits=\) needs calibration data"),
        ({"kv_cache": "fp8"}, aq.OptionError, "attention"),
        ({"calibration": []}, aq.CalibrationError, "no batches"),
        ({"calibration": torch.ones(4, 32)}, aq.DTypeError, "iterable of batches"),
        ({"calibration": [torch.ones(4, 32)], "method": "mse"}, aq.OptionError, "needs none"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(options, error, problem):
    model = mlp()
    before = copy.deepcopy(model)
    with pytest.raises(error, match=problem):
        aq.quantize_model(model, "int4-g32", **options)
    assert unchanged(model, before)


def test_models_that_cannot_be_quantized():
    broken = mlp()
    broken[2].weight.data[1, 2] = torch.nan
    before = copy.deepcopy(broken)
    for model, error, problem in [
        (broken, aq.NonFiniteError, "^2: "),
        ({"weight": torch.ones(2, 2)}, aq.DTypeError, "expected a model"),
        (nn.ReLU(), aq.OptionError, "no layer"),
        (nn.LazyLinear(3), aq.DTypeError, "has no values"),
        (aq.quantize_model(mlp(), "int8"), aq.CalibrationError, "already quantized"),
    ]:
        with pytest.raises(error, match=problem):
            aq.quantize_model(model, "int4-g32", calibration=[torch.ones(4, 32)])
    assert unchanged(broken, before)


def test_another_backend_serves_rounding_but_not_calibration():
    model, x = mlp(), torch.randn(4, 32)
    expected = aq.quantize_model(copy.deepcopy(model), "int8-row", activations="int8-row")(x)
    with aq.use_backend("numpy"):
        with pytest.raises(aq.BackendError, match="own library"):
            aq.quantize_model(model, "int8-row", calibration=[x])
        aq.quantize_model(model, "int8-row", activations="int8-row")
        assert torch.equal(model(x), expected)


def test_sensitivity_is_measured_for_a_layer_that_is_called_by_keyword():
    class ByKeyword(nn.Sequential):
        def forward(self, x):
            return self[2](input=self[1](self[0](input=x)))

    model, x = mlp(), torch.randn(64, 32)
    twin = ByKeyword(*copy.deepcopy(model))
    for each in (model, twin):
        aq.quantize_model(each, "int4-g32", calibration=[x], bits=5.5)
    assert torch.equal(twin(x), model(x))


def test_a_module_that_only_holds_a_config_is_not_exported(tmp_path):
    model = mlp()
    model.config = pytest.importorskip("transformers").LlamaConfig()
    with pytest.raises(aq.CheckpointError, match="Sequential has a config, but is not a transf"):
        aq.export_model(aq.quantize_model(model, "int4-g32"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("prepare", [aq.quantize_model, aq.prepare_qat])
def test_dynamic_activations_span_their_range_below_4_bits_too(prepare):
    layer, x = nn.Linear(32, 32, bias=False), torch.randn(5, 32)
    layer.weight.data = torch.eye(32)
    prepare(layer, "int8-row", activations="int3-row", method="minmax")
    expected = aq.fake_quantize(x, "int3-row", method="minmax")
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
