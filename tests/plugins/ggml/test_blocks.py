"""GGUF's block formats on every array library."""

import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.ggml import from_bytes, to_bytes
from samples import FLOAT32_MAX, assert_same_bits, assert_same_tensor, weights

# Values and bytes in one of GGUF's blocks.
RECORDS = {
    "q8_0": (32, 34),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
}
SPANNED = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
every_preset = pytest.mark.parametrize("name", RECORDS)


def block_errors(xp, x, name, importance=1, **options):
    values = xp.numpy(aq.fake_quantize(xp(x), name, **options))
    squares = (values.astype(np.float64) - x) ** 2 * importance
    return squares.reshape(-1, RECORDS[name][0]).sum(axis=1)


def assert_close(values, x, name):
    """Within a step of a range that spans the values on both sides of zero."""
    step = 2.5 * np.abs(x).max() / 2 ** aq.get_scheme(name).element.bits
    assert np.abs(values - x).max() <= step


def test_q8_0_rounds_ties_away_by_the_unrounded_scale(xp):
    q = aq.quantize(xp([127, 0.5, 2.5, -0.5, 0.49999997] + [0] * 27), "Q8_0")
    assert xp.list(q.codes)[:5] == [127, 1, 3, -1, 0]


@pytest.mark.eager
@every_preset
@pytest.mark.parametrize("value", [1e10, FLOAT32_MAX])
def test_a_scale_beyond_fp16_is_an_error(xp, name, value):
    with pytest.raises(aq.ScaleError, match="fp16"):
        aq.quantize(xp([value, -value] * 128), name)


@pytest.mark.eager
@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_a_q8_0_block_of_ten_million_is_an_error(xp, method):
    with pytest.raises(aq.ScaleError, match="fp16"):
        aq.quantize(xp([1e7] * 32), "q8_0", method=method)


@pytest.mark.parametrize("name", SPANNED)
def test_spanned_bytes_are_the_same_everywhere(xp, name):
    x = weights((4, 256))
    x[0, :32], x[1] = 0, np.round(x[1])
    expected = aq.quantize(x, name, backend="numpy")
    assert_same_tensor(aq.quantize(xp(x), name), expected)


