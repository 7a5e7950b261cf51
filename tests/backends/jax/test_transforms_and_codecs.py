"""Transforms and codecs under jit and grad."""

import jax
import numpy as np
import pytest

import anyquant as aq
from anyquant.dispatch.transforms import transformed
from example_plugins import Shear
from samples import assert_same_bits, assert_same_tensor, weights

pytestmark = pytest.mark.needs("jax")

X = weights((4, 192))


@pytest.mark.parametrize("scheme", ["int8-asym-row-h64", "int8-row-hrow", "trellis3"])
def test_compiling_changes_no_bit(scheme):
    q, expected = jax.jit(lambda x: aq.quantize(x, scheme))(X), aq.quantize(X, scheme)
    assert_same_tensor(q, expected)
    assert_same_bits(np.asarray(jax.jit(aq.dequantize)(q)), expected.dequantize())


def test_the_gradient_is_straight_through_between_the_two_transforms():
    scheme, upstream = aq.Scheme(aq.Int(4), (None,), transform=Shear(8)), weights((4, 192), seed=1)
    forward = transformed(np.eye(192, dtype="f4"), scheme)

    def by_hand(x, scale):
        inner = aq.fake_quantize(x @ forward, scheme.plain, params=aq.Params(scale))
        return (inner @ np.linalg.inv(forward) * upstream).sum()

    def ours(x, scale):
        return (aq.fake_quantize(x, scheme, params=aq.Params(scale)) * upstream).sum()

    scale = np.full((4, 1), 0.15, np.float32)
    found, expected = (jax.jit(jax.grad(f, (0, 1)))(X, scale) for f in (ours, by_hand))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3)
