"""Quantizes and dequantizes arrays."""

from typing import Any

from anyquant.common.array_type import DTypeLike, SupportsArrayAPI
from anyquant.common.arrays import Array, DType
from anyquant.dispatch.lookup import (
    WRAPPERS,
    place,
    select_kernels,
    use_backend,
    working_on,
    wraps_fake_quantize,
)
from anyquant.errors import DTypeError
from anyquant.methods.lookup import Method
from anyquant.ops.call_cache import by_earlier_plan, remember_plan
from anyquant.ops.encoding import Encoding, rounding_for
from anyquant.ops.nonfinite import treatment_of
from anyquant.scheme import Params, Scheme
from anyquant.scheme_names import get_scheme
from anyquant.tensor import QuantizedTensor


def quantize(
    x: SupportsArrayAPI,
    scheme: str | Scheme | DTypeLike,
    *,
    method: str | Method | None = None,
    params: Params | None = None,
    scale_dtype: Any = None,
    rounding: str = "nearest_even",
    overflow: str = "saturate",
    seed: int | SupportsArrayAPI | None = None,
    nonfinite: str = "raise",
    backend: str | None = None,
    **options: Any,
) -> QuantizedTensor:
    """Quantize an array of any Array API library.

    Args:
        x: a float16, bfloat16, float32 or float64 array of any shape. It is not modified.
        scheme: a ``Scheme``, a name such as ``"int4-asym-g128"``, or a library's dtype.
        method: how to choose the scales: the name of a method or an observer, or a function.
            The default is ``"minmax"``, but ``"mse"`` below 4 bits and ``"rms"`` for a codec.
        params: fixed scales and zero points, to use instead of a method.
        scale_dtype: the format that the scales are rounded to and stored in.
        rounding: ``"nearest_even"``, ``"nearest_away"``, ``"toward_zero"``, ``"up"``,
            ``"down"`` or ``"stochastic"``.
        overflow: ``"saturate"`` clamps to the format's range. ``"nonsaturating"`` gives a float
            format's infinity or NaN instead.
        seed: an integer, an integer scalar array or a JAX key, which makes stochastic rounding
            repeatable. Under ``jax.jit`` it is required, and may be traced.
        nonfinite: how to treat NaN and infinity. ``"raise"`` refuses them. ``"saturate"`` clamps
            infinities, and maps NaN to the format's NaN or to zero. ``"propagate"`` keeps both
            non-finite: in a format that has no NaN, their block gets a NaN scale. A traced or lazy
            call cannot raise, so it propagates instead.
        backend: the backend to compute on. By default it is that of ``x``.
        **options: the method's own options. If the block scales share a per-tensor scale, as in
            NVFP4, ``scale_params=aq.Params(scale)`` fixes that scale.

    Returns:
        The packed codes and their params, on the device that computed them.

    Raises:
        SchemeError: the scheme or ``scale_dtype`` is unknown or invalid.
        DTypeError: ``x`` is not an array of one of the dtypes above.
        NonFiniteError: ``x`` holds a NaN or an infinity, and ``nonfinite`` is ``"raise"``.
        OptionError: the method or an option is unknown, invalid or does not apply.
        ShapeError: ``x`` lacks the scheme's axis, a transform's or a codec's size does not divide
            its width, or ``params`` do not match its blocks.
        ScaleError: ``params`` are invalid, or a scale does not fit its stored format.
        BackendError: the backend is unknown or unavailable.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> x = np.random.default_rng(0).standard_normal((64, 256), np.float32)
        >>> q = aq.quantize(x, "int4-g64", scale_dtype="fp16")
        >>> q.scale.shape, q.bits_per_value
        ((64, 4), 4.25)
        >>> searched = aq.quantize(x, "int4-g64", scale_dtype="fp16", method="mse")
        >>> aq.error(x, searched).mse < aq.error(x, q).mse
        True
    """
    is_plain = method is None and params is None and scale_dtype is None and seed is None
    is_plain = is_plain and backend is None and not options
    is_plain = is_plain and (rounding, overflow, nonfinite) == ("nearest_even", "saturate", "raise")
    if is_plain and (q := by_earlier_plan(x, scheme)) is not None:
        return q
    given, scheme = scheme, get_scheme(scheme, scale_dtype=scale_dtype)
    with use_backend(backend), working_on(place(x)) as x:
        nonfinite = treatment_of(x, nonfinite)
        rule = rounding_for(scheme.element, rounding, overflow, seed, nonfinite)
        q = Encoding(x, scheme, rule, nonfinite, decoded=False).tensor(method, options, params)
        if is_plain:
            remember_plan(x, given, q)
        return q


