import math

import numpy as np
import pytest

import anyquant as aq
from samples import FLOAT32_MAX, UNNAMED_SCHEMES, assert_same_bits, weights

HISTOGRAMS = ["percentile", "mse", "entropy", "cosine"]
OBSERVERS = ["minmax", "moving_average", *HISTOGRAMS]


def observed(xp, name, scheme, batches, **options):
    observer = aq.observer(name, scheme, **options)
    for batch in batches:
        observer.update(xp(batch))
    return observer


def assert_same_state(xp, first, second):
    first, second = first.state_dict(), second.state_dict()
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(xp.numpy(first[name]), xp.numpy(second[name]))


def nearest_rank(values, percentile):
    return np.sort(values)[max(math.ceil(round(percentile * len(values) / 100, 6)), 1) - 1]


@pytest.mark.parametrize("name", OBSERVERS)
@pytest.mark.parametrize("scheme", ["int8", "uint4-ch1", "fp8-asym", "fp4-ch-1"])
def test_every_library_finds_the_same_params(xp, name, scheme):
    batches = [weights((1100, 3), seed=seed) for seed in range(2)]
    x, host = np.concatenate(batches), aq.observer(name, scheme)
    with aq.use_backend("numpy"):
        host.update(batches[0]).update(batches[1])
        expected = aq.quantize(x, scheme, params=host.params())
        once = aq.quantize(x, scheme, method=name)
    streamed = aq.quantize(xp(x), scheme, params=observed(xp, name, scheme, batches).params())
    for ours, theirs in ((streamed, expected), (aq.quantize(xp(x), scheme, method=name), once)):
        if name in ("minmax", "moving_average", "percentile"):
            assert_same_bits(xp.numpy(ours.scale), theirs.scale)
            assert_same_bits(xp.numpy(ours.codes), theirs.codes)
        report = aq.error(xp(x), ours)
        assert report.mse == pytest.approx(aq.error(xp(x), xp(theirs.dequantize())).mse, rel=1e-3)
        assert report.sqnr_db > 9


@pytest.mark.parametrize("name", ["minmax", "percentile"])
@pytest.mark.parametrize("scheme", ["int8", "uint8-ch1"])
def test_neither_order_nor_splitting_changes_the_state(xp, name, scheme):
    # More octaves than a histogram keeps, so that some are dropped on the way.
    batches = [weights((50, 3), seed=i) * np.float32(1e6 ** (i - 3)) for i in range(6)]
    whole = observed(xp, name, scheme, [np.concatenate(batches)])
    assert_same_state(xp, observed(xp, name, scheme, batches), whole)
    assert_same_state(xp, observed(xp, name, scheme, batches[::-1]), whole)
    odd, even = (observed(xp, name, scheme, batches[start::2]) for start in (1, 0))
    merged = aq.observer(name, scheme).merge(odd).merge(even).merge(aq.observer(name, scheme))
    assert_same_state(xp, merged, whole)
    assert odd.samples == 450


@pytest.mark.parametrize("name", OBSERVERS)
@pytest.mark.parametrize("later", [[0, 1e3], [-3.4e38, 1], [-FLOAT32_MAX, FLOAT32_MAX]])
def test_a_widening_range_keeps_its_size_and_stays_finite(xp, name, later):
    observer = observed(xp, name, "int8-asym", [[0, 1e-6], weights(3000)])
    size = observer.nbytes
    observer.update(xp(later))
    assert observer.nbytes == size
    decoded = aq.fake_quantize(xp(later), "int8-asym", params=observer.params())
    assert np.isfinite(xp.numpy(decoded)).all()


def test_a_mask_value_costs_the_percentile_no_accuracy(xp):
    x = np.append(weights(5000), np.float32(-3.4e38))
    scale = float(observed(xp, "percentile", "int8", [x], percentile=99).params().scale)
    assert 127 * scale == pytest.approx(nearest_rank(np.abs(x), 99), rel=2**-9)


@pytest.mark.parametrize("name", OBSERVERS)
def test_batches_may_differ_in_shape_or_be_empty(xp, name):
    observer = observed(xp, name, "int8", [np.ones((1, 3), np.float32)])
    size = observer.nbytes
    for shape in [(1, 5), (0, 5), (), (2, 2, 2)]:
        observer.update(xp(np.ones(shape, np.float32)))
    assert (observer.samples, observer.nbytes) == (17, size)
    decoded = aq.fake_quantize(xp([1]), "int8", params=observer.params())
    assert xp.list(decoded) == pytest.approx([1], rel=1e-3)


@pytest.mark.parametrize("name", OBSERVERS)
def test_zeros_give_a_usable_scale(xp, name):
    x = np.zeros((3000, 2), np.float32)
    params = observed(xp, name, "uint8-ch1", [x]).params()
    assert not xp.numpy(aq.fake_quantize(xp(x), "uint8-ch1", params=params)).any()
    assert not xp.numpy(aq.fake_quantize(xp(x), "int8", method=name)).any()


@pytest.mark.parametrize("scheme", ["int8", "int8-asym", "int4", "int8-ch0"])
def test_entropy_clips_an_outlier_and_keeps_the_bulk(xp, scheme):
    x = np.append(np.random.default_rng(0).standard_normal(5000), 100).astype(np.float32)[None]
    streamed = observed(xp, "kl", scheme, [x]).params()
    for options in ({"params": streamed}, {"method": "entropy"}):
        decoded = xp.numpy(aq.fake_quantize(xp(x), scheme, **options))
        assert 2 < decoded.max() < 5


