"""Quantization-aware training, distillation and FP8 training."""

import copy
import runpy

import pytest
import torch
from torch import nn
from torch.nn import functional

import anyquant as aq
from paths import ROOT

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(32, 4))


def train(model, x, steps):
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = functional.mse_loss(model(x), x[:, :, 2])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        ("int4-row", {}),
        ("nvfp4", {"activations": "nvfp4"}),
        ("int3-asym-g8", {"activations": "int8-asym", "method": "mse"}),
        ("int3-asym-g8", {"activations": "int8-asym", "learn_scales": True}),
        ("fp8_e4m3", {"activations": "fp8_e4m3", "observer": "minmax", "learn_scales": True}),
    ],
)
@pytest.mark.usefixtures("float_products")
def test_the_converted_model_gives_the_prepared_one_s_outputs(scheme, options, dtype):
    model = aq.prepare_qat(network().to(dtype), scheme, **options)
    x = torch.randn(32, 4, 6, dtype=dtype)
    losses = train(model, x, 8)
    assert losses[-1] < losses[0]
    expected = model.eval()(2 * x)
    assert aq.convert_model(model) is model
    assert torch.equal(model(2 * x), expected)
    assert [name for name, _ in model.named_parameters()] == ["0.bias", "3.bias"]
    assert torch.equal(aq.load_model(network().to(dtype), model.state_dict())(2 * x), expected)


def test_learned_scales_move_and_resume():
    def prepared():
        return aq.prepare_qat(network(), "int3-row", activations="int4", learn_scales=True)

    model, resumed, x = prepared(), prepared(), torch.randn(32, 4, 6)
    train(model, x, 3)
    gains = [each for name, each in model.named_parameters() if name.endswith("log_gain")]
    assert len(gains) == 4
    assert all(gain.abs().max() > 0 for gain in gains)
    resumed.load_state_dict(model.state_dict())
    assert torch.equal(resumed(3 * x), model(3 * x))


def test_observers_follow_only_training():
    model, x = aq.prepare_qat(nn.Linear(4, 4), "int8", activations="int8"), torch.ones(2, 4)
    for call in (lambda: aq.convert_model(model), lambda: model.eval()(x)):
        with pytest.raises(aq.CalibrationError, match="no scale yet"):
            call()
    model.train()(127 * x)
    model.eval()(1000 * x)
    assert model.input_quantizer.scale == 1
    model.train()(227 * x)
    assert model.input_quantizer.scale.item() == pytest.approx(128 / 127)


def test_calls_out_of_order_or_without_effect():
    with pytest.raises(aq.CalibrationError, match="prepare_qat first"):
        aq.convert_model(network())
    with pytest.raises(aq.CalibrationError, match="convert_model first"):
        aq.quantize_model(aq.prepare_qat(network(), "int8"), "int8")
    with pytest.raises(aq.SchemeError, match="learn_scales needs a plain scale"):
        aq.prepare_qat(network(), "nvfp4", learn_scales=True)
    with pytest.raises(aq.OptionError, match="do not apply"):
        aq.prepare_qat(network(), "fp16", method="mse")


def test_distillation_is_torch_s_kl_divergence():
    student, teacher = (torch.randn(3, 5, 7, requires_grad=True) for _ in range(2))
    logs = [functional.log_softmax(each.flatten(0, 1) / 2, -1) for each in (student, teacher)]
    expected = 4 * functional.kl_div(*logs, log_target=True, reduction="batchmean")
    loss = aq.distillation_loss(student, teacher, temperature=2)
    torch.testing.assert_close(loss, expected)
    loss.backward()
    torch.testing.assert_close(student.grad, torch.autograd.grad(expected, student)[0])
    assert teacher.grad is None
    masked = torch.tensor([[0.0, -torch.inf, 1]], requires_grad=True)
    loss = aq.distillation_loss(masked, masked)
    assert loss == 0
    assert torch.autograd.grad(loss, masked)[0].isfinite().all()
    with pytest.raises(aq.ShapeError):
        aq.distillation_loss(student, teacher[0])


def test_an_fp8_step_is_e4m3_forward_and_e5m2_backward():
    layer = aq.prepare_fp8(nn.Linear(16, 8, bias=False))
    (weight,) = layer.parameters()
    inputs, weights, gradients = (
        aq.FP8Quantizer(aq.FP8Config(name)) for name in ("e4m3", "e4m3", "e5m2")
    )
    for size in (1, 3):  # the second step is scaled by the first one's history
        x, upstream = (size * torch.randn(5, 16)).requires_grad_(), size * torch.randn(5, 8)
        x8, w8 = inputs.quantize(x).dequantize(), weights.quantize(weight).dequantize()
        g8, weight.grad = gradients.quantize(upstream).dequantize(), None
        y = layer.train()(x)
        y.backward(upstream)
        torch.testing.assert_close((y, x.grad, weight.grad), (x8 @ w8.T, g8 @ w8, g8.T @ x8))
        layer.eval()(100 * x)
    assert layer.input_quantizer.quantizer.get_stats() == inputs.get_stats()


def test_fp8_training_learns_resumes_and_ends_in_a_float_model():
    model, x = aq.prepare_fp8(network(), ignore="3"), torch.randn(32, 4, 6)
    assert type(model[3]) is nn.Linear
    losses = train(model, x, 30)
    assert losses[-1] < losses[0] / 4
    resumed = aq.prepare_fp8(network(), ignore="3")
    resumed.load_state_dict(copy.deepcopy(model.state_dict()))
    assert torch.equal(resumed(2 * x), model(2 * x))
    plain = network()
    plain.load_state_dict(aq.convert_model(model).state_dict())
    assert torch.equal(plain(x), model(x))


def test_the_example_recovers_what_rounding_lost():
    found = runpy.run_path(str(ROOT / "examples" / "qat.py"))["compare"](steps=250)
    lost = found["float"] - found["rounded"]
    assert lost > 0.1
    assert found["trained"] > found["rounded"] + lost / 2


def test_qat_chooses_layers_as_quantize_model_does():
    def chosen(call):
        model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 32), nn.Linear(32, 4))
        call(model, "int8-row", include="0", ignore="2")
        return [hasattr(layer, "weight_quantizer") for layer in model]

    assert chosen(aq.prepare_qat) == chosen(aq.quantize_model) == [True, True, False]
    with pytest.raises(aq.OptionError, match="matches no tensor"):
        aq.prepare_qat(network(), "int8", ignore="head")
