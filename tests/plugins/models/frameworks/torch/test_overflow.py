"""NaN and infinity pass through quantized layers as through float ones, so loss scalers work."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import anyquant as aq
from anyquant_plugins.models.frameworks.torch import products
from training_runs import PREPARATIONS, Network, assert_equal, batches

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.versions,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
X, OTHER = batches(1)[0]
OWN = aq.FP8Config("e4m3")
TRAINING = {
    **PREPARATIONS,
    "dynamic": partial(aq.prepare_qat, scheme="int4-g8", activations="int8-row"),
    "own-fp8": partial(aq.prepare_fp8, forward=OWN, backward=OWN),
}
RUNNERS = {
    "eager": lambda model: model,
    "compiled": partial(torch.compile, fullgraph=True, backend="aot_eager"),
    "exported": lambda model: torch.export.export(model, (X,)).module(),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def layers():
    return nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 8))


def spoiled(x, value):
    return x.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(value))


def finite_rows(y):
    return y.isfinite().all(1).tolist()


@pytest.mark.parametrize("runner", ["eager", "compiled"])
@pytest.mark.parametrize("kind", ["static", "learned", "dynamic", "own-fp8"])
def test_a_layer_of_nan_gives_a_loss_of_nan(kind, runner):
    model = TRAINING[kind](layers())
    model.get_parameter("0.bias").data.zero_()
    dict(model.named_parameters())["0.weight"].data.fill_(torch.nan)
    loss = RUNNERS[runner](model)(X).square().mean()
    loss.backward()
    assert loss.isnan()
    assert dict(model.named_parameters())["1.weight"].grad.isnan().any()


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("activations", ["int8-asym", "int8-row", "int4-g8"])
def test_a_packed_model_spoils_the_rows_that_a_float_model_does(activations, runner):
    model, calibration = layers(), [X] if activations == "int8-asym" else None
    inputs = [spoiled(X, value) for value in (torch.nan, torch.inf, -torch.inf)]
    expected = [finite_rows(model(x)) for x in inputs]
    aq.quantize_model(model, "int8-row", activations=activations, calibration=calibration)
    run = RUNNERS[runner](model)
    assert [finite_rows(run(x)) for x in inputs] == expected


@pytest.mark.parametrize("activations", ["int8-asym", "int8-row"])
def test_torch_s_integer_product_keeps_nan_in_its_row(activations, monkeypatch):
    x, calibration = torch.randn(24, 16), [X] if activations == "int8-asym" else None
    model = aq.quantize_model(
        layers(), "int8-row", activations=activations, calibration=calibration
    )
    monkeypatch.setattr(products._ProductPlan, "addresses", lambda *_: None)
    assert finite_rows(model(spoiled(x, torch.nan))) == [row != 2 for row in range(24)]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("kind", ["static", "histogram", "learned"])
def test_observers_ignore_a_batch_that_overflowed(kind, is_first, value):
    model = TRAINING[kind](layers())
    if not is_first:
        model(X)
    spared = copy.deepcopy(model)
    assert not model(spoiled(1000 * X, value)).isfinite().all()
    assert_equal(model(OTHER), spared(OTHER))
    assert_equal(model.state_dict(), spared.state_dict())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("is_first", [True, False])
def test_amax_histories_ignore_a_batch_that_overflowed(is_first, value):
    plain = layers()
    model = TRAINING["own-fp8"](copy.deepcopy(plain))
    if not is_first:
        model(X).sum().backward()
    y = model(spoiled(1e6 * X, value))
    y.square().sum().backward()
    assert not y.isfinite().all()
    assert aq.error(plain(X), model(X)).sqnr_db > 20


@pytest.mark.parametrize(
    ("kind", "runner"),
    [*((kind, "eager") for kind in TRAINING), ("static", "compiled"), ("own-fp8", "compiled")],
)
def test_a_loss_scaler_skips_overflows_and_then_trains(kind, runner):
    model = TRAINING[kind](Network())
    run, scaler = (
        RUNNERS[runner](model),
        torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=1 / 16),
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for step in range(16):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = run(X.half() * 1e6 if step == 10 else X).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() < 2**20
    assert not torch.tensor(losses[10]).isfinite()
    assert losses[-1] < 0.8 * losses[0]
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("runner", ["eager", "compiled"])
def test_a_learned_zero_point_that_diverged_gives_nan(runner):
    def rounded(x, zero_point):
        params = aq.Params(torch.tensor(0.1), zero_point)
        return aq.fake_quantize(x, "int8-asym", params=params, nonfinite="propagate")

    assert RUNNERS[runner](rounded)(X, torch.tensor(torch.nan, requires_grad=True)).isnan().all()


@pytest.mark.parametrize("method", ["gptq", "awq", None])
def test_calibration_is_the_same_inside_autocast(method):
    options = {"method": method, "activations": "int8", "calibration": [X, OTHER]}
    outside = layers()
    with torch.autocast("cpu", torch.bfloat16):
        inside = aq.quantize_model(copy.deepcopy(outside), "int4-g8", **options)
        assert torch.is_autocast_enabled("cpu")
    aq.quantize_model(outside, "int4-g8", **options)
    assert_equal(inside.state_dict(), outside.state_dict())


def test_a_model_that_needs_autocast_is_calibrated_in_it():
    outside = layers().bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        inside = aq.quantize_model(
            copy.deepcopy(outside), "int4-g8", calibration=[X.bfloat16().float()]
        )
    aq.quantize_model(outside, "int4-g8", calibration=[X.bfloat16()])
    assert_equal(inside.state_dict(), outside.state_dict())
