import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_tensor, weights


def quantizer(format="e4m3", delay=None, **options):
    delayed = aq.DelayedScaling(**delay or {})
    return aq.FP8Quantizer(aq.FP8Config(format, **{"delayed_scaling": delayed, **options}))


def scales(xp, fp8, maxima):
    """The scale of each call, for maxima in units of E4M3's largest value."""
    return [float(fp8.quantize(xp([448 * amax, 0])).scale) for amax in maxima]


def test_a_trace_through_a_spike_a_zero_tensor_and_a_restore(xp, tmp_path):
    first, second = (quantizer(delay={"history_window": 3}) for _ in range(2))
    assert first.get_stats() is None
    assert scales(xp, first, [1, 2, 16, 0]) == [1, 1, 2, 16]
    aq.save(tmp_path / "fp8.safetensors", first.state_dict())
    second.load_state_dict(aq.load(tmp_path / "fp8.safetensors"))
    for fp8 in (first, second):
        # The history is [2, 16, 0]. The spike leaves it after two more calls.
        assert scales(xp, fp8, [4, 1, 0, 0, 0, 0]) == [16, 16, 4, 4, 1, 1]
        assert fp8.get_stats() == [(2, 0)]


@pytest.mark.parametrize(
    ("delay", "expected"),
    [
        ({}, [4, 4, 4, 8, 8]),
        ({"amax": "most_recent"}, [4, 4, 2, 8, 1]),
        ({"amax": lambda history: history[0]}, [4, 4, 4, 4, 4]),
        ({"amax": "most_recent", "interval": 2}, [4, 4, 2, 2, 1]),
        ({"margin": 2}, [8, 8, 8, 16, 16]),
        ({"history_window": 1}, [4, 4, 2, 8, 1]),
    ],
)
def test_each_option_changes_the_trace(xp, delay, expected):
    assert scales(xp, quantizer(delay=delay), [4, 2, 8, 1, 1]) == expected


def test_nonfinite_steps(xp):
    strict, training = quantizer(), quantizer(nonfinite="propagate")
    for fp8 in (strict, training):
        scales(xp, fp8, [2])
    with pytest.raises(aq.NonFiniteError):
        strict.quantize(xp([1e9, np.nan]))
    decoded = xp.numpy(training.dequantize(training.quantize(xp([1e9, np.inf, np.nan]))))
    np.testing.assert_array_equal(decoded, [896, np.nan, np.nan])
    assert scales(xp, strict, [4, 1]) == scales(xp, training, [4, 1]) == [2, 4]
    assert (strict.get_stats(), training.get_stats()) == ([(1, 0)], [(3, 0)])


def test_values_at_scale_one(xp):
    fp8, exact = quantizer(), [256, 288, 320, 352, 384, 416, 448, 2**-9]
    assert xp.list(fp8.dequantize(fp8.quantize(xp([1.97, *exact])))) == [2, *exact]
    fp8.quantize(xp([464, 465, -465, 2**-10, 1.01 * 2**-10, 0]))
    assert fp8.get_stats() == [(2, 1)]
    fp8.reset_stats()
    assert (fp8.get_stats(), float(fp8.quantize(xp([1])).scale) > 1) == ([(0, 0)], True)
    fp8.reset()
    assert (fp8.get_stats(), scales(xp, fp8, [0.5])) == (None, [0.5])


def test_overflow_is_counted_in_its_own_group(xp):
    fp8, x = quantizer(scaling="per_channel"), np.ones((5, 4), np.float32)
    fp8.quantize(xp(x))
    x[3, :2] = 2
    assert xp.numpy(fp8.quantize(xp(x)).dequantize()).max() == pytest.approx(1)
    with pytest.raises(aq.ShapeError, match=r"6 scale groups.* has 5"):
        fp8.quantize(xp(weights((6, 4))))
    assert fp8.get_stats() == [(0, 0), (0, 0), (0, 0), (2, 0), (0, 0)]


@pytest.mark.parametrize(("format", "escaped"), [("e4m3", np.nan), ("e5m2", np.inf)])
def test_without_clipping_an_overflow_escapes(xp, format, escaped):
    fp8 = quantizer(format, clip_to_max=False)
    fp8.quantize(xp([1]))
    np.testing.assert_array_equal(xp.numpy(fp8.quantize(xp([2])).dequantize()), [escaped])


@pytest.mark.parametrize(
    ("options", "scheme", "delayed"),
    [
        ({"format": aq.FP8Format.E5M2FNUZ}, "fp8_e5m2fnuz", True),
        ({"format": "int8"}, "int8", True),
        ({"scaling": "per_channel", "channel_dim": -1}, "fp8-ch-1", True),
        ({"scaling": "block", "block_size": 4}, "fp8-g4", True),
        ({"scaling": "block", "block_size": (2, 4)}, "fp8-2x4", True),
        ({"scaling": aq.ScalingStrategy.PER_TOKEN}, "fp8-row", False),
        ({"delayed_scaling": None}, "fp8", False),
    ],
)
def test_scalings(xp, options, scheme, delayed):
    fp8, x = quantizer(**options), weights((2, 3, 10))
    first = aq.quantize(x, scheme)
    assert_same_tensor(fp8.quantize(xp(x)), first)
    second = aq.quantize(x * 2, scheme, params=first.params if delayed else None)
    assert_same_tensor(fp8.quantize(xp(x * 2)), second)
    assert (fp8.get_stats() is not None) == delayed
    assert xp.list(aq.FP8Quantizer().dequantize(fp8.quantize(xp(x[:0])))) == []


def test_noise_is_new_for_each_call_and_repeats_with_the_seed(xp):
    x = xp(weights(200))
    first, second, third = (quantizer(stochastic_rounding=True, seed=s) for s in (1, 1, 2))
    one = xp.list(first.quantize(x).codes)
    second.load_state_dict(first.state_dict())
    two = xp.list(first.quantize(x).codes)
    assert one != two == xp.list(second.quantize(x).codes)
    assert one != xp.list(third.quantize(x).codes)


def test_a_foreign_state_is_refused():
    with pytest.raises(aq.CalibrationError, match="fp8_e5m2, not for fp8_e4m3"):
        quantizer().load_state_dict(quantizer("e5m2").state_dict())


def test_formats_by_use():
    uses = ("weights", "activations", "gradients")
    assert list(map(aq.select_fp8_format, uses)) == ["e4m3", "e4m3", "e5m2"]
