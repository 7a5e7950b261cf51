"""Quantizing and dequantizing arrays."""

from typing import Any

from anyquant.common.arrays import Array, DType, float_dtype_name
from anyquant.dispatch.selection import (
    WRAPPERS,
    place,
    select_kernels,
    use_backend,
    working_on,
    wraps_fake_quantize,
)
from anyquant.errors import DTypeError
from anyquant.methods.lookup import Method
from anyquant.ops.encoding import Encoding, rounding_for
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant.tensor import QuantizedTensor, assemble


def quantize(
    x: Array,
    scheme: str | Scheme,
    *,
    method: str | Method | None = None,
    params: Params | None = None,
    scale_dtype: Any = None,
    rounding: str = "nearest_even",
    overflow: str = "saturate",
    seed: int | None = None,
    nonfinite: str = "raise",
    backend: str | None = None,
    **options: Any,
) -> QuantizedTensor:
    """Quantize an array of any Array API library.

    Args:
        x: float16, bfloat16, float32 or float64, of any rank and strides. It is not modified.
        scheme: a ``Scheme`` or its name, such as ``"int4-asym-g128"``.
        method: how scales are chosen: a method or an observer, ``"minmax"`` by default.
            ``options`` go to it.
        params: scales to use instead of choosing any.
        scale_dtype: the format that scales are rounded to and stored in. Where they lie under one
            scale for the tensor, the option ``scale_params=aq.Params(scale)`` fixes that one.
        rounding: ``"nearest_even"``, ``"nearest_away"``, ``"toward_zero"``, ``"up"``,
            ``"down"`` or ``"stochastic"``, which ``seed`` makes repeatable.
        overflow: ``"nonsaturating"`` gives a float format's infinity or NaN, not its maximum.
        nonfinite: ``"raise"``; ``"saturate"``, which clamps infinities and maps NaN to the
            format's NaN or to zero; or ``"propagate"``, which keeps both non-finite.
        backend: where to compute; by default, where ``x`` is.
    """
    scheme = get_scheme(scheme, scale_dtype=scale_dtype)
    rule = rounding_for(scheme.element, rounding, overflow, seed, nonfinite)
    with use_backend(backend), working_on(place(x)) as x:
        dtype = float_dtype_name(x.dtype)
        result = Encoding(x, scheme, rule, nonfinite, decoded=False).run(method, options, params)
        if isinstance(result, QuantizedTensor):
            return result
        return assemble(result[0], tuple(x.shape), scheme, result[1], dtype)


def fake_quantize(
    x: Array,
    scheme: str | Scheme,
    *,
    method: str | Method | None = None,
    params: Params | None = None,
    scale_dtype: Any = None,
    rounding: str = "nearest_even",
    overflow: str = "saturate",
    seed: int | None = None,
    nonfinite: str = "raise",
    backend: str | None = None,
    **options: Any,
) -> Array:
    """``quantize(x, ...).dequantize()``, without storing the codes in between.

    Under Torch its gradient is straight-through: zero where clipped. Params may be learnable.
    """
    arguments = {
        "scheme": scheme,
        "method": method,
        "scale_dtype": scale_dtype,
        "rounding": rounding,
        "overflow": overflow,
        "seed": seed,
        "nonfinite": nonfinite,
        "backend": backend,
        **options,
    }
    if wraps_fake_quantize(type(x)):
        return WRAPPERS[type(x)](x, params, arguments)
    return round_trip(x, params, arguments)[0]


def round_trip(
    x: Array, params: Params | None, arguments: dict[str, Any]
) -> tuple[Array, Scheme, Params | None]:
    """``fake_quantize`` without gradients: the values, and the scheme and params behind them."""
    options = dict(arguments)
    take = options.pop
    scheme, nonfinite = (
        get_scheme(take("scheme"), scale_dtype=take("scale_dtype")),
        take("nonfinite"),
    )
    rule = rounding_for(scheme.element, take("rounding"), take("overflow"), take("seed"), nonfinite)
    with use_backend(take("backend")), working_on(place(x)) as x:
        float_dtype_name(x.dtype)
        encoding = Encoding(x, scheme, rule, nonfinite, decoded=True)
        result = encoding.run(take("method"), options, params)
        if isinstance(result, QuantizedTensor):
            result = result.dequantize(), result.params
    return result[0], scheme, result[1]


def dequantize(
    q: QuantizedTensor, dtype: str | DType | None = None, *, backend: str | None = None
) -> Array:
    """The values of ``q``; see ``QuantizedTensor.dequantize``."""
    if not isinstance(q, QuantizedTensor):
        raise DTypeError(f"expected a QuantizedTensor, got {type(q).__name__}")
    return q.dequantize(dtype, backend=backend)


def which_kernels(x: Array, scheme: str | Scheme, *, backend: str | None = None) -> str:
    """The name of the kernels that serve ``x`` under a scheme: ``"numba"``, ``"reference"``..."""
    with use_backend(backend):
        return select_kernels(place(x), get_scheme(scheme))[0]
