"""Casts values to a format and back, without a scale."""

from functools import partial

from anyquant.common.array_type import DTypeLike, SupportsArrayAPI
from anyquant.common.arrays import (
    Array,
    DType,
    float_dtype_name,
    is_chunked,
    is_lazy,
    is_traced,
    namespace,
    size_of,
)
from anyquant.dispatch.lookup import backend_of, kernels_for, place, use_backend, working_on
from anyquant.errors import NonFiniteError
from anyquant.formats.lookup import get_format, holds_nan
from anyquant.formats.protocol import Format
from anyquant.methods.blocks import raise_nonfinite
from anyquant.ops.encoding import rounding_for
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor, assemble, no_data


def encode(
    x: SupportsArrayAPI,
    format: str | Format | DTypeLike,
    *,
    rounding: str = "nearest_even",
    overflow: str = "saturate",
    seed: int | None = None,
    backend: str | None = None,
) -> Array:
    """Cast an array to a format, without a scale, and return its codes.

    Infinities count as overflow, and NaN becomes the format's NaN. If the format has none, a
    Dask array or a call under ``jax.jit`` raises when it is computed; JAX wraps the error.

    Args:
        x: a float16, bfloat16, float32 or float64 array.
        format: a ``Format``, a library's dtype, or a name such as ``"fp8_e4m3"``.
        rounding: a rounding mode, as in ``quantize``.
        overflow: ``"saturate"`` clamps to the format's range. ``"nonsaturating"`` gives a float
            format's infinity or NaN instead.
        seed: an integer that makes stochastic rounding repeatable.
        backend: the backend to compute on. By default it is that of ``x``.

    Returns:
        One code per value, in the shape of ``x``. The codes of an integer format are its values,
        and those of other formats are bit patterns as uint8 or uint16.

    Raises:
        SchemeError: the format is unknown.
        DTypeError: ``x`` is not a floating-point array.
        NonFiniteError: ``x`` holds a NaN, and the format has none.
        OptionError: ``rounding``, ``overflow`` or ``seed`` is invalid or does not apply.
        BackendError: the backend is unknown or unavailable.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> aq.encode(np.array([1.0, -1.0, 1000.0], np.float32), "fp8_e4m3")
        array([ 56, 184, 126], dtype=uint8)
    """
    scheme = Scheme(get_format(format), scale_dtype=None)
    rule = rounding_for(scheme.element, rounding, overflow, seed, "saturate")
    with use_backend(backend), working_on(place(x)) as x:
        dtype = float_dtype_name(x.dtype)
        if not holds_nan(scheme.element):
            x = _without_nan(x, scheme.element)
        data = no_data(x)
        if size_of(x):
            data, _ = kernels_for(x, scheme).encode(x, scheme, None, rule)
        return assemble(data, tuple(x.shape), scheme, None, dtype).codes


def _without_nan(x: Array, element: Format) -> Array:
    """Return ``x``, or raise if it holds a NaN. A lazy array raises when it is computed."""
    if is_chunked(x):
        return x.map_blocks(partial(_without_nan, element=element), meta=x._meta)
    xp, remedy = namespace(x), f"{element.name} has no NaN, so replace it first"

    def refuse(has_nan: Array) -> None:
        if has_nan:
            raise NonFiniteError(f"a value is NaN; {remedy}")

    if is_traced(x):
        backend_of(x).when_computed(xp.any(xp.isnan(x)), refuse)
    elif not is_lazy(x) and bool(xp.any(nan := xp.isnan(x))):
        raise_nonfinite(x, remedy, nan)
    return x


def decode(
    codes: SupportsArrayAPI,
    format: str | Format | DTypeLike,
    dtype: str | DType = "float32",
    *,
    backend: str | None = None,
) -> Array:
    """Return the values of a format's codes. This is the inverse of ``encode``.

    Args:
        codes: one code per value, as integers or in the library's own dtype for the format.
        format: a ``Format``, a library's dtype, or a name such as ``"fp8_e4m3"``.
        dtype: the result's dtype or its name: float16, bfloat16, float32 or float64.
        backend: the backend to compute on. By default it is that of ``codes``.

    Returns:
        The values, in the shape of ``codes``.

    Raises:
        SchemeError: the format is unknown.
        DTypeError: ``codes`` has any other dtype, or ``dtype`` is not supported.
        OptionError: a code is outside the format's range of codes.
        BackendError: the backend is unknown or unavailable.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> aq.decode(np.array([56, 184, 126], np.uint8), "fp8_e4m3").tolist()
        [1.0, -1.0, 448.0]
    """
    scheme = Scheme(get_format(format), scale_dtype=None)
    with use_backend(backend):
        return QuantizedTensor.from_codes(codes, scheme, dtype=dtype).dequantize()
