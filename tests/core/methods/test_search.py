import numpy as np
import pytest

import anyquant as aq
from samples import UNNAMED_SCHEMES, weights

SCHEMES = ["int2-g32", "int4-g32", "uint3-g32", "int8-row", "int16-g32", "fp4-g32", "fp8-asym-g32"]


def block_errors(xp, x, q, size):
    return ((xp.numpy(q.dequantize()).astype(np.float64) - x) ** 2).reshape(-1, size).sum(1)


@pytest.mark.parametrize("scheme", SCHEMES + UNNAMED_SCHEMES[:5], ids=str)
@pytest.mark.slow_on("jax", "dask")
def test_no_block_is_worse_than_with_minmax(xp, scheme):
    x = weights((200, 32))
    x[0], x[1], x[2] = 0, 0.25, np.arange(32) % 15 - 7
    size = aq.get_scheme(scheme).block[0] or 32
    searched = block_errors(xp, x, aq.quantize(xp(x), scheme, method="mse"), size)
    plain = block_errors(xp, x, aq.quantize(xp(x), scheme, method="minmax"), size)
    assert (searched <= plain).all()
    assert searched.sum() < 0.97 * plain.sum()


@pytest.mark.parametrize("scheme", [*SCHEMES, "int4", "uint4-ch1", "uint2", "int3-8x8", "fp4-ch0"])
@pytest.mark.slow_on("jax", "dask")
def test_the_error_agrees_with_the_definition(xp, scheme):
    x = weights((30, 70))
    options = {"method": "mse", "scale_dtype": "bf16"}
    expected = aq.error(x, aq.quantize(x, scheme, backend="reference", **options)).mse
    assert aq.error(xp(x), aq.quantize(xp(x), scheme, **options)).mse == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("size", [64, 20_000])
@pytest.mark.slow_on("jax", "dask")
def test_the_search_is_near_brute_force(xp, bits, size):
    x, top = weights((20_000 // size, size)), 2 ** (bits - 1)
    scales = (
        np.geomspace(0.03, 1.2, 300)[:, None, None] * np.abs(x).max(1, keepdims=True) / (top - 1)
    )
    errors = ((np.clip(np.rint(x / scales), -top, top - 1) * scales - x) ** 2).sum(2)
    q = aq.quantize(xp(x), f"int{bits}-row", method="mse", negative_scales=False)
    assert block_errors(xp, x, q, size).sum() < 1.02 * errors.min(0).sum()


def test_negative_scales_help_and_can_be_turned_off(xp):
    x = xp(weights((64, 64)))
    signed, positive = (
        aq.quantize(x, "int4-g32", method="mse", negative_scales=on) for on in (True, False)
    )
    assert xp.numpy(signed.scale).min() < 0 < xp.numpy(positive.scale).min()
    assert aq.error(x, signed).mse < 0.95 * aq.error(x, positive).mse


def test_nonfinite_values_do_not_move_the_search(xp):
    x = weights(64)
    spoiled = np.append(x, np.float32([np.nan, np.inf]))
    clean = aq.quantize(xp(np.append(x, np.float32([0, 0]))), "int4", method="mse")
    assert float(
        aq.quantize(xp(spoiled), "int4", method="mse", nonfinite="saturate").scale
    ) == float(clean.scale)


def test_zeros_in_a_format_that_has_no_zero_raise_no_warning(xp):
    scheme = aq.Scheme(aq.Codebook([-0.25, 0.5]), axis=0, scale_dtype="fp8_e5m2")
    with np.errstate(over="raise"):
        q = aq.quantize(xp(np.zeros(10, np.float32)), scheme, method="mse")
    assert np.abs(xp.numpy(q.dequantize())).max() < 1e-5
