import itertools

import numpy as np
import pytest

import anyquant as aq
from samples import (
    FLOAT32_MAX,
    INTEGERS,
    MINIFLOATS,
    UNNAMED_SCHEMES,
    assert_same_bits,
    assert_same_tensor,
    weights,
)


@pytest.mark.parametrize(
    ("suffix", "block"),
    [
        ("", (3, 5, 7)),
        ("-row", (1, 1, 7)),
        ("-ch0", (1, 5, 7)),
        ("-ch1", (3, 1, 7)),
        ("-ch-1", (3, 5, 1)),
        ("-g4", (1, 1, 4)),
        ("-2x3", (1, 2, 3)),
    ],
)
def test_each_block_is_scaled_by_its_own_values(xp, suffix, block):
    x = weights((3, 5, 7))
    q = aq.quantize(xp(x), f"int8{suffix}")
    grid = tuple(-(-length // size) for length, size in zip(x.shape, block, strict=True))
    assert tuple(q.scale.shape) == (grid if suffix else ())
    scales, codes = xp.numpy(q.scale).reshape(grid), xp.numpy(q.codes)
    for index in itertools.product(*map(range, grid)):
        where = tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, block, strict=True))
        assert scales[index] == np.abs(x[where]).max() / np.float32(127)
        np.testing.assert_array_equal(codes[where], np.rint(x[where] / scales[index]))


@pytest.mark.parametrize("name", INTEGERS + MINIFLOATS)
@pytest.mark.parametrize("suffix", ["", "-asym-row", "-g16", "-asym-4x8", "-ch1"])
def test_named_schemes_give_the_same_bits_everywhere(xp, name, suffix):
    x, scheme = weights((9, 37)), name + suffix
    q = aq.quantize(xp(x), scheme, method="minmax")
    expected = aq.quantize(x, scheme, method="minmax", backend="reference")
    assert_same_tensor(q, expected)
    assert_same_bits(xp.numpy(q.dequantize()), expected.dequantize(backend="reference"))
    fused = aq.fake_quantize(xp(x), scheme, method="minmax")
    assert_same_bits(xp.numpy(fused), xp.numpy(q.dequantize()))


@pytest.mark.parametrize("scheme", UNNAMED_SCHEMES, ids=str)
def test_codebooks_offsets_and_nested_scales(xp, scheme):
    x = weights((6, 64))
    q = aq.quantize(xp(x), scheme)
    assert_same_tensor(q, aq.quantize(x, scheme, backend="reference"))
    assert aq.error(xp(x), q).sqnr_db > 12
    assert_same_bits(xp.numpy(aq.fake_quantize(xp(x), scheme)), xp.numpy(q.dequantize()))
    assert_same_tensor(aq.quantize(xp(x), scheme, params=q.params), q)


def test_a_nested_scale_is_stored_in_its_own_scheme(xp):
    scheme = aq.Scheme("fp4", (16,), scale_dtype=aq.get_scheme("fp8_e4m3"))
    q = aq.quantize(xp(np.repeat(np.float32([0, 1e-9, 0.1]), 16)), scheme)
    assert q.nbytes == 24 + 3 + 4
    assert float(q.parts["scale"].scale) == pytest.approx(0.1 / 2688)
    assert (xp.numpy(q.scale) > 0).all()
    np.testing.assert_allclose(xp.numpy(q.dequantize())[::16], [0, 0, 0.1], rtol=1e-6)


def test_padding_never_enters_a_range(xp):
    scheme = aq.Scheme("uint4", (4,), offset_dtype="fp32")
    q = aq.quantize(xp([1, 2, 3, 4, 100, 115]), scheme)
    assert (xp.list(q.offset), xp.list(q.scale)[1]) == ([1, 100], 1)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (0,), (0, 3), (3, 0), (2, 1, 3, 1, 5)])
@pytest.mark.parametrize("scheme", ["int4", "uint3-row", "fp8-g4", "int8-asym-2x2", "bf16"])
def test_any_rank_and_size(xp, shape, scheme):
    x = weights(shape)
    q = aq.quantize(xp(x), scheme)
    assert q.shape == tuple(q.codes.shape) == tuple(aq.fake_quantize(xp(x), scheme).shape) == shape
    np.testing.assert_allclose(xp.numpy(q.dequantize()), x, atol=0.15 * np.abs(x).max(initial=0))


def test_results_keep_the_library_device_and_dtype(xp):
    for dtype in xp.dtypes:
        x = xp(weights((4, 32), dtype))
        q = aq.quantize(x, "int8-row")
        for result in (q.dequantize(), aq.dequantize(q), aq.fake_quantize(x, "int8-row")):
            assert (type(result), result.dtype) == (type(x), x.dtype)
            assert getattr(result, "device", None) == getattr(x, "device", None)
        assert xp.numpy(q.dequantize(dtype="float32")).dtype == np.float32
        assert_same_tensor(q, aq.quantize(weights((4, 32), dtype), "int8-row", backend="reference"))


