"""``fake_quantize`` with the core's straight-through gradient, in forward and reverse mode."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from anyquant import Params, Scheme, fake_quantize as rounded_to, get_scheme
from anyquant.common.arrays import is_lazy
from anyquant.extend import Array, round_trip
from anyquant.ops.gradients import param_gradients, straight_through, unclipped

_PARTS = ("scale", "zero_point", "offset")


def fake_quantize(x: jax.Array, params: Params | None, arguments: dict[str, Any]) -> Array:
    learnable = {
        name: part
        for name in _PARTS
        if isinstance(part := getattr(params, name, None), jax.Array)
        and jnp.issubdtype(part.dtype, jnp.floating)
    }
    if params is not None and "zero_point" in learnable:
        # A learned zero point is a float, so round it to a level.
        level = Scheme(get_scheme(arguments["scheme"]).element, scale_dtype=None)
        rounded = rounded_to(learnable["zero_point"], level, nonfinite=arguments["nonfinite"])
        params = replace(params, zero_point=rounded)
    values, scheme, used = round_trip(x, params, arguments)
    learnable = {name: part for name, part in learnable.items() if is_lazy(part)}
    if not (is_lazy(x) or learnable) or not isinstance(values, jax.Array) or x.size == 0:
        return values
    exact = values
    if learnable and x.dtype.itemsize < 4:  # 16 bits would distort the quantization errors.
        exact = round_trip(x.astype(jnp.float32), params, arguments)[0]
    return _straight_through(scheme, x, learnable, lax.stop_gradient((values, exact, used)))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _straight_through(scheme: Scheme, x: Array, learnable: dict[str, Array], results: Any) -> Array:
    return results[0]


@partial(_straight_through.defjvp, symbolic_zeros=True)
def _tangent(scheme: Scheme, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, learnable, (values, exact, used) = primals
    inside = unclipped(x, scheme, used)
    still = isinstance(tangents[0], SymbolicZero)
    tangent = (
        jnp.zeros_like(values) if still else straight_through(tangents[0], inside, scheme, False)
    )
    moving = {name: t for name, t in tangents[1].items() if not isinstance(t, SymbolicZero)}

    def gradients(upstream: Array) -> dict[str, Array]:
        flat = param_gradients(upstream, x, exact, inside, scheme, used)
        return {name: _shaped(getattr(flat, name), learnable[name]) for name in moving}

    if moving:  # The core defines the gradients. They are linear, and the tangent is the transpose.
        tangent = tangent + jax.vjp(gradients, jnp.zeros_like(values))[1](moving)[0]
    return _straight_through(scheme, *primals), tangent


def _shaped(gradient: jax.Array, part: jax.Array) -> jax.Array:
    gradient = gradient.sum() if part.size == 1 else gradient
    return gradient.reshape(part.shape).astype(part.dtype)
