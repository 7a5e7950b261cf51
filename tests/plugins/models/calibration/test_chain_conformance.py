"""The kit passes the bundled block methods and rewrites on every library, and finds wrong ones."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import anyquant as aq
from anyquant import extend as ax
from anyquant.testing import check_block_method, check_layer_method, check_rewrite
from anyquant_plugins.models.calibration.conformance.blocks import SmallBlock


@pytest.mark.slow_on("jax", "dask")
@pytest.mark.parametrize("scheme", ["int4-asym-g32", "fp8_e4m3", "int4-row-h32"])
def test_the_bundled_block_methods_conform(xp, scheme):
    check_block_method("tuned", scheme, backend=xp.name, steps=3)
    check_block_method("equalize", scheme, backend=xp.name)


@pytest.mark.slow_on("jax", "dask")
@pytest.mark.parametrize("name", ["rotate", "equalize"])
def test_the_bundled_rewrites_conform(xp, name):
    check_rewrite(name, backend=xp.name)


def test_the_small_block_has_the_gradients_that_differences_give():
    class Differences(ax.BlockMethod):
        def tune(self, block):
            random, up = np.random.default_rng(0), block.layers["up"]
            values = [up.weight, block.layers["down"].weight, up.bias]
            slope = random.standard_normal(block.outputs[0].shape, np.float32)

            def run(first, second, bias):
                return block.run(0, {"up": first, "down": second}, {"up": bias})

            weights, biases = run(*values)[1](slope)
            for at, gradient in enumerate([weights["up"], weights["down"], biases["up"]]):
                step = 1e-3 * random.standard_normal(gradient.shape, np.float32)
                high, low = (
                    run(*values[:at], values[at] + own, *values[at + 1 :])[0]
                    for own in (step, -step)
                )
                expected = np.sum((high - low) * slope) / 2
                assert np.sum(gradient * step) == pytest.approx(expected, rel=0.01)
            return {}

    SmallBlock(aq.get_scheme("int8"), "a usual block", "numpy").tuned_by(Differences())


def test_the_small_model_offers_every_kind_of_stream():
    seen = []

    class Listing(ax.Rewrite):
        def rewrite(self, streams):
            seen.append(
                [[s.producers for s in own] for own in (streams.rotatable, streams.scalable)]
            )

    with pytest.raises(aq.ConformanceError, match="changes a stream"):
        check_rewrite(Listing)
    assert seen[0][0] == [("embedding", "output", "down"), ("value",)]
    assert seen[0][1] == [("first_norm",), ("value",), ("second_norm",), ("up",)]


def with_bias(block, change):
    return {"up": replace(block.layers["up"], bias=change(block.layers["up"].bias))}


def climbs(block):
    if not block.inputs:
        return {}
    output, backward = block.run(0, {}, {"up": block.layers["up"].bias})
    gradient = backward(output - block.outputs[0]).biases["up"]
    return with_bias(block, lambda bias: bias + 0.01 * gradient)


def overwrites(block):
    block.layers["up"].weight[0, 0] = 1
    return {}


def goes_back_twice(block):
    output, backward = block.run(0, {})
    return backward(output) and backward(output)


CALLS = itertools.count()


@pytest.mark.parametrize(
    ("message", "tune"),
    [
        ("keeps the outputs", climbs),
        ("input unmodified", overwrites),
        ("twice", goes_back_twice),
        ("deterministic", lambda block: with_bias(block, lambda bias: bias + 1e-6 * next(CALLS))),
        ("without batches", lambda block: block.run(0, {}) and {}),
        ("zero inputs", lambda block: with_bias(block, lambda bias: bias * abs(bias) / abs(bias))),
        ("the weight for up is", lambda block: block.run(0, {"up": block.layers["up"].weight.T})),
        ("bias of shape", lambda block: with_bias(block, lambda bias: bias[:3])),
    ],
)
def test_the_kit_finds_a_wrong_block_method(message, tune):
    with pytest.raises(aq.ConformanceError, match=message):
        check_block_method(type("Wrong", (ax.BlockMethod,), {"tune": staticmethod(tune)}))


def scaling(factors):
    def rewrite(streams):
        for stream in streams.scalable:
            stream.scale(factors(stream.reading(stream.consumers[0])))

    return rewrite


def doubles_in_place(streams):
    for stream in streams.scalable:
        stream.writing(stream.producers[0])[...] *= 2


@pytest.mark.parametrize(
    ("message", "rewrite"),
    [
        ("must be orthogonal", lambda s: s.rotatable[0].rotate(np.tri(48, dtype=np.float32))),
        ("without streams", lambda s: s.rotatable[0].rotate(np.eye(48, dtype=np.float32))),
        ("size divides 48", lambda s: s.rotatable[0].rotate(np.eye(64, dtype=np.float32))),
        ("all zero", scaling(lambda rows: abs(rows).max(axis=1) ** 0.1)),
        ("can be rounded", scaling(lambda rows: 100.0 ** (np.arange(len(rows)) % 2))),
        ("deterministic", scaling(lambda rows: np.full(len(rows), 1 + next(CALLS) / 64))),
        ("input unmodified", doubles_in_place),
    ],
)
def test_the_kit_finds_a_wrong_rewrite(message, rewrite):
    with pytest.raises(aq.ConformanceError, match=message):
        check_rewrite(type("Wrong", (ax.Rewrite,), {"rewrite": staticmethod(rewrite)}))


def test_a_layer_method_is_given_a_name_a_bias_and_a_mean():
    seen = []

    class Looking(ax.LayerMethod):
        def solve(self, problem):
            seen.append(problem)
            return super().solve(problem)

    check_layer_method(Looking, "int8-row")
    assert seen[0].name
    assert (*seen[0].bias.shape, *seen[0].input_mean.shape) == seen[0].weight.shape
    assert seen[-1].bias is None


@pytest.mark.needs("jax")
def test_assigning_to_an_immutable_array_is_explained():
    class Assigning(ax.LayerMethod):
        def solve(self, problem):
            (problem.weight * 1)[0, 0] = 0

    with pytest.raises(aq.ConformanceError, match="assigns to a part of an array"):
        check_layer_method(Assigning, backend="jax")


def test_a_mistake_in_the_call_is_not_blamed_on_the_method():
    with pytest.raises(aq.OptionError, match="not one of the rewrites"):
        check_rewrite("tuned")
    with pytest.raises(aq.OptionError, match="did you mean 'steps'"):
        check_block_method("tuned", step=1)
