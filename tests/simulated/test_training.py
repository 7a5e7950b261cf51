"""A training step on a device follows the CPU, never waits, and can be replayed as a graph is."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyquant as aq
from anyquant_plugins.models.frameworks.fp8_recipes import RECIPES
from simulated_device import DEVICE, watching

pytestmark = pytest.mark.needs("torch")

SLOW_SCALES = aq.FP8Config(delayed_scaling=aq.DelayedScaling(history_window=3, interval=2))
PREPARATIONS = {
    **{recipe: partial(aq.prepare_fp8, recipe=recipe) for recipe in RECIPES},
    "interval": partial(aq.prepare_fp8, forward=SLOW_SCALES),
    "weights": partial(aq.prepare_qat, scheme="int4-g32"),
    "searched": partial(aq.prepare_qat, scheme="int4-row", method="mse", activations="int8-row"),
    "blocks": partial(aq.prepare_qat, scheme="nvfp4", activations="nvfp4"),
    "static": partial(aq.prepare_qat, scheme="int4-row", activations="int8-asym"),
    "minmax": partial(aq.prepare_qat, scheme="int8", activations="fp8_e4m3", observer="minmax"),
    "learned": partial(aq.prepare_qat, scheme="int4-row", activations="int8", learn_scales=True),
}


class Run:
    def __init__(self, kind, device=DEVICE, through=lambda model, x: model(x), width=32):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.model, self.through = PREPARATIONS[kind](model).to(device), through
        self.x = torch.zeros(20, width, device=device, requires_grad=True)

    def load(self, seed, factor=1.0):
        x = torch.randn(self.x.shape, generator=torch.Generator().manual_seed(seed))
        self.x.detach().copy_(factor * (1 + seed) * x)

    def step(self):
        self.model.zero_grad()
        self.through(self.model, self.x).square().mean().backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= 0.01 * parameter.grad.nan_to_num(0, 0, 0)

    def train(self, seeds):
        for seed in seeds:
            self.load(seed)
            self.step()
        return self

    def gradient(self):
        return dict(self.model.named_parameters())["0.weight"].grad.cpu()


@pytest.mark.usefixtures("with_or_without_cupy")
@pytest.mark.parametrize("kind", PREPARATIONS)
def test_a_step_follows_the_cpu_and_never_waits(kind):
    run = Run(kind).train(range(2))
    run.load(2)
    with watching() as log:
        run.step()
    assert not log.waits
    assert aq.error(Run(kind, "cpu").train(range(3)).gradient(), run.gradient()).sqnr_db > 40
    run.model.eval()(run.x)
    with watching() as log:
        run.model(run.x)
    assert not log.waits


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["delayed", "static", "nvfp4"])
def test_a_checkpointed_step_never_waits(gpu, kind, reentrant):
    run = Run(kind, through=partial(checkpoint, use_reentrant=reentrant)).train(range(2))
    run.load(2)
    with watching() as log:
        run.step()
    assert not log.waits
    assert torch.equal(run.gradient(), Run(kind).train(range(3)).gradient())


@pytest.mark.parametrize("kind", ["delayed", "interval", "current", "static", "learned"])
def test_replaying_a_captured_step_advances_the_running_scales(gpu, kind):
    run = Run(kind).train(range(2))
    run.load(2)
    with watching() as graph:
        run.step()
    for seed in range(3, 7):
        run.load(seed)
        for step in graph.steps:
            step()
    states = [own.model.state_dict() for own in (run, Run(kind).train(range(7)))]
    for state in states:  # The host counts the values, and a graph does not repeat that.
        for key in [key for key in state if key.endswith("values_seen")]:
            del state[key]
    torch.testing.assert_close(*map(on_host, states), rtol=0, atol=0)


def on_host(state):
    return {key: value.cpu() for key, value in state.items()}


@pytest.mark.parametrize("kind", ["delayed", "static"])
def test_an_overflow_comes_out_and_changes_no_scale(gpu, kind):
    run = Run(kind).train(range(3))
    before = run.model.state_dict()["0.input_quantizer.scale"].item()
    run.load(3, torch.inf)
    run.step()
    assert not run.gradient().isfinite().any()
    assert run.model.state_dict()["0.input_quantizer.scale"].item() == before


@pytest.mark.parametrize("kind", ["delayed", "static"])
def test_a_run_moves_between_devices_and_resumes(gpu, kind):
    run, resumed = Run(kind).train(range(3)), Run(kind)
    state = run.model.state_dict()
    saved = on_host(copy.deepcopy(state))
    resumed.model.load_state_dict(state)
    on_cpu = Run(kind, "cpu")
    on_cpu.model = copy.deepcopy(run.model).cpu()
    expected = resumed.train([3, 4]).gradient()
    torch.testing.assert_close(on_host(state), saved, rtol=0, atol=0)
    assert torch.equal(run.train([3, 4]).gradient(), expected)
    assert aq.error(expected, on_cpu.train([3, 4]).gradient()).sqnr_db > 40


def test_a_weight_s_history_advances_once_for_each_value(gpu):
    def twice(model, x):
        return model(model(x))

    run = Run("delayed", through=twice).train(range(3))
    state = run.model.state_dict()
    assert [state[f"0.{slot}_quantizer.calls"].item() for slot in ("weight", "input")] == [3, 6]
    assert (
        aq.error(Run("delayed", "cpu", twice).train(range(3)).gradient(), run.gradient()).sqnr_db
        > 40
    )


@pytest.mark.parametrize(
    ("recipe", "capability"),
    [("delayed", 89), ("current", 89), ("rowwise", 90), ("blockwise", 90)]
    + [(recipe, 100) for recipe in ("mxfp8", "nvfp4")],
)
def test_the_real_products_give_the_values_of_the_emulation(gpu, recipe, capability):
    gradients = []
    for own, operator in ((capability, "_scaled_mm_v2"), (80, "mm")):
        gpu(own)
        run = Run(recipe, width=128).train([0])
        with watching() as log:
            run.step()
        assert {name: n for name, n in log.operators.items() if "mm" in name} == {operator: 6}
        gradients.append(torch.cat([run.gradient(), run.x.grad.cpu()]))
    assert aq.error(*gradients).sqnr_db > 60
