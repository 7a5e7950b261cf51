"""MX, NVFP4, NF4, and the methods that search their scales."""

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from samples import FLOAT32_MAX, PRESETS, assert_same_bits, assert_same_tensor, weights


@pytest.mark.parametrize(("name", "bits"), PRESETS.items())
def test_every_library_gives_the_same_bits(xp, name, bits):
    x = weights((4, 128))
    x[1] = 0
    q, expected = aq.quantize(xp(x), name), aq.quantize(x, name, backend="reference")
    assert_same_tensor(q, expected)
    assert_same_bits(xp.numpy(q.dequantize()), expected.dequantize(backend="reference"))
    assert (q.scheme.name, q.bits_per_value) == (name, bits)
    assert not xp.numpy(q.dequantize())[1].any()


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("amax", [0, 1e-36, FLOAT32_MAX])
def test_extreme_tensors_stay_finite(xp, name, amax):
    x = np.linspace(-1, 1, 70, dtype=np.float32) * np.float32(amax)
    for method in ("minmax", "mse"):
        decoded = xp.numpy(aq.fake_quantize(xp(x), name, method=method)).astype(np.float64)
        assert np.abs(decoded - x).max() <= 0.3 * amax


@pytest.mark.parametrize(
    ("rule", "expected"),
    [(None, 896), ("floor", 896), ("even", 896), ("ceil", 960), ("rceil", 960)],
)
def test_the_scale_rule_decides_whether_an_amax_is_clipped(xp, rule, expected):
    decoded = aq.fake_quantize(xp([957] * 32), "mxfp8", scale_rule=rule)
    assert xp.list(decoded) == [expected] * 32


def test_the_neighbours_of_a_power_of_two_get_different_exponents(xp):
    maxima = [np.nextafter(np.float32(1024), np.float32(end)) for end in (0, 1024, 2048)]
    x = xp(np.repeat(maxima, 32))
    assert xp.list(aq.quantize(x, "mxfp8").scale) == [2, 4, 4]
    assert xp.list(aq.quantize(x, "mxfp8", scale_rule="ceil").scale) == [4, 4, 8]
    assert xp.list(aq.quantize(x, "mxint8").parts["scale"].codes) == [136, 137, 137]


def test_e8m0_casts_as_in_ml_dtypes(xp):
    x = np.ldexp(np.float32([[1], [1.49], [1.5], [1.99]]), np.arange(-125, 127)).ravel()
    assert_same_bits(
        xp.numpy(aq.encode(xp(x), "e8m0")), x.astype(ml_dtypes.float8_e8m0fnu).view("u1")
    )
    codes = np.arange(1, 256, dtype=np.uint8)
    expected = codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    np.testing.assert_array_equal(xp.numpy(aq.decode(xp(codes), "e8m0")), expected)


def test_nvfp4_holds_block_scales_in_the_normal_range(xp):
    x = np.repeat(np.float32([0, 1e-9, 0.1]), 16)
    q = aq.quantize(xp(x), "nvfp4")
    scales = q.parts["scale"]
    assert xp.numpy(scales.scale) == np.float32(0.1) / np.float32(2688)
    assert xp.list(aq.decode(scales.codes, "fp8_e4m3")) == [2**-6, 2**-6, 448]
    assert xp.list(q.codes) == [0] * 32 + [7] * 16


@pytest.mark.parametrize("method", ["minmax", "mse", "percentile"])
def test_the_tensor_scale_can_be_fixed(xp, method):
    x = xp(weights((2, 32)))
    q = aq.quantize(x, "nvfp4", method=method, scale_params=aq.Params(2**-6))
    assert float(q.parts["scale"].scale) == 2**-6
    assert aq.error(x, q).sqnr_db > 17


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.slow_on("jax", "dask")
def test_the_search_gains_and_harms_no_block(xp, name):
    x = weights((8, 256))
    searched, plain = (
        np.square(xp.numpy(aq.fake_quantize(xp(x), name, method=method)) - x).reshape(-1, 64).sum(1)
        for method in ("mse", "minmax")
    )
    assert (searched <= plain * (1 + 1e-6)).all()
    assert searched.sum() < plain.sum() or name == "mxint8"