@pytest.mark.parametrize(("scheme", "count"), [("int16", 5000), ("int8", 500)])
def test_entropy_uses_minmax_beyond_its_resolution(xp, scheme, count):
    x = np.append(weights(count), np.float32(100))
    expected = xp.numpy(aq.quantize(xp(x), scheme).scale)
    assert_same_bits(xp.numpy(observed(xp, "entropy", scheme, [x]).params().scale), expected)
    assert_same_bits(xp.numpy(aq.quantize(xp(x), scheme, method="entropy").scale), expected)


@pytest.mark.parametrize("percentile", [0, 10, 50, 90, 99.9, 100])
def test_a_one_shot_percentile_is_the_nearest_rank(xp, percentile):
    x = weights((2, 1500))
    q = aq.quantize(xp(x), "int8-g1000", method="percentile", percentile=percentile)
    blocks = [[row[:1000], row[1000:]] for row in np.abs(x)]
    expected = np.float32([[nearest_rank(block, percentile) for block in row] for row in blocks])
    assert_same_bits(xp.numpy(q.scale), expected / np.float32(127))


def test_an_asymmetric_percentile_trims_each_tail(xp):
    x = np.arange(-20, 80, dtype=np.float32)
    q = aq.quantize(xp(x), "uint8", method="percentile", percentile=95)
    assert float(q.scale) == np.float32((74 + 15) / 255)


@pytest.mark.parametrize("scheme", ["int8", "uint8"])
def test_a_percentile_that_lands_on_zero_uses_the_nonzero_values(xp, scheme):
    x = np.zeros(10_000, np.float32)
    x[:10] = np.arange(1, 11)
    streamed = observed(xp, "percentile", scheme, [x], percentile=90).params()
    for options in ({"params": streamed}, {"method": "percentile", "percentile": 90}):
        decoded = xp.numpy(aq.fake_quantize(xp(x), scheme, **options))
        assert decoded.max() == pytest.approx(9, rel=2**-9)


def test_the_moving_average_follows_a_hand_computed_trace(xp):
    def reach(observer):
        return 127 * float(observer.params().scale)

    first = observed(xp, "moving_average", "int8", [[8], [16], [2]], averaging_constant=0.25)
    assert reach(first) == pytest.approx(8)  # 8, then 10, then 8
    second = observed(xp, "moving_average", "int8", [[4]], averaging_constant=0.25)
    assert reach(first.merge(second)) == pytest.approx(7)


@pytest.mark.parametrize("name", OBSERVERS)
def test_bad_input_is_named_and_leaves_the_state_intact(xp, name):
    batches = [weights((4, 3))]
    observer = observed(xp, name, "int8-ch1", batches)
    with pytest.raises(aq.NonFiniteError, match=r"index \(0, 1\)"):
        observer.update(xp([[1, np.nan, 2]]))
    with pytest.raises(aq.ShapeError, match=r"5 channels.* had 3"):
        observer.update(xp(weights((4, 5))))
    with pytest.raises(aq.ShapeError, match="5 channels"):
        observer.merge(observed(xp, name, "int8-ch1", [weights((4, 5))]))
    with pytest.raises(aq.CalibrationError, match="cannot merge"):
        observer.merge(aq.observer(name, "int4-ch1"))
    with pytest.raises(aq.DTypeError, match="int32"):
        observer.update(xp([[1, 2, 3]], np.int32))
    assert_same_state(xp, observer, observed(xp, name, "int8-ch1", batches))
    observer.reset()
    with pytest.raises(aq.CalibrationError, match="no data"):
        observer.params()


@pytest.mark.parametrize("name", OBSERVERS)
def test_nonfinite_values_can_be_left_out(xp, name):
    x = weights(3000)
    dirty = np.append(x, np.float32([np.nan, np.inf, -np.inf]))
    ours = observed(xp, name, "uint8", [dirty], nonfinite="saturate").params()
    assert float(ours.scale) == float(observed(xp, name, "uint8", [x]).params().scale)
    once = aq.quantize(xp(dirty), "uint8", method=name, nonfinite="saturate")
    expected = aq.quantize(xp(x), "uint8", method=name)
    assert float(once.scale) == pytest.approx(float(expected.scale), rel=1e-2)


@pytest.mark.parametrize("name", OBSERVERS)
def test_a_saved_observer_carries_on(xp, name, tmp_path):
    batches = [weights((40, 3), seed=seed) for seed in range(2)]
    observed(xp, name, "uint8-ch1", batches[:1]).save(tmp_path / "state.safetensors")
    loaded, fresh = aq.load_observer(tmp_path / "state.safetensors"), aq.observer(name, "uint8-ch1")
    fresh.load_state_dict(aq.load(tmp_path / "state.safetensors"))
    for observer in (loaded, fresh):
        observer.update(xp(batches[1]))
        assert_same_state(xp, observer, observed(xp, name, "uint8-ch1", batches))


@pytest.mark.parametrize("scheme", UNNAMED_SCHEMES, ids=str)
@pytest.mark.parametrize("name", ["minmax", "percentile", "mse"])
def test_codebooks_offsets_and_nested_scales(xp, name, scheme):
    x = weights((2, 64))
    q = aq.quantize(xp(x), scheme, params=observed(xp, name, scheme, [x]).params())
    assert aq.error(xp(x), q).sqnr_db > 12


@pytest.mark.parametrize("name", ["mse", "cosine"])
def test_a_range_too_narrow_for_the_bins_keeps_minmax(xp, name):
    x, scheme = np.linspace(10, 11, 64, dtype=np.float32), aq.Scheme("uint4", offset_dtype="fp32")
    assert float(observed(xp, name, scheme, [x]).params().scale) == aq.quantize(x, scheme).scale
