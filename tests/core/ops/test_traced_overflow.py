"""What raises on values outside ``jax.jit`` does not become a wrong number inside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_bits, weights

pytestmark = pytest.mark.needs("jax")


@pytest.mark.parametrize(
    "decode", [aq.fake_quantize, lambda *a, **k: aq.quantize(*a, **k).dequantize()]
)
def test_a_transformed_value_beyond_fp16_scales_is_not_hidden(decode):
    x, scheme = weights((2, 64)), aq.get_scheme("int8-g32-h32", scale_dtype="fp16")
    x[1, 3] = 1e9
    with pytest.raises(aq.ScaleError):
        decode(x, scheme)
    values = jax.jit(lambda x: decode(x, scheme))(x)
    assert not np.isfinite(values[1, 3])
    assert_same_bits(values[:1], decode(x[:1], scheme))


def test_a_given_scale_beyond_fp16_is_not_hidden():
    def rounded(x, scale):
        return aq.quantize(x, "int8-row", params=aq.Params(scale), scale_dtype="fp16").dequantize()

    x, scale = np.float32([[3, 4], [1e7, 1e8]]), np.float32([[1], [1e6]])
    with pytest.raises(aq.ScaleError):
        rounded(x, scale)
    np.testing.assert_array_equal(jax.jit(rounded)(x, scale), [[3, 4], [np.nan, np.nan]])


def test_a_nan_gets_no_code_of_a_format_without_one():
    encode = jax.jit(lambda x: aq.encode(x, "int4"))
    assert encode(jnp.float32([2, np.inf])).tolist() == [2, 7]
    with pytest.raises(Exception, match="int4 has no NaN"):  # JAX wraps the error in its own.
        jax.block_until_ready(encode(jnp.float32([2, np.nan])))