@pytest.mark.parametrize(
    ("count", "scheme", "nbytes"),
    [
        (5, "int4", 3 + 4),
        (65, "int8-g64", 65 + 8),
        (384, "int4-asym-g128", 192 + 12 + 2),
        (3, "fp16", 6),
    ],
)
def test_sizes_count_what_is_stored(xp, count, scheme, nbytes):
    q = aq.quantize(xp(weights(count)), scheme)
    assert (q.nbytes, q.bits_per_value) == (nbytes, 8 * nbytes / count)


@pytest.mark.parametrize("scheme", ["int8-row", "uint4-row", "fp8-row", "fp8-asym-row", "fp4-g4"])
@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.parametrize("scale_dtype", ["float32", "float16"])
def test_a_zero_row_has_a_finite_scale_and_comes_back_zero(xp, scheme, method, scale_dtype):
    x = weights((3, 8))
    x[1] = 0
    q = aq.quantize(xp(x), scheme, method=method, scale_dtype=scale_dtype)
    assert (np.isfinite(xp.numpy(q.scale)) & (xp.numpy(q.scale) != 0)).all()
    assert xp.list(q.dequantize())[1] == [0] * 8


@pytest.mark.parametrize("scheme", ["int8", "int2", "uint2", "int8-asym", "fp4", "e5m2-asym"])
@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_the_largest_floats_stay_finite(xp, scheme, method):
    x = np.float32([FLOAT32_MAX, -FLOAT32_MAX, 0, 1e-30, 2e38])
    result = xp.numpy(aq.quantize(xp(x), scheme, method=method).dequantize())
    assert np.isfinite(result).all()
    assert result[0] > 1e38 > -1e38 > result[1]


def test_asymmetric_ranges_include_zero(xp):
    x = np.arange(-22, -14, dtype=np.float32)
    q = aq.quantize(xp(x), "int8-asym")
    assert (float(q.scale), int(q.zero_point)) == (np.float32(22) / np.float32(255), 127)
    assert len(set(xp.list(q.dequantize()))) == len(x)


def test_rounding_comes_before_the_zero_point(xp):
    assert xp.list(aq.quantize(xp([0.5]), "uint8", params=aq.Params(1, 1)).codes) == [1]


def test_codes_span_the_whole_range_unless_narrow(xp):
    x, params = xp([-1e30, 1e30]), aq.Params(1e-30)
    assert xp.list(aq.quantize(x, "int8", params=params).codes) == [-128, 127]
    assert xp.list(aq.quantize(x, aq.Scheme(aq.Int(8, narrow=True)), params=params).codes) == [
        -127,
        127,
    ]


def test_a_fixed_zero_point_is_not_stored(xp):
    q = aq.quantize(xp([-127, 0, 50]), aq.Scheme("uint8", zero_point=128))
    assert (xp.list(q.codes), int(q.zero_point), q.nbytes) == ([1, 128, 178], 128, 7)
    assert aq.quantize(xp([1]), "int8").zero_point is None


@pytest.mark.parametrize(
    ("convention", "divisor"), [("amax", 7), ("half_range", 7.5), ("signed_extreme", -8)]
)
def test_conventions(xp, convention, divisor):
    q = aq.quantize(xp([[3, -1], [1, -3]]), "int4-row", convention=convention)
    scale = np.float32(3) / np.float32(divisor)
    assert xp.list(q.scale) == [[scale], [abs(scale)]]


def test_codes_come_from_the_scale_as_stored(xp):
    x = weights((8, 64))
    q = aq.quantize(xp(x), "int8-row", scale_dtype="bf16")
    scale = (np.abs(x).max(1, keepdims=True) / 127).astype("bfloat16").astype(np.float32)
    assert_same_bits(xp.numpy(q.scale), scale)
    np.testing.assert_array_equal(xp.numpy(q.codes), np.clip(np.rint(x / scale), -128, 127))
    assert q.nbytes == 8 * 64 + 8 * 2


@pytest.mark.parametrize("method", ["minmax", "mse"])
@pytest.mark.eager
def test_a_scale_too_large_for_its_format_is_an_error(xp, method):
    with pytest.raises(aq.ScaleError, match=r"78740\.2 lies outside fp16"):
        aq.quantize(xp([1e7] * 32), "int8-g32", scale_dtype="fp16", method=method)


@pytest.mark.parametrize("options", [{}, {"method": "mse"}, {"params": aq.Params(1)}])
@pytest.mark.parametrize("operation", [aq.quantize, aq.fake_quantize])
@pytest.mark.eager
def test_nonfinite_values_are_counted_and_located(xp, options, operation):
    x = weights((4, 50))
    x[2, 7], x[3, 0] = -np.inf, np.nan
    with pytest.raises(aq.NonFiniteError, match=r"2 values .* \(2, 7\)") as caught:
        operation(xp(x), "int8-row", **options)
    assert (caught.value.count, caught.value.index) == (2, (2, 7))


