import jax
import jax.numpy as jnp
import numpy as np
import pytest

import anyquant as aq
from samples import weights

pytestmark = [pytest.mark.needs("jax"), pytest.mark.versions]


@pytest.mark.parametrize("scheme", ["int8", "mxfp4"])
@pytest.mark.parametrize(
    "mode", [jax.grad, jax.jacfwd, lambda f: jax.jit(jax.grad(jax.checkpoint(f)))]
)
def test_the_gradient_is_straight_through(scheme, mode):
    v = jnp.float32([0.1, 0.5, -0.3, 1])
    assert mode(lambda v: aq.fake_quantize(v, scheme).sum())(v).tolist() == [1, 1, 1, 1]


def test_clipped_values_and_learned_params_follow_lsq():
    def total(x, scale, zero_point):
        return aq.fake_quantize(x, "uint4", params=aq.Params(scale, zero_point)).sum()

    # The levels run from -3 to 12, and the values lie at -8, 1.25, 12.25 and 20.
    x, given = jnp.float32([-4, 0.625, 6.125, 10]), (jnp.float32(0.5), jnp.float32(3.2))
    for mode in (jax.grad, jax.jacfwd):
        to_x, to_scale, to_zero = jax.jit(mode(total, (0, 1, 2)))(x, *given)
        assert to_x.tolist() == [0, 1, 1, 0]
        assert (to_scale, to_zero) == (-3 - 0.25 - 0.25 + 12, -2 * 0.5)
    assert jax.grad(total, 1)(x, *given) == to_scale
    assert total(x, *given) == 11


def test_gradients_for_each_example_and_of_second_order():
    def loss(x):
        return (aq.fake_quantize(x, "int4") ** 2).sum()

    x = weights((3, 8))
    np.testing.assert_array_equal(jax.vmap(jax.grad(loss))(x), 2 * aq.fake_quantize(x, "int4-row"))
    np.testing.assert_array_equal(jax.jit(jax.hessian(loss))(x[0]), 2 * np.eye(8))


def test_no_gradient_leaks_through_a_scale():
    found = jax.grad(lambda x: aq.quantize(x, "int8").dequantize().sum())(jnp.float32([0.3, 1]))
    assert found.tolist() == [0, 0]
