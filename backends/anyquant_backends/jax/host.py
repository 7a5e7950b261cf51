"""Runs work in NumPy. Outside ``jit``, JAX compiles each step and searches far more slowly."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from anyquant import Codec, use_backend
from anyquant.dispatch.codecs import encode_blocks
from anyquant.dispatch.nested import each_leaf
from anyquant.extend import Array


def has_host_views(*arguments: Any) -> bool:
    answers = []

    def ask(value: Any) -> Any:
        answers.append(_is_viewable(value))
        return value

    each_leaf(arguments, ask)
    return all(answers)


def _is_viewable(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    return not isinstance(value, jax.Array) or [d.platform for d in value.devices()] == ["cpu"]


def on_host_views(function: Callable[..., Any], *arguments: Any) -> Any:
    devices: list[Any] = []

    def as_numpy(value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return value
        if value.committed:
            devices.extend(value.devices())
        return np.asarray(value)

    def as_jax(value: Any) -> Any:
        is_array = isinstance(value, np.ndarray | np.generic)
        return jax.device_put(np.asarray(value), next(iter(devices), None)) if is_array else value

    return each_leaf(function(*each_leaf(arguments, as_numpy)), as_jax)


def encode_on_host(levels: jax.Array, codec: Codec) -> Array:
    """Run a codec's encoder from within a trace, where its search takes much time and memory."""

    def encode(blocks: Any) -> Array:
        with use_backend("numpy"):
            return encode_blocks(np.asarray(blocks), codec, np.ones(len(blocks), np.float32))

    codes = jax.ShapeDtypeStruct((levels.shape[0], codec.nbytes), np.uint8)  # type: ignore[no-untyped-call]
    return jax.pure_callback(encode, codes, jax.lax.stop_gradient(levels), vmap_method="sequential")
