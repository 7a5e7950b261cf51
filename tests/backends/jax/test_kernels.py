"""The kernels give the bits that the reference gives on NumPy, on awkward values too."""

import jax
import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from samples import (
    FLOAT32_MAX,
    ML_DTYPES,
    PRESETS,
    UNNAMED_SCHEMES,
    assert_same_bits,
    assert_same_tensor,
    weights,
)

pytestmark = pytest.mark.needs("jax")


def awkward():
    x = weights((12, 64))
    x[0, :5], x[1], x[2], x[3] = [np.nan, -np.nan, np.inf, -np.inf, -0.0], 0, np.nan, abs(x[3]) + 9
    x[4], x[5], x[6] = np.round(x[4] * 4) / 2, x[5] * 1e-20, -abs(x[6])
    return x


def check(x, scheme, **options):
    def both(x):
        q = aq.quantize(x, scheme, **options)
        return q, q.dequantize(), aq.fake_quantize(x, scheme, **options), q.codes

    assert aq.which_kernels(jax.numpy.asarray(x), scheme) == "xla"
    found = jax.jit(both)(x)
    with aq.use_backend("reference"):
        expected = both(x)
    assert_same_tensor(found[0], expected[0])
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize(
    "scheme",
    [
        *PRESETS,
        *UNNAMED_SCHEMES,
        *("int8-ch1", "int2-g16", "uint4-g24", "int16-asym-row", "int4-4x1", "fp8_e5m2-asym-5x7"),
    ],
    ids=str,
)
def test_schemes(scheme):
    check(awkward(), scheme, nonfinite="saturate")


@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_tie_of_a_float_format(name):
    # These are all the bfloat16 or float16 values, those halfway between, and their neighbours.
    step = 12 if name == "fp16" else 15
    bits = (np.arange(2 ** (32 - step), dtype=np.uint32) << step)[:, None] + np.uint32(
        [0, 1, -1 % 2**32]
    )
    x = bits.view(np.float32)
    x = np.where((bits & 0x7F800000 == 0) | np.isnan(x), np.float32(np.nan), x)  # No subnormals.
    scheme = aq.Scheme(name, scale_dtype=None)
    check(x, scheme, nonfinite="saturate")
    if scheme.element.nan_code is not None:
        check(x, scheme, nonfinite="propagate")
        check(x, scheme, nonfinite="saturate", overflow="nonsaturating")


@pytest.mark.parametrize(
    ("scheme", "options"),
    [
        *(("mxfp4", {"scale_rule": rule}) for rule in ("ceil", "even", "rceil")),
        ("int4-g16", {"convention": "signed_extreme"}),
        ("fp8_e5m2", {"params": aq.Params(-1e-3), "nonfinite": "propagate"}),
        ("int4-asym-row", {"rounding": "stochastic", "seed": 5}),
        ("fp4-row", {"rounding": "down"}),
    ],
)
def test_options(scheme, options):
    check(awkward(), scheme, **{"nonfinite": "saturate", **options})


@pytest.mark.parametrize(
    "scheme", ["int8-asym", "mxfp8", aq.Scheme("uint4", offset_dtype="fp32")], ids=str
)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_the_largest_values(scheme, dtype):
    top = min(float(ml_dtypes.finfo(dtype).max), FLOAT32_MAX)
    check((np.linspace(-1, 1, 64) * top).astype(dtype), scheme)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "e4m3", "nonfinite": "propagate"},
        {"format": "e5m2fnuz", "scaling": "per_channel", "channel_dim": 1, "clip_to_max": False},
        {"scaling": "block", "block_size": 24, "delayed_scaling": aq.DelayedScaling(2, 2)},
        {"stochastic_rounding": True, "seed": 3},
    ],
)
def test_delayed_scaling_under_jit(options):
    fp8 = aq.FP8Quantizer(aq.FP8Config(**{"nonfinite": "saturate", **options}))
    clean, step = weights((12, 64)), jax.jit(fp8.step)
    ours = theirs = fp8.init(clean)
    for x in (clean, clean * 9, awkward(), clean * 1e-4, clean):
        q, ours = step(x, ours)
        with aq.use_backend("reference"):
            expected, theirs = fp8.step(x, theirs)
        assert_same_tensor(q, expected)
        np.testing.assert_equal(jax.device_get(ours), theirs)
