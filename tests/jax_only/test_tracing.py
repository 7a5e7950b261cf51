import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anyquant as aq
from samples import INTEGERS, MINIFLOATS, assert_same_bits, weights

SUFFIXES = ["", "-asym-row", "-g16", "-asym-4x8", "-ch1"]


@pytest.mark.parametrize(("number", "name"), list(enumerate(INTEGERS + MINIFLOATS)))
def test_jit_gives_the_same_bits(number, name):
    x, scheme = weights((64, 100)), name + SUFFIXES[number % len(SUFFIXES)]

    @jax.jit
    def traced(x):
        q = aq.quantize(x, scheme)
        return q.data, q.scale, q.dequantize()

    q = aq.quantize(x, scheme, backend="reference")
    expected = q.data, q.scale, q.dequantize(backend="reference")
    for ours, theirs in zip(traced(x), expected, strict=True):
        assert_same_bits(ours, theirs)


def test_traced_arrays_saturate_since_they_cannot_raise():
    x = jnp.asarray([7, np.inf, np.nan, -2.2])
    assert jax.jit(lambda x: aq.fake_quantize(x, "int4"))(x).tolist() == [7, 7, 0, -2]
    with pytest.raises(aq.NonFiniteError):
        aq.fake_quantize(x, "int4")


def test_state_refuses_to_be_traced():
    with pytest.raises(aq.BackendError, match="Tracer"):
        jax.jit(aq.observer("minmax", "int8").update)(jnp.ones(3))


def test_float32_subnormals_count_as_zero():
    x = np.float32([1e-38, 1e-37])
    assert aq.quantize(x, "int8").codes.tolist() == [1, 9]
    assert aq.quantize(jnp.asarray(x), "int8").codes.tolist() == [0, 9]


def test_32_bit_counts_do_not_wrap_silently():
    observer = aq.observer("percentile", "int8").update(np.ones(2**11, np.float32))
    for _ in range(20):
        observer.merge(observer)
    with pytest.raises(aq.CalibrationError, match="cannot count past"):
        observer.update(jnp.ones(1))
