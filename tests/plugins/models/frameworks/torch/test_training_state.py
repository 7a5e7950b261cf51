"""A model in training can be resumed, averaged, and given batches of any size."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import anyquant as aq
from training_runs import PREPARATIONS, accumulate, assert_equal, batches, prepared, train

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

KINDS = pytest.mark.parametrize("kind", PREPARATIONS)
X = batches(1)[0, 0]


@KINDS
def test_a_resumed_run_goes_on_as_if_never_stopped(kind):
    model, resumed = prepared(kind), prepared(kind)
    train(model, batches())
    resumed.load_state_dict(model.state_dict())
    quiet = batches(2) / 100
    assert_equal(train(resumed, quiet), train(model, quiet))


@pytest.mark.parametrize("kind", ["static", "fp8"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_resumes_from_a_distributed_checkpoint(kind, tmp_path):
    model, resumed = prepared(kind), prepared(kind)
    train(model, batches())
    checkpoint.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    state = get_model_state_dict(resumed)
    checkpoint.load(state, checkpoint_id=tmp_path)
    resumed.load_state_dict(state)
    assert_equal(train(resumed, batches(1) / 100), train(model, batches(1) / 100))


@KINDS
def test_the_state_before_the_first_batch_restarts_a_run(kind):
    model = prepared(kind)
    start = copy.deepcopy(model.state_dict())
    first = train(model, batches(2))
    model.load_state_dict(start)
    assert_equal(train(model, batches(2)), first)


def test_reading_a_weight_changes_no_history():
    model, unread = prepared("fp8"), prepared("fp8")
    for parts in batches():
        assert model.first.weight.isfinite().all()
        assert_equal(train(model, [parts]), train(unread, [parts]))
    assert model.first.weight.isfinite().all()
    assert_equal(model.state_dict(), unread.state_dict())


def test_a_state_without_its_observers_resumes_from_the_scales():
    model, resumed = prepared("static"), prepared("static")
    train(model, batches())
    resumed.load_state_dict({k: v for k, v in model.state_dict().items() if ".observed." not in k})
    for run in (model, resumed):
        run(X / 100)
    scales = [run.first.input_quantizer.scale for run in (model, resumed)]
    torch.testing.assert_close(*scales, rtol=1e-3, atol=0)


def by_torch(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.3), use_buffers=True)
    while True:
        yield average.module
        average.update_parameters(model)


def in_place(model):
    average, decay = copy.deepcopy(model), 0
    while True:
        yield average
        states = (average.state_dict().values(), model.state_dict().values())
        for old, new in zip(*states, strict=True):
            old.copy_(decay * old + (1 - decay) * new)
        decay = 0.3


def through_a_dict(model):
    average, state, decay = copy.deepcopy(model), model.state_dict(), 0
    while True:
        yield average
        state = {k: decay * state[k] + (1 - decay) * v for k, v in model.state_dict().items()}
        average.load_state_dict(state)
        decay = 0.3


@KINDS
@pytest.mark.parametrize("averager", [by_torch, in_place, through_a_dict])
def test_a_moving_average_of_a_model_computes_nearly_what_the_model_does(averager, kind):
    model = prepared(kind)
    averages = averager(model)
    next(averages)
    for step in range(12):
        accumulate(model, [X + step / 10])
        average = next(averages)
    expected = model.eval()(X)
    assert aq.error(expected, average.eval()(X)).sqnr_db > 15
    restored = prepared(kind).eval()
    restored.load_state_dict(average.state_dict())
    assert_equal(restored(X), average(X))
    assert aq.error(expected, aq.convert_model(restored)(X)).sqnr_db > 15


@pytest.mark.parametrize(
    "options",
    [
        {"scaling": "block", "block_size": 8},
        {"scaling": "block", "block_size": (4, 4)},
        {"scaling": "per_channel"},
    ],
)
def test_fp8_blocks_train_on_batches_of_any_size(options):
    torch.manual_seed(0)
    plain, config = nn.Linear(16, 16), aq.FP8Config(**options)
    model, resumed = (
        aq.prepare_fp8(copy.deepcopy(plain), forward=config, backward=config) for _ in range(2)
    )
    for x in (X, 10 * X[:3], 100 * X):
        for layer in (plain, model):
            layer.zero_grad()
            layer(x).square().sum().backward()
        gradient = dict(model.named_parameters())["weight"].grad
        assert aq.error(plain.weight.grad, gradient).sqnr_db > 20
    assert model.state_dict()["weight_quantizer.history"].shape == (
        resumed.state_dict()["weight_quantizer.history"].shape
    )
    resumed.load_state_dict(model.state_dict())
    assert_equal(resumed(X), model(X))


@pytest.mark.parametrize("decay", [0.9, 0.9999])
def test_a_moving_average_of_a_packed_model_keeps_its_codes(decay):
    torch.manual_seed(0)
    model = aq.quantize_model(nn.Sequential(nn.Linear(64, 64)), "int8-row", activations="int8-row")
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
    average, bias = copy.deepcopy(average), model[0].bias.detach().clone()
    for _ in range(2):
        average.update_parameters(model)
        model[0].bias.data += 1
    expected = {**model.state_dict(), "0.bias": bias + (1 - decay)}
    torch.testing.assert_close(average.module.state_dict(), expected)