def fake_quantize(
    x: SupportsArrayAPI,
    scheme: str | Scheme | DTypeLike,
    *,
    method: str | Method | None = None,
    params: Params | None = None,
    scale_dtype: Any = None,
    rounding: str = "nearest_even",
    overflow: str = "saturate",
    seed: int | SupportsArrayAPI | None = None,
    nonfinite: str = "raise",
    backend: str | None = None,
    **options: Any,
) -> Array:
    """Compute ``quantize(x, ...).dequantize()``, without storing the codes in between.

    In Torch and JAX the gradient is straight-through, and zero where values were clipped.

    Args:
        x: a float16, bfloat16, float32 or float64 array of any shape. It is not modified.
        scheme: a ``Scheme``, a name such as ``"int4-asym-g128"``, or a library's dtype.
        method: how to choose the scales, as in ``quantize``.
        params: fixed scales and zero points, to use instead of a method. In Torch and JAX they
            have gradients, so that they can be learned.
        scale_dtype: the format that the scales are rounded to.
        rounding: a rounding mode, as in ``quantize``.
        overflow: ``"saturate"`` or ``"nonsaturating"``, as in ``quantize``.
        seed: an integer, an integer scalar array or a JAX key, which makes stochastic rounding
            repeatable. Under ``jax.jit`` it is required, and may be traced.
        nonfinite: ``"raise"``, ``"saturate"`` or ``"propagate"``, as in ``quantize``. A NaN or an
            infinity that propagates stays in its place, and leaves the rest of its block finite.
        backend: the backend to compute on. By default it is that of ``x``.
        **options: the method's own options, as in ``quantize``.

    Returns:
        The rounded values, in the shape and dtype of ``x``.

    Raises:
        SchemeError: the scheme or ``scale_dtype`` is unknown or invalid.
        DTypeError: ``x`` is not an array of one of the dtypes above.
        NonFiniteError: ``x`` holds a NaN or an infinity, and ``nonfinite`` is ``"raise"``.
        OptionError: the method or an option is unknown, invalid or does not apply.
        ShapeError: ``x`` lacks the scheme's axis, or ``params`` do not match its blocks.
        ScaleError: ``params`` are invalid, or a scale does not fit its stored format.
        BackendError: the backend is unknown or unavailable.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> aq.fake_quantize(np.array([7.0, 1.25, -2.75], np.float32), "int4").tolist()
        [7.0, 1.0, -3.0]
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
    x: SupportsArrayAPI, params: Params | None, arguments: dict[str, Any]
) -> tuple[Array, Scheme, Params | None]:
    """Run ``fake_quantize`` without gradients. Return the values, the scheme and the params.

    ``arguments`` is the dict that ``Backend.fake_quantize`` receives. It holds every argument of
    ``fake_quantize`` except ``x`` and ``params``.
    """
    options = dict(arguments)
    take = options.pop
    scheme = get_scheme(take("scheme"), scale_dtype=take("scale_dtype"))
    rounding = take("rounding"), take("overflow"), take("seed")
    with use_backend(take("backend")), working_on(place(x)) as x:
        nonfinite = treatment_of(x, take("nonfinite"))
        rule = rounding_for(scheme.element, *rounding, nonfinite)
        encoding = Encoding(x, scheme, rule, nonfinite, decoded=True)
        values, params = encoding.values(take("method"), options, params)
    return values, scheme, params


def dequantize(
    q: QuantizedTensor, dtype: str | DType | None = None, *, backend: str | None = None
) -> Array:
    """Decode a quantized tensor to an array. This is the same as ``q.dequantize()``.

    Args:
        q: the quantized tensor.
        dtype: the result's dtype or its name: float16, bfloat16, float32 or float64. By default
            it is the dtype of the original array.
        backend: the backend to compute on. By default it is that of ``q``.

    Returns:
        The values, in the shape of the original array.

    Raises:
        DTypeError: ``q`` is not a ``QuantizedTensor``, or ``dtype`` is not supported.
        BackendError: the backend is unknown or unavailable.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> q = aq.quantize(np.array([7.0, 1.25, -2.75], np.float32), "int4")
        >>> aq.dequantize(q, "float16")
        array([ 7.,  1., -3.], dtype=float16)
    """
    if not isinstance(q, QuantizedTensor):
        raise DTypeError(f"expected a QuantizedTensor, got {type(q).__name__}")
    return q.dequantize(dtype, backend=backend)


def which_kernels(x: SupportsArrayAPI, scheme: str | Scheme, *, backend: str | None = None) -> str:
    """Return the name of the kernels that would quantize ``x``, such as ``"numba"``.

    ``"reference"`` means that no faster kernels accept this array and scheme, and ``"codec"``
    that the scheme's codec does the work.
    """
    with use_backend(backend):
        return select_kernels(place(x), get_scheme(scheme).plain)[0]