@pytest.mark.parametrize("scheme", ["int4-g32", "uint3", "int4-ch1", "mxfp4", "nvfp4", "nf4"])
@pytest.mark.slow_on("jax", "dask")
def test_importances_lower_the_weighted_error(xp, scheme):
    x, importance = weights((40, 100)), weights(100, seed=1) ** 4
    importance[:9] = 0

    def weighted_error(**options):
        decoded = aq.fake_quantize(xp(x), scheme, method="mse", **options)
        return np.sum(np.square(xp.numpy(decoded) - x) * importance)

    gain = 1.001 if "ch1" in scheme else 0.99  # a column's own scale is indifferent
    assert weighted_error(importance=xp(importance)) < gain * weighted_error()
    assert weighted_error(importance=xp(importance * 0)) == pytest.approx(weighted_error(), 1e-3)


@pytest.mark.parametrize(
    "scheme",
    [aq.Scheme("uint3", (64,), offset_dtype="fp16"), "uint4-g48", "int3-row", "nf4", "q4_0"],
    ids=str,
)
@pytest.mark.slow_on("jax", "dask")
def test_hqq_lowers_the_lp_error(xp, scheme):
    x = weights((8, 256))

    def loss(**options):
        return np.mean(np.abs(xp.numpy(aq.fake_quantize(xp(x), scheme, **options)) - x) ** 0.7)

    assert loss(method="hqq", iterations=6) <= loss(method="hqq", iterations=1) < loss()


def test_options_that_do_not_apply_are_refused():
    x = weights((2, 32))
    for scheme, options, message in [
        ("int8", {"scale_rule": "ceil"}, "powers of two"),
        ("mxfp4", {"convention": "half_range"}, "scale_rule"),
        ("mxfp4", {"scale_rule": "round"}, "rceil"),
        ("mxfp4", {"scale_params": aq.Params(1)}, "has none"),
        ("nf4", {"rounding": "stochastic"}, "nearest"),
        ("nf4", {"method": "mse", "importance": np.ones(2)}, "per column"),
        ("nf4", {"method": "mse", "importance": -np.ones(32)}, "negative"),
        ("nf4", {"method": "hqq", "p": 2}, "p must"),
    ]:
        with pytest.raises(aq.AnyquantError, match=message):
            aq.quantize(x, scheme, **options)


@pytest.mark.parametrize("name", [*PRESETS, "nf4-g16"])
def test_files_hold_them(name, tmp_path):
    q = aq.quantize(weights((3, 65)), name)
    aq.save(tmp_path / "q.safetensors", {"q": q})
    assert_same_tensor(aq.load(tmp_path / "q.safetensors")["q"], q)


@pytest.mark.parametrize("p", [0.3, 0.7, 1])
@pytest.mark.parametrize(
    "scheme",
    ["int4-asym-g64", "int3-row", "uint4-g20", "nf4", "mxfp4", "q4_1", "q4_k", "q6_k", "nvfp4"],
)
def test_hqq_s_kernel_finds_the_loss_of_its_reference(scheme, p):
    has_wide_scales = not scheme.startswith(("q", "nv"))
    sizes = np.logspace(-12, 12, 17, dtype=np.float32)[:, None] ** has_wide_scales
    x = weights((17, 288)) * sizes
    x[3, 5] = np.nan
    ours, reference = (
        aq.fake_quantize(x, scheme, method="hqq", p=p, nonfinite="saturate", backend=backend)
        for backend in ("numpy", "reference")
    )
    losses = (np.nanmean(np.abs(own - x) ** p, axis=1) for own in (ours, reference))
    np.testing.assert_allclose(*losses, rtol=0.002)


def test_hqq_is_no_worse_than_minmax_in_blocks_far_from_zero():
    x = np.random.default_rng(0).standard_normal((256, 32), np.float32) / 1000 + 1000
    scheme = aq.Scheme(aq.Int(4, signed=False), (32,), offset_dtype="fp32")
    hqq, minmax = (
        np.sum(np.abs(aq.fake_quantize(x, scheme, method=method) - x) ** 0.7, axis=1)
        for method in ("hqq", "minmax")
    )
    assert (hqq <= 1.001 * minmax).all()


@pytest.mark.parametrize("shape", [(300, 257), (70, 1000), (2**16, 1), (9000, 14), (1, 2**17 + 3)])
@pytest.mark.parametrize("scheme", ["binary-row", "binary-g7", "binary-ch1"])
def test_a_large_tensor_s_mean_magnitudes_have_the_reference_s_bits(scheme, shape):
    x = weights(shape)
    assert_same_tensor(aq.quantize(x, scheme), aq.quantize(x, scheme, backend="reference"))
