"""NaN and infinity reach the result when asked to, and wherever a call cannot raise."""

from dataclasses import replace

import numpy as np
import pytest

import anyquant as aq
from anyquant.registry.entries import registry
from anyquant_plugins.ggml.iq.types import TYPES as IQ_TYPES
from samples import assert_same_bits, weights

FORMATS = [entry.name for entry in registry().entries("formats")]
PRESETS = [
    pytest.param(entry.name, marks=[pytest.mark.needs("gguf")] * (entry.name in IQ_TYPES))
    for entry in registry().entries("schemes")
]
SCHEMES = [
    *(f"{name}-g32" for name in FORMATS if name not in ("fp16", "bf16", "e8m0")),
    *PRESETS,
    *("int8", "int8-row", "int4-ch1", "int4-asym-3x48", "int4-g32-h64", "fp8-row-h32", "q4_0-h32"),
    aq.Scheme(aq.Int(4), (32,), scale_dtype="bf16", offset_dtype="fp16"),
]
PLACES = ([1, 2, 3], [5, 100, 255])


def spoiled():
    x = weights((8, 256))
    x[PLACES] = np.nan, np.inf, -np.inf
    return x


def asking(xp):
    return {} if xp.lazy else {"nonfinite": "propagate"}


def assert_propagates(xp, scheme, **options):
    x = spoiled()
    values = xp.numpy(aq.fake_quantize(xp(x), scheme, **asking(xp), **options))
    np.testing.assert_array_equal(np.isfinite(values), np.isfinite(x))
    q = aq.quantize(xp(x), scheme, **asking(xp), **options)
    decoded = xp.numpy(q.dequantize())
    assert not np.isfinite(decoded[PLACES]).any()
    kept = np.isfinite(decoded)
    np.testing.assert_array_equal(decoded[kept], values[kept])
    return q, decoded


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_propagates(xp, scheme):
    q, decoded = assert_propagates(xp, scheme)
    if q.scheme.block is not None and scheme != "nf4_dq":  # Its scales share a scale across rows.
        assert np.isfinite(decoded[6:]).all()
    reference = q.to("numpy").dequantize(backend="reference")
    np.testing.assert_array_equal(decoded, reference)
    x = np.ones((3, 256), np.float32)
    x[1, 7], x[2, 9] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        product = xp.numpy(aq.matmul(xp(x), q))
    np.testing.assert_array_equal(np.isfinite(product[0]), np.isfinite(decoded).all(axis=1))
    assert not np.isfinite(product[1:]).any()


@pytest.mark.parametrize(
    ("scheme", "method"),
    [
        *(("int4-row", entry.name) for entry in registry().entries("observers")),
        ("uint4-g32", "hqq"),
        ("binary-g32", "mse"),
        ("q4_k", "thorough"),
        ("q8_0", "balanced"),
        ("nvfp4", "mse"),
    ],
)
def test_every_method_propagates(xp, scheme, method):
    assert_propagates(xp, scheme, method=method)


@pytest.mark.parametrize("scheme", ["int8", "uint4-row", "nvfp4", "mxfp4", "q4_k", "int4-g32-h32"])
def test_given_params_propagate(xp, scheme):
    assert_propagates(xp, scheme, params=aq.quantize(xp(weights((8, 256))), scheme).params)


@pytest.mark.parametrize("scheme", ["int8-row", "fp8", "nf4_dq", "mxfp4", "q4_k", "int4-g32-h32"])
def test_finite_values_give_the_same_bits(xp, scheme):
    x = xp(weights((8, 256)))
    ours, plain = (aq.quantize(x, scheme, nonfinite=mode) for mode in ("propagate", "saturate"))
    assert_same_bits(xp.numpy(ours.data), xp.numpy(plain.data))
    assert_same_bits(xp.numpy(ours.dequantize()), xp.numpy(plain.dequantize()))


def test_a_value_stays_in_its_place_and_a_scale_spoils_only_its_block(xp):
    x = xp([[7, np.nan, -np.inf, 1.25], [7, 0, -2.75, 1]])
    values = aq.fake_quantize(x, "int4-row", **asking(xp))
    np.testing.assert_array_equal(xp.numpy(values), [[7, np.nan, -np.inf, 1], [7, 0, -3, 1]])
    q = aq.quantize(x, "int4-row", **asking(xp))
    np.testing.assert_array_equal(xp.numpy(q.scale), [[np.nan], [1]])


@pytest.mark.parametrize("part", ["scale", "zero_point"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("scale_dtype", ["fp32", "fp16", "e8m0"])
def test_params_that_have_diverged_spoil_their_blocks(xp, part, value, scale_dtype):
    params = replace(aq.Params(xp([1, 1]), xp([1, 1])), **{part: xp([value, 1])})
    options = {"params": params, "scale_dtype": scale_dtype, **asking(xp)}
    x, expected = xp([[1, 2], [3, 4]]), [[np.nan, np.nan], [3, 4]]
    np.testing.assert_array_equal(xp.numpy(aq.fake_quantize(x, "uint4-row", **options)), expected)
    q = aq.quantize(x, "uint4-row", **options)
    np.testing.assert_array_equal(xp.numpy(q.dequantize()), expected)


def test_a_scheme_with_nowhere_to_store_a_nan_is_refused(xp):
    scheme, x = aq.Scheme(aq.Int(4), scale_dtype=None), xp([1.25, np.nan])
    with pytest.raises(aq.OptionError, match="int4 has neither; pass nonfinite='saturate'"):
        aq.quantize(x, scheme, **asking(xp))
    np.testing.assert_array_equal(xp.numpy(aq.fake_quantize(x, scheme, **asking(xp))), [1, np.nan])


@pytest.mark.parametrize("name", ["int8", "fp4"])
def test_delayed_scaling_propagates_in_any_format_and_recovers(xp, name):
    quantizer = aq.FP8Quantizer(aq.FP8Config(name, nonfinite="propagate"))
    assert np.isnan(xp.numpy(quantizer.quantize(xp([1, np.inf])).dequantize())).all()
    np.testing.assert_allclose(xp.numpy(quantizer.quantize(xp([1, 0])).dequantize()), [1, 0])


@pytest.mark.needs("jax")
def test_a_power_of_two_stops_at_its_largest_in_a_traced_call_too():
    import jax

    x, scheme = np.float32([1e30, 1, 2, 3]), aq.Scheme("int8", scale_dtype=aq.PowerOfTwo(4, 9))
    traced = jax.jit(lambda x: aq.quantize(x, scheme).dequantize())(x)
    np.testing.assert_array_equal(traced, aq.quantize(x, scheme).dequantize())
