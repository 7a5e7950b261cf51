"""The backend for JAX arrays, on any device, and for the tracers of JAX's transformations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anyquant import BackendError, DTypeError, OptionError
from anyquant.common.arrays import is_lazy
from anyquant.errors import is_out_of_memory
from anyquant.extend import Array, Backend, DType
from anyquant_backends.jax import gradients, host
from anyquant_backends.numpy.backend import BACKEND as NUMPY


class JaxBackend(Backend):
    fake_quantize = staticmethod(gradients.fake_quantize)
    on_host_views = staticmethod(host.on_host_views)

    def owns(self, x: Array) -> bool:
        return isinstance(x, jax.Array | jax.core.Tracer)

    def has_host_views(self, x: Array, *arguments: Any) -> bool:
        return host.has_host_views(x, *arguments)

    def devices(self) -> list[str]:
        return list(_devices())

    def prepare(self, x: jax.Array) -> jax.Array:
        # Codes have no gradient, so none may leak through their scales. Under jit, this also turns
        # an array that the function closes over into a tracer, like every result made from it.
        return lax.stop_gradient(x) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def dtype(self, name: str, like: Array) -> DType:
        if name == "float64" and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
            raise DTypeError(
                "JAX has no float64 unless jax_enable_x64 is set; pass dtype='float32'"
            )
        return super().dtype(name, like)

    def adopt(self, x: Array, device: Any = None) -> Array:
        x = x if self.owns(x) else _from_host(NUMPY.adopt(x))
        if device is None:
            return x
        if isinstance(device, str):
            known = _devices()
            if (named := known.get(device) or known.get(f"{device}:0")) is None:
                raise BackendError(f"JAX has no device {device!r}; it has {', '.join(known)}")
            device = named
        try:
            return jax.device_put(x, device)
        except (ValueError, TypeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise BackendError(f"cannot move the array to device {device!r}: {error}") from error

    def noise_keys(
        self, seed: Array, derive: Callable[[int], tuple[int, int]]
    ) -> tuple[Array, Array]:
        is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        if (seed.shape == () and is_key) or (seed.shape, seed.dtype) == ((2,), jnp.uint32):
            keys = lax.bitcast_convert_type(jax.random.bits(seed, (2,), jnp.uint32), jnp.int32)
        elif seed.ndim or not jnp.issubdtype(seed.dtype, jnp.integer):
            raise OptionError(
                f"seed must be an integer or one JAX key, not {seed.dtype} of shape {seed.shape}"
            )
        elif not is_lazy(seed):
            return derive(int(seed))
        else:  # The host hashes the integer, so that tracing it does not change the noise.
            keys = jax.pure_callback(
                lambda value: np.array(derive(int(value)), np.int32),
                np.empty(2, np.int32),  # This gives the result's shape and dtype.
                seed,
                vmap_method="sequential",
            )
        first, second = keys if is_lazy(keys) else keys.tolist()
        return first, second

    def when_computed(self, x: Array, check: Callable[[Array], None]) -> None:
        jax.debug.callback(check, x)

    def to_host(self, x: jax.Array) -> np.ndarray:
        if is_lazy(x):
            raise BackendError(
                "a traced array has no values yet. Convert the call's other arrays to JAX or, if "
                "it returns numbers or keeps state, make it outside jit, vmap and scan. Observers "
                "and FP8Quantizer have init() and step() for use inside"
            )
        return np.asarray(x)


def _devices() -> dict[str, Any]:
    devices = [*jax.local_devices(backend="cpu"), *jax.local_devices()]
    return {f"{device.platform}:{device.id}": device for device in devices}


def _from_host(array: np.ndarray) -> jax.Array:
    array = NUMPY.prepare(array)
    held = jax.dtypes.canonicalize_dtype(array.dtype)
    if held != array.dtype and array.dtype.kind in "iu" and (array.astype(held) != array).any():
        raise BackendError(f"the values do not fit JAX's {held}; set jax_enable_x64")
    # JAX could otherwise share memory that its owner goes on to modify.
    return jnp.array(array, copy=True)


BACKEND = JaxBackend()
