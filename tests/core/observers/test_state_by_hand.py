"""``init`` and ``step`` give what the stateful classes give, and change nothing."""

import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_bits, assert_same_tensor, weights

BATCHES = [weights((6, 16), seed=seed) * size for seed, size in enumerate([1, 30, 0, 0.1, 2, 1])]


def on_host(xp, state):
    return {name: np.array(xp.numpy(array)) for name, array in state.items()}


def layout(state):
    return {name: (tuple(array.shape), array.dtype) for name, array in state.items()}


@pytest.mark.parametrize(
    "options",
    [
        {"delayed_scaling": aq.DelayedScaling(3)},
        {"delayed_scaling": aq.DelayedScaling(2, interval=2, margin=2), "scaling": "per_channel"},
        {"delayed_scaling": aq.DelayedScaling(amax="most_recent"), "format": "e5m2"},
        {"scaling": "block", "block_size": 8, "stochastic_rounding": True, "seed": 3},
        {"scaling": "per_token", "stochastic_rounding": True, "seed": 3},
    ],
)
def test_fp8_steps_equal_the_stateful_calls(xp, options):
    pure, stateful = (aq.FP8Quantizer(aq.FP8Config(**options)) for _ in range(2))
    state = pure.init(xp(np.full((6, 16), 1e9, np.float32)))  # Its values do not count.
    first = layout(state)
    for batch in BATCHES:
        given, before = state, on_host(xp, state)
        q, state = pure.step(xp(batch), given)
        assert_same_tensor(q, stateful.quantize(xp(batch)))
        assert layout(state) == first
        np.testing.assert_equal(on_host(xp, given), before)
    assert int(state["calls"]) == len(BATCHES)
    assert pure.get_stats() is None
    if "scale" in state:
        counts = (xp.numpy(state[name]).ravel().tolist() for name in ("overflows", "underflows"))
        assert list(zip(*counts, strict=True)) == stateful.get_stats()


def test_the_first_amax_fills_the_history(xp):
    rule = aq.DelayedScaling(4, amax=lambda history: (history[0] + history[-1]) / 2)
    fp8 = aq.FP8Quantizer(aq.FP8Config(delayed_scaling=rule))
    state = fp8.init(xp([0]))
    for amax in (2, 6):
        _, state = fp8.step(xp([448 * amax]), state)
    assert xp.list(state["history"]) == [896, 896, 896, 2688]
    assert float(state["scale"]) == 4


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("minmax", "int8-asym-ch1"),
        ("moving_average", "int8"),
        ("percentile", "int4-asym"),
        ("mse", "int4"),
    ],
)
def test_observer_steps_equal_the_stateful_calls(xp, name, scheme):
    pure, stateful = aq.observer(name, scheme), aq.observer(name, scheme)
    state = pure.init(xp(BATCHES[1]))
    first = layout(state)
    for batch in BATCHES[:3]:
        given, before = state, on_host(xp, state)
        nothing, state = pure.step(xp(batch), given, choose=False)
        stateful.update(xp(batch))
        assert (nothing, layout(state)) == (None, first)
        np.testing.assert_equal(on_host(xp, given), before)
    params, state = pure.step(xp(BATCHES[3]), state)
    expected = stateful.update(xp(BATCHES[3])).params()
    for found in (params, pure.params(state=state)):
        assert_same_bits(xp.numpy(found.scale), xp.numpy(expected.scale))
    assert pure.samples == 0


def test_a_saved_state_goes_on(xp, tmp_path):
    fp8, x = aq.FP8Quantizer(), xp(BATCHES[0])
    _, state = fp8.step(xp(BATCHES[1]), fp8.init(x))
    aq.save(tmp_path / "state.safetensors", state)
    q, after = fp8.step(x, aq.load(tmp_path / "state.safetensors"))
    assert_same_tensor(q, fp8.step(x, state)[0])
    assert layout(after) == layout(state)


def test_a_state_that_does_not_fit_is_refused(xp):
    x, observer = xp(BATCHES[0]), aq.observer("minmax", "int8-ch0")
    fp8 = aq.FP8Quantizer(aq.FP8Config(scaling="per_channel"))
    for owner, other in ((fp8, observer), (observer, fp8)):
        for state in (other.init(x), None, owner.step(x, owner.init(x))):
            with pytest.raises(aq.CalibrationError, match=r"that init\(\) or step\(\) returned"):
                owner.step(x, state)
        with pytest.raises(aq.ShapeError, match="has 2 "):
            owner.step(xp(BATCHES[0][:2]), owner.init(x))
    shorter = aq.FP8Quantizer(aq.FP8Config(delayed_scaling=aq.DelayedScaling(4)))
    with pytest.raises(aq.ShapeError, match="history has shape"):
        shorter.step(x, aq.FP8Quantizer().init(x))
    with pytest.raises(aq.CalibrationError, match="seen no data"):
        observer.params(state=observer.init(x))


def test_a_seed_may_be_an_array(xp):
    def rounded(seed):
        return aq.quantize(xp(BATCHES[0]), "int4", rounding="stochastic", seed=seed)

    assert_same_tensor(rounded(xp(7, np.int32)), rounded(7))
    for seed in (xp(7.0), xp([1, 2, 3], np.int32)):
        with pytest.raises(aq.OptionError, match="seed must be an integer"):
            rounded(seed)