@pytest.mark.parametrize(
    ("scheme", "mode", "expected"),
    [
        ("int8", "saturate", [0, 448, -448 / 127 * 128, 448]),
        ("uint8", "saturate", [0, 448, 0, 448]),
        ("fp4", "saturate", [0, 448, -448, 448]),
        ("e4m3", "saturate", [np.nan, 448, -448, 448]),
        ("e4m3", "propagate", [np.nan, np.nan, np.nan, 448]),
        ("e5m2", "propagate", [np.nan, np.inf, -np.inf, 448]),
    ],
)
def test_nonfinite_values_can_be_let_through(xp, scheme, mode, expected):
    q = aq.quantize(xp([np.nan, np.inf, -np.inf, 448]), scheme, nonfinite=mode)
    np.testing.assert_allclose(xp.numpy(q.dequantize()), expected, rtol=1e-6)


def test_given_params_may_be_a_vector_of_channels(xp):
    q = aq.quantize(xp([[1, 2], [8, 12]]), "int8-ch0", params=aq.Params(xp([1, 4])))
    assert xp.list(q.codes) == [[1, 2], [2, 3]]


@pytest.mark.parametrize(
    ("scheme", "options", "kind", "message"),
    [
        ("int8", {"params": aq.Params(0)}, aq.ScaleError, "nonzero"),
        ("int8", {"params": aq.Params(np.inf)}, aq.ScaleError, "infinite"),
        ("int8", {"params": aq.Params(1, 3)}, aq.ScaleError, "-asym"),
        ("uint4", {"params": aq.Params(1)}, aq.ScaleError, "needs a zero_point"),
        ("uint4", {"params": aq.Params(1, 16)}, aq.ScaleError, "not a value of uint4"),
        ("uint4", {"params": aq.Params(1, 0.5)}, aq.ScaleError, "not a value of uint4"),
        ("int8-row", {"params": aq.Params([1, 2, 3])}, aq.ShapeError, r"\(2, 1\)"),
        ("int8", {"params": (1, 0)}, aq.DTypeError, "aq.Params"),
        ("int8", {"params": aq.Params(1), "method": "mse"}, aq.OptionError, "params are given"),
        ("fp16", {"method": "mse"}, aq.OptionError, "no scales"),
        ("int8-ch2", {}, aq.ShapeError, "axis 2"),
        ("int8", {"method": "msee"}, aq.OptionError, "did you mean 'mse'"),
        ("int8", {"conventon": "amax"}, aq.OptionError, "did you mean 'convention'"),
        ("uint8", {"convention": "half_range"}, aq.OptionError, "symmetric"),
        ("int8", {"nonfinite": "ignore"}, aq.OptionError, "raise, saturate"),
        ("int8", {"overflow": "nonsaturating"}, aq.OptionError, "has neither"),
        ("int8", {"backend": "nmupy"}, aq.BackendError, "did you mean 'numpy'"),
    ],
)
def test_bad_arguments(xp, scheme, options, kind, message):
    with pytest.raises(kind, match=message):
        aq.quantize(xp(weights((2, 3))), scheme, **options)


def test_only_float_arrays_are_quantized(xp):
    with pytest.raises(aq.DTypeError, match="int32"):
        aq.quantize(xp([1], np.int32), "int8")
    with pytest.raises(aq.DTypeError, match="got list"):
        aq.quantize([1.0], "int8")


@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e30])
def test_error_matches_float64_formulas(xp, magnitude):
    x = weights((300, 300)) * np.float32(magnitude)
    q = aq.quantize(xp(x), "int4-g32")
    a, b = x.astype(np.float64).ravel(), xp.numpy(q.dequantize()).astype(np.float64).ravel()
    report = aq.error(xp(x), q)
    assert report.mse == pytest.approx(np.mean((a - b) ** 2), rel=1e-5, abs=0)
    assert report.mae == pytest.approx(np.mean(abs(a - b)), rel=1e-5, abs=0)
    assert report.max_error == pytest.approx(abs(a - b).max(), rel=1e-6, abs=0)
    assert report.cosine == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-6)
    assert report.sqnr_db == pytest.approx(10 * np.log10(a @ a / ((a - b) @ (a - b))), abs=1e-4)


def test_error_of_an_exact_copy_and_of_a_wrong_shape(xp):
    assert aq.error(xp([0, 0]), xp([0, 0])) == aq.ErrorReport(0, 0, 0, 1, np.inf)
    with pytest.raises(aq.ShapeError):
        aq.error(xp([0, 0]), xp([0]))
