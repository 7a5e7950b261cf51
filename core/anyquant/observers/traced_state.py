"""Helpers for state that is passed by hand, whose values may be traced and so cannot be read."""

from collections.abc import Collection, Mapping

from anyquant.common.arrays import (
    Array,
    Shape,
    count_dtype,
    device_of,
    dtype_name,
    float_dtype_name,
    is_lazy,
    is_traced,
    namespace,
)
from anyquant.dispatch.lookup import computed, host, place
from anyquant.errors import BackendError, CalibrationError

_INT32_MAX = 2**31 - 1


def refuse_tracing(x: Array, call: str, functional_form: str) -> None:
    if is_traced(x):
        raise BackendError(
            f"{call} keeps state, which cannot hold a traced array (a JAX Tracer); pass the "
            f"state by hand instead: start it with init(x), and call `{functional_form}`"
        )


def check_state(state: object, names: Collection[str]) -> None:
    if not isinstance(state, Mapping) or set(state) != set(names):
        problem = f"has {sorted(state)}" if isinstance(state, Mapping) else "is no dict"
        raise CalibrationError(
            f"the state must be the dict of {sorted(names)} that init() or step() returned, "
            f"but this {type(state).__name__} {problem}"
        )


def settled(x: Array) -> Array:
    """Compute a lazy array, so that state holds no growing task graph. Keep a traced one."""
    return x if is_traced(x) else computed(x)


def state_template(x: Array) -> Array:
    """Return an array in the library, and on the device, that holds the state of ``x``."""
    x = place(x)
    float_dtype_name(x.dtype)
    on_host = is_lazy(x) and not is_traced(x)
    return host().from_buffer(bytearray(4), "float32", ()) if on_host else x


def either(condition: bool | Array, chosen: Array, other: Array) -> Array:
    """Return ``chosen if condition else other``, for a condition that may be traced."""
    if isinstance(condition, bool):
        return chosen if condition else other
    return namespace(condition).where(condition, chosen, other)


def no_counts(shape: Shape, like: Array) -> Array:
    return namespace(like).zeros(shape, dtype=count_dtype(like), device=device_of(like))


def saturating_count(count: Array, more: Array | int) -> Array:
    """Add to a count. A 32-bit count stops at its maximum, which a long run can reach."""
    xp = namespace(count)
    if dtype_name(count.dtype) == "int32":
        more = min(more, _INT32_MAX) if isinstance(more, int) else more
        return xp.where(count > _INT32_MAX - more, xp.full_like(count, _INT32_MAX), count + more)
    return xp.asarray(count + more)
