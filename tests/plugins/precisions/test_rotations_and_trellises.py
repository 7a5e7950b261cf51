"""Transforms, codecs and signs give the same bits in every library."""

import numpy as np
import pytest

import anyquant as aq
from example_plugins import Shear, Trits
from samples import FLOAT32_MAX, assert_same_bits, assert_same_tensor, weights

SHEARED = aq.Scheme(aq.Int(4), (32,), transform=Shear(8))


def assert_like_the_reference(xp, x, scheme):
    q, expected = aq.quantize(xp.asarray(x), scheme), aq.quantize(x, scheme, backend="reference")
    assert_same_tensor(q, expected)
    assert_same_bits(xp.numpy(q.dequantize()), expected.dequantize(backend="reference"))


@pytest.mark.parametrize(
    ("scheme", "width"),
    [
        ("int4-g32-h64", 128),
        ("uint8-row-h32", 96),
        ("int8-h256", 256),
        ("fp8_e4m3-ch0-w128", 128),
        ("int8-row-hrow", 576),
        ("int8-row-hrow", 77),
        ("int6-g8-h6", 24),
        ("mxfp4-h32", 64),
        ("nvfp4-h16", 64),
        ("q4_0-h32", 64),
        (SHEARED, 64),
    ],
    ids=str,
)
def test_a_transform_gives_the_same_bits(xp, scheme, width):
    assert_like_the_reference(xp, weights((2, 3, width)), scheme)


@pytest.mark.parametrize(
    ("scheme", "width"),
    [
        ("tcq1", 64),
        ("trellis3", 192),
        ("tcq4-g64-h64", 128),
        ("tcq5", 64),
        (aq.Scheme(Trits()), 15),
    ],
    ids=str,
)
def test_a_codec_gives_the_same_bits(xp, scheme, width):
    assert_like_the_reference(xp, weights((3, width)), scheme)


@pytest.mark.parametrize("scheme", ["binary-row", "binary", "binary-g16", "binary-ch1"])
def test_signs_get_the_mean_magnitude_as_their_scale(xp, scheme):
    x = weights((4, 40))
    assert_like_the_reference(xp, x, scheme)
    q = aq.quantize(x, scheme, backend="numpy")
    assert np.array_equal(np.unpackbits(q.data, bitorder="little"), x.ravel() > 0)
    for factor in (0.99, 1.01):
        assert aq.error(x, q).mse < aq.error(x, q.dequantize(backend="numpy") * factor).mse


@pytest.mark.parametrize("scheme", ["int8-row-h64", "int4-asym-g32-hrow"])
def test_the_largest_values_and_non_finite_ones_stay_finite(xp, scheme):
    x = np.full((3, 192), FLOAT32_MAX, np.float32)
    x[1:] = weights((2, 192))
    x[2, 5], x[2, 70] = np.nan, -np.inf
    y = xp.numpy(aq.fake_quantize(xp(x), scheme, nonfinite="saturate"))
    assert np.isfinite(y).all()
    assert y[0].min() > 1e32
    usable = np.isfinite(x[2])
    assert (
        aq.error(
            x[2, usable],
            y[2, usable],
        ).sqnr_db
        > 17
    )
    assert y[2, 70] < -np.abs(x[2, 64:128][usable[64:128]]).max() * 0.8


@pytest.mark.parametrize("scheme", ["int8-g32-h64", SHEARED, "trellis3"], ids=str)
def test_a_product_transforms_the_inputs_instead(xp, scheme):
    x, q = weights((3, 192), seed=1), aq.quantize(xp(weights((8, 192))), scheme)
    expected = x @ xp.numpy(q.dequantize()).T
    np.testing.assert_allclose(xp.numpy(aq.matmul(xp(x), q)), expected, atol=2e-4)


@pytest.mark.parametrize("name", ["minmax", "percentile"])
def test_an_observer_sees_the_transformed_values(xp, name):
    x, scheme = weights((8, 64)), aq.get_scheme("int8-h64")
    rotated, plain = aq.observer(name, scheme), aq.observer(name, "int8")
    for batch in (x[:4], x[4:]):
        rotated.update(xp(batch))
        plain.update(xp(scheme.transform.forward(batch)))
    assert_same_bits(xp.numpy(rotated.params().scale), xp.numpy(plain.params().scale))