@every_preset
@pytest.mark.slow_on("jax", "dask")
def test_bytes_round_trip(xp, name):
    (size, length), x = RECORDS[name], weights((2, 1, 512))
    q = aq.quantize(xp(x), name)
    data = to_bytes(q)
    assert tuple(data.shape) == (2, 1, 512 // size * length)
    assert q.bits_per_value == 8 * length / size
    assert_same_tensor(from_bytes(data, name, x.shape), q)


@every_preset
@pytest.mark.parametrize("shape", [(), (5,), (2, 1, 300)])
def test_any_rank_and_short_blocks(xp, name, shape):
    x = weights(shape)
    q = aq.quantize(xp(x), name)
    assert (q.shape, tuple(q.scale.shape)) == (shape, q.scheme.scale_shape(shape))
    assert_close(xp.numpy(q.dequantize()), x, name)


@pytest.mark.parametrize("name", ["q4_1", "q5_1"])
def test_padding_enters_no_range(xp, name):
    assert xp.list(aq.quantize(xp([100, 101, 115]), name).offset) == [100]


@every_preset
@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.slow_on("jax", "dask")
def test_zero_and_tiny_blocks(xp, name, method):
    x = weights((4, 256))
    x[0], x[1, :32], x[2] = 0, 0, x[2] * 1e-41
    values = xp.numpy(aq.fake_quantize(xp(x), name, method=method))
    assert not values[0].any()
    assert not values[1, :32].any()
    assert_close(values, x, name)


@every_preset
@pytest.mark.slow_on("jax", "dask")
def test_mse_is_never_worse_than_minmax(xp, name):
    x = weights((4, 256))
    x[0] = xp.numpy(aq.fake_quantize(xp(x), name))[0]  # hard to beat
    plain, searched = block_errors(xp, x, name), block_errors(xp, x, name, method="mse")
    assert (searched <= plain * (1 + 1e-6)).all()
    assert searched.sum() < plain.sum()


@every_preset
@pytest.mark.slow_on("jax", "dask")
def test_importance_moves_the_error_to_other_columns(xp, name):
    x, importance = weights((4, 256)), weights(256, seed=1) ** 4
    importance[:40] = 0
    plain, even = (block_errors(xp, x, name, importance, method=m) for m in ("minmax", "mse"))
    values = xp.numpy(aq.fake_quantize(xp(x), name, method="mse", importance=xp(importance)))
    squares = (values.astype(np.float64) - x) ** 2 * importance
    weighed = squares.reshape(plain.size, -1).sum(axis=1)
    assert (weighed <= plain * (1 + 1e-6)).all()
    assert weighed.sum() < 0.9 * even.sum()


@pytest.mark.parametrize("name", ["q4_0", "q5_0", "iq4_nl", "q6_k"])
@pytest.mark.slow_on("jax", "dask")
def test_negative_scales_can_be_turned_off(xp, name):
    x = weights((4, 256))
    assert xp.numpy(aq.quantize(xp(x), name).scale).min() < 0
    q = aq.quantize(xp(x), name, method="mse", negative_scales=False)
    assert xp.numpy(q.scale).min() > 0
    assert_close(xp.numpy(q.dequantize()), x, name)


@pytest.mark.eager
@every_preset
def test_values_that_are_not_finite_are_an_error(xp, name):
    x = weights((4, 256))
    x[1, 7] = np.nan
    with pytest.raises(aq.NonFiniteError, match=r"\(1, 7\)"):
        aq.quantize(xp(x), name)


@every_preset
@pytest.mark.slow_on("jax", "dask")
def test_saturating_keeps_them_out_of_the_scales(xp, name):
    x = weights((4, 256))
    x[0, :3], x[1, :32] = (np.inf, -np.inf, np.nan), np.nan
    values = xp.numpy(aq.fake_quantize(xp(x), name, nonfinite="saturate"))
    assert (values[0, 0], values[0, 1]) == (values[0, :16].max(), values[0, :16].min())
    finite = ~np.isinf(x)
    assert_close(values[finite], np.nan_to_num(x[finite]), name)


@every_preset
@pytest.mark.parametrize("shift", [0, 8])
@pytest.mark.slow_on("jax", "dask")
def test_observers_and_given_params(xp, name, shift):
    x = weights((4, 256))
    x[:, 32:64] += shift  # a block wholly above zero, among others that are not
    observer = aq.observer("minmax", name)
    observer.update(xp(x))
    given = [observer.params(), aq.quantize(xp(x), name).params]
    for options in [{"method": "percentile", "percentile": 100}, *({"params": p} for p in given)]:
        q = aq.quantize(xp(x), name, **options)
        values = xp.numpy(q.dequantize())
        assert_close(values, x, name)
        assert_same_bits(xp.numpy(from_bytes(to_bytes(q), name, x.shape).dequantize()), values)


@every_preset
def test_params_of_zero_from_a_file_can_be_given(xp, name):
    size, length = RECORDS[name]
    params = from_bytes(xp(np.zeros(length, np.uint8)), name, (size,)).params
    values = xp.numpy(aq.fake_quantize(xp(weights(size)), name, params=params))
    assert np.abs(values).max() < 1e-4


@every_preset
def test_empty_tensors(xp, name):
    data = to_bytes(aq.quantize(xp(np.zeros((0, 256), np.float32)), name))
    assert tuple(from_bytes(data, name, (0, 256)).dequantize().shape) == (0, 256)


def test_bytes_need_whole_blocks_of_a_gguf_type(xp):
    with pytest.raises(aq.ShapeError, match="whole blocks of 256"):
        to_bytes(aq.quantize(xp(weights((1, 64))), "q6_k"))
    with pytest.raises(aq.SchemeError, match="no block type"):
        to_bytes(aq.quantize(xp(weights(32)), "int8"))
    with pytest.raises(aq.ShapeError, match="takes 34 bytes, not 33"):
        from_bytes(xp(np.zeros(33, np.uint8)), "q8_0", (32,))
    with pytest.raises(aq.DTypeError, match="uint8"):
        from_bytes(xp(np.zeros(34, np.int8)), "q8_0", (32,))
    for shape in (32, (32.9,)):
        with pytest.raises(aq.ShapeError, match="sequence of integers"):
            from_bytes(xp(np.zeros(34, np.uint8)), "q8_0", shape)


@pytest.mark.parametrize("name", ["q5_0", "iq4_xs", "q2_k", "q4_k"])
@pytest.mark.slow_on("jax", "dask")
def test_balanced_spares_outliers(xp, name):
    x = np.random.default_rng(0).standard_t(3, (16, 300)).astype(np.float32)
    x[0], x[1] = 0, x[1] * 1e-30
    emphasis = 4 * (x**2).mean(axis=1, keepdims=True) + x**2
    errors = [
        (emphasis * (xp.numpy(aq.fake_quantize(xp(x), name, method=method)) - x) ** 2).sum()
        for method in ("thorough", "balanced", "minmax")
    ]
    assert errors[0] < errors[1] < errors[2]
