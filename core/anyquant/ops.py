"""Quantizing, dequantizing and casting arrays."""

from dataclasses import replace
from typing import Any

from anyquant.arrays import Array, DType, float_dtype_name, is_lazy, namespace, size_of
from anyquant.blocks import NONFINITE, Blocks, check_finite, raise_nonfinite
from anyquant.choosing import Method, get_method
from anyquant.definition.given import settle_params
from anyquant.dispatch.selection import (
    WRAPPERS,
    kernels_for,
    place,
    select_kernels,
    use_backend,
    working_on,
    wraps_fake_quantize,
)
from anyquant.errors import DTypeError, OptionError, PluginError
from anyquant.formats.lookup import get_format, holds_nan
from anyquant.formats.protocol import Format
from anyquant.formats.rounding import NEAREST, Rounding
from anyquant.methods import convention_of, minmax, mse
from anyquant.names import get_scheme
from anyquant.options import check_choice
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor, assemble, no_data, params_beside, unit_params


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
        result = _run(x, scheme, method, options, params, rule, nonfinite, decoded=False)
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
        result = _run(x, scheme, take("method"), options, params, rule, nonfinite, decoded=True)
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


def encode(
    x: Array,
    format: str | Format,
    *,
    rounding: str = "nearest_even",
    overflow: str = "saturate",
    seed: int | None = None,
    backend: str | None = None,
) -> Array:
    """Cast to a format, without a scale: unpacked codes in the shape of ``x``.

    Infinities count as overflow. NaN becomes the format's NaN, and is an error if it has none.
    """
    scheme = Scheme(get_format(format), scale_dtype=None)
    rule = rounding_for(scheme.element, rounding, overflow, seed, "saturate")
    with use_backend(backend), working_on(place(x)) as x:
        xp, dtype = namespace(x), float_dtype_name(x.dtype)
        if not holds_nan(scheme.element) and not is_lazy(x) and bool(xp.any(xp.isnan(x))):
            raise_nonfinite(
                x, f"{scheme.element.name} has no NaN, so replace it first", only_nan=True
            )
        data = no_data(x)
        if size_of(x):
            data, _ = kernels_for(x, scheme).encode(x, scheme, None, rule)
        return assemble(data, tuple(x.shape), scheme, None, dtype).codes


def decode(
    codes: Array,
    format: str | Format,
    dtype: str | DType = "float32",
    *,
    backend: str | None = None,
) -> Array:
    """The values of a format's unpacked codes."""
    scheme = Scheme(get_format(format), scale_dtype=None)
    with use_backend(backend):
        return QuantizedTensor.from_codes(codes, scheme, dtype=dtype).dequantize()


def which_kernels(x: Array, scheme: str | Scheme, *, backend: str | None = None) -> str:
    """The name of the kernels that serve ``x`` under a scheme: ``"numba"``, ``"reference"``..."""
    with use_backend(backend):
        return select_kernels(place(x), get_scheme(scheme))[0]


def rounding_for(
    element: Format, mode: str, overflow: str, seed: int | None, nonfinite: str
) -> Rounding:
    check_choice("nonfinite", nonfinite, NONFINITE)
    propagate = nonfinite == "propagate"
    if (mode, overflow, seed, propagate) == (NEAREST.mode, NEAREST.overflow, None, False):
        return NEAREST
    rounding = Rounding(mode, overflow, seed, keep_infinity=propagate)
    if (propagate or overflow != "saturate") and not holds_nan(element):
        option = "nonfinite='propagate'" if propagate else f"overflow={overflow!r}"
        raise OptionError(f"{option} needs an infinity or a NaN, and {element.name} has neither")
    return rounding


def _run(
    x: Array,
    scheme: Scheme,
    method: str | Method | None,
    options: dict[str, Any],
    params: Params | None,
    rounding: Rounding,
    nonfinite: str,
    decoded: bool,
) -> tuple[Array, Params | None] | QuantizedTensor:
    """Packed codes, or their values if ``decoded``, and their params; or a method's own tensor."""
    shape, kernels = tuple(x.shape), kernels_for(x, scheme)
    if params is not None or not scheme.scaled:
        if method is not None or options:
            reason = "params are given" if scheme.scaled else f"{scheme} has no scales"
            raise OptionError(f"{reason}, so {next(iter(options), 'method')!r} does not apply")
        if params is not None:
            params = settle_params(params_beside(params, x), scheme, shape, x)
    else:
        outer = _outer(options.pop("scale_params", None), scheme, x)
        choose = get_method("minmax" if method is None else method, options, scheme)
        if size_of(x) == 0:
            params = unit_params(scheme, shape, x)
        else:
            if choose.func is minmax and outer is None:
                convention = convention_of(**options) if options else "amax"
                if fused := kernels.minmax(x, scheme, convention, rounding, decoded):
                    check_finite(x, fused[2], nonfinite)
                    return fused[:2]
            blocks = Blocks(x, scheme, nonfinite, outer)
            chosen = choose(blocks)
            if isinstance(chosen, QuantizedTensor):
                return _own_codes(chosen, blocks, rounding)
            params = chosen
            if choose.func not in (minmax, mse):
                blocks.check()
                params = params_beside(params, x)
                params = params if outer is None else replace(params, scale_params=outer)
                params = settle_params(params, scheme, shape, x)

    if size_of(x) == 0:
        return namespace(x).zeros_like(x) if decoded else no_data(x), params
    result, finite = (kernels.round_trip if decoded else kernels.encode)(
        x, scheme, params, rounding
    )
    check_finite(x, finite, nonfinite)
    return result, params


def _outer(params: Params | None, scheme: Scheme, like: Array) -> Params | None:
    if params is None:
        return None
    if (storage := scheme.tensor_scale) is None:
        raise OptionError(f"scale_params fixes a scale of the scales, and {scheme} has none")
    return settle_params(params_beside(params, like), storage, (), like)


def _own_codes(q: QuantizedTensor, blocks: Blocks, rounding: Rounding) -> QuantizedTensor:
    scheme = blocks.scheme
    if rounding != NEAREST:
        raise OptionError(f"this method rounds {scheme} its own way; drop the rounding options")
    if (q.scheme, q.shape) != (scheme, tuple(blocks.values.shape)):
        raise PluginError(f"the method was asked for {scheme}, and returned {q!r}")
    blocks.check()
    return replace(q, dtype=float_dtype_name(blocks.values.dtype))
