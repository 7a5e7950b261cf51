"""A quantized tensor acts as an array under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_bits, weights

pytestmark = pytest.mark.needs("jax")

HOST = aq.quantize(weights((6, 32)), "int4-g16")
VALUES = HOST.dequantize()


def test_traced_indices_look_up_rows():
    rows = np.int32([[5, -1], [0, 2]])
    found = jax.jit(lambda q, rows: aq.concat([q[rows], q[None, :2]]))(HOST.to("jax"), rows)
    assert_same_bits(found, np.concatenate([VALUES[rows], VALUES[None, :2]]))


def test_a_transpose_that_is_read_in_a_trace_keeps_no_tracer():
    view = HOST.to("jax").T
    assert_same_bits(jax.jit(lambda: view.dequantize())(), VALUES.T)
    assert_same_bits(view, VALUES.T)


def test_products_have_gradients_and_take_numpy_weights():
    gradient = jax.jit(jax.grad(lambda x: (x @ HOST @ HOST.T).sum()))(jnp.ones(6))
    np.testing.assert_allclose(gradient, (VALUES @ VALUES.T).sum(axis=1), rtol=1e-4, atol=1e-4)
