"""Kernels that XLA compiles, for any JAX device. Outside ``jit``, each is one compiled call."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from anyquant import Codebook, Float, Format, Int, Params, PowerOfTwo, Scheme
from anyquant.common.arrays import LARGEST_VALUE, widen
from anyquant.definition.powers import power_rule
from anyquant.definition.scales import divisors
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.lookup import accelerated, kernel_product, kernels_for, run_on_host
from anyquant.extend import (
    Array,
    DType,
    Kernels,
    Range,
    Rounding,
    Shape,
    Sums,
    Tally,
    Tiling,
    dtype_name,
    params_from_range,
)
from anyquant.formats.floating import FP32
from anyquant.formats.packing import code_dtype_name
from anyquant_backends.jax import elements, host
from anyquant_backends.jax.elements import INFINITY, MAGNITUDE, bits_of, from_bits

_REFERENCE = Kernels()


class XlaKernels(Kernels):
    def accepts(self, x: Array, scheme: Scheme) -> bool:
        # A plugin's format may read its values, which it cannot do in a compiled call.
        return all(
            type(element) in (Int, Float, Codebook, PowerOfTwo) for element in _formats(scheme)
        )

    def custom(self, operation: str, x: Array, *arguments: Any) -> Any:
        if host.has_host_views(x, *arguments):
            return run_on_host(partial(accelerated, operation), x, *arguments)
        return host.encode_on_host(x, *arguments) if operation == "encode_blocks" else None

    def compare(self, x: Array, y: Array) -> Sums | None:
        if not host.has_host_views(x, y):
            return None
        x, y = np.asarray(x), np.asarray(y)
        return kernels_for(x, Scheme(Int(8))).compare(x, y)

    def multiply_any(
        self, x: Array, data: Array, shape: Shape, scheme: Scheme, params: Params | None
    ) -> Array | None:
        if not host.has_host_views(x, data, params):
            return None
        return run_on_host(kernel_product, x, data, shape, scheme, params)

    def pack(self, values: Array, element: Format) -> Array:
        return _pack(values, element)

    def unpack(self, data: Array, element: Format, count: int) -> Array:
        return _unpack(data, element, count).astype(code_dtype_name(element))

    def block_range(self, x: Array, scheme: Scheme) -> tuple[Range, Array]:
        extent, finite = _block_range(x, scheme)
        return extent, finite.all()

    def encode(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        return _encode(x, params, *_split(rounding, x), scheme, False), _all_finite(x)

    def round_trip(
        self, x: Array, scheme: Scheme, params: Params | None, rounding: Rounding
    ) -> tuple[Array, Array]:
        return _encode(x, params, *_split(rounding, x), scheme, True), _all_finite(x)

    def store(self, values: Array, scheme: Scheme, params: Params | None) -> Array:
        if isinstance(scheme.element, PowerOfTwo) and params is None:
            return _exponents(values, scheme.element)
        return super().store(values, scheme, params)

    def decode(
        self, data: Array, shape: Shape, scheme: Scheme, params: Params | None, dtype: DType
    ) -> Array:
        return _decode(data, params, shape, scheme, dtype_name(dtype))

    def minmax(
        self, x: Array, scheme: Scheme, convention: str, rounding: Rounding, decoded: bool
    ) -> tuple[Array, Params, Array] | None:
        if not _has_power_scales(scheme) and (scheme.scale_dtype != FP32 or scheme.has_offset):
            return None  # The caller checks that the scales fit their format.
        if _is_columnar(tiling_of(scheme, x.shape)) and host.has_host_views(x):
            return None  # The host's kernels are many times faster than XLA's on a CPU.
        params, finite = _fitted(x, scheme, convention)
        return _encode(x, params, *_split(rounding, x), scheme, decoded), params, finite

    def encode_tallied(
        self, x: Array, scheme: Scheme, params: Params, rounding: Rounding
    ) -> tuple[Array, Tally]:
        data, tally = _encode_tallied(x, params, *_split(rounding, x), scheme)
        return data, tally


def _compiled(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return partial(jax.jit, static_argnames=static, inline=True)


def _formats(scheme: Scheme) -> list[Format]:
    return [scheme.element, *(f for part in scheme.parts.values() if part for f in _formats(part))]


def _has_power_scales(scheme: Scheme) -> bool:
    centred = not scheme.two_sided and scheme.zero_point is None and scheme.element.min < 0
    return centred and isinstance(scheme.scale_dtype, PowerOfTwo)


def _split(rounding: Rounding, x: Array) -> tuple[Any, Rounding]:
    """Separate the noise keys from the rule, so that a new seed needs no new compilation."""
    if rounding.mode != "stochastic":
        return None, rounding
    return rounding.keys_for(x), replace(rounding, seed=0, drawn=False)


def _tiled(x: Array, tiling: Tiling, params: Params | None) -> tuple[Array, Params | None]:
    """Reshape values and params so that they broadcast. Whole blocks get axes of their own."""
    params = params and params.map(_computed_once)
    if any(length % size for length, size in zip(tiling.view, tiling.tile, strict=True)):
        return x.reshape(tiling.view), params and params.map(tiling.spread)
    per_block = [n for count in tiling.grid for n in (count, 1)]
    return x.reshape(_axes(tiling)), params and params.map(lambda part: part.reshape(per_block))


def _computed_once(per_block: Array) -> Array:
    """Divide by one. XLA repeats cheap operations for each value of a block, but no division."""
    return per_block / jnp.where(jnp.isnan(per_block), 2, jnp.float32(1))


def _axes(tiling: Tiling) -> list[int]:
    return [n for pair in zip(tiling.grid, tiling.tile, strict=True) for n in pair]


def _is_columnar(tiling: Tiling) -> bool:
    """Return whether blocks run down the columns, where a joint reduction does not vectorize."""
    return tiling.tile[2] == 1


def _per_block(tiling: Tiling, *reductions: tuple[Array, Callable[..., Array], int]) -> list[Array]:
    """Reduce int32 arrays over each block in one pass, each by its function and neutral value.

    On a CPU, XLA vectorizes one reduction of several arrays, but splits a reduction of one.
    """
    arrays, functions, neutrals = zip(*reductions, strict=True)
    short = [(0, -length % size) for length, size in zip(tiling.view, tiling.tile, strict=True)]
    blocks = [
        jnp.pad(array.reshape(tiling.view), short, constant_values=neutral).reshape(_axes(tiling))
        for array, neutral in zip(arrays, neutrals, strict=True)
    ]

    def combine(first: list[Array], second: list[Array]) -> list[Array]:
        return [function(a, b) for function, a, b in zip(functions, first, second, strict=True)]

    starts = [np.int32(neutral) for neutral in neutrals]
    if _is_columnar(tiling):
        totals = [
            lax.reduce(*operands, (1, 3, 5))
            for operands in zip(blocks, starts, functions, strict=True)
        ]
    else:
        totals = lax.reduce(blocks, starts, combine, (1, 3, 5))
    return [total.reshape(-1) for total in totals]


@_compiled()
def _all_finite(x: Array) -> Array:
    return jnp.isfinite(widen(x)).all()


def _ordered(bits: Array) -> Array:
    """Map float32 bit patterns to integers in the same order, or back."""
    return bits ^ ((bits >> 31) & MAGNITUDE)


@_compiled("scheme")
def _block_range(x: Array, scheme: Scheme) -> tuple[Range, Array]:
    """Return each block's range, and whether all of its values are finite."""
    tiling, bits = tiling_of(scheme, x.shape), bits_of(widen(x))
    finite, end = bits & MAGNITUDE < INFINITY, MAGNITUDE if scheme.has_offset else 0
    *ends, peak = _per_block(
        tiling,
        (jnp.where(finite, _ordered(bits), end), lax.min, end),
        (jnp.where(finite, _ordered(bits), -end), lax.max, -end),
        (bits & MAGNITUDE, lax.max, 0),
    )
    all_finite = peak.reshape(tiling.scale_shape) < INFINITY
    if _is_columnar(tiling):
        return _REFERENCE.block_range(x, scheme)[0], all_finite
    low, high = (from_bits(_ordered(bound)).reshape(tiling.scale_shape) for bound in ends)
    if scheme.has_offset:  # A block without finite values still has the neutral values, two NaNs.
        low, high = (jnp.where(jnp.isnan(bound), 0, bound) for bound in (low, high))
    return Range(low, high), all_finite


@_compiled("scheme", "convention")
def _fitted(x: Array, scheme: Scheme, convention: str) -> tuple[Params, Array]:
    (low, high), finite = _block_range(x, scheme)
    if not isinstance(storage := scheme.scale_dtype, PowerOfTwo):
        return params_from_range(low, high, scheme, convention), finite
    exponent, limit = power_rule(scheme.element, divisors(scheme, convention)[1], convention)
    amax = bits_of(jnp.maximum(high, -low)) & MAGNITUDE
    mantissa = from_bits(amax & (2**23 - 1) | (127 << 23))
    field = jnp.maximum(amax >> 23, 1) + ((mantissa > limit) & (amax >= 2**23)) - exponent
    field = jnp.clip(field, max(127 - storage.bias, 1), 127 + storage.max_exponent)
    return Params(from_bits(field << 23)), finite


@_compiled("element")
def _exponents(powers: Array, element: PowerOfTwo) -> Array:
    return _pack(jnp.maximum((bits_of(powers) >> 23) - 127 + element.bias, 0), element)


@_compiled("rounding", "scheme", "decoded")
def _encode(
    x: Array, params: Params | None, keys: Any, rounding: Rounding, scheme: Scheme, decoded: bool
) -> Array:
    element, name = scheme.element, dtype_name(x.dtype)
    if rounding.mode != "nearest_even" or not elements.has_fast_codes(element):
        data = _REFERENCE.encode(x, scheme, params, replace(rounding, seed=keys))[0]
        return _decode(data, params, x.shape, scheme, name) if decoded else data
    view, params = _tiled(widen(x), tiling_of(scheme, x.shape), params)
    codes = elements.encode(view, element, params, rounding)
    if not decoded:
        return _pack(codes, element)
    return (
        elements.decode(codes, element, params, LARGEST_VALUE[name]).astype(name).reshape(x.shape)
    )


@_compiled("shape", "scheme", "dtype")
def _decode(data: Array, params: Params | None, shape: Shape, scheme: Scheme, dtype: str) -> Array:
    if not elements.has_fast_codes(scheme.element):
        return _REFERENCE.decode(data, shape, scheme, params, jnp.dtype(dtype))
    codes = _unpack(data, scheme.element, math.prod(shape))
    codes, params = _tiled(codes, tiling_of(scheme, shape), params)
    values = elements.decode(codes, scheme.element, params, LARGEST_VALUE[dtype])
    return values.astype(dtype).reshape(shape)


@_compiled("rounding", "scheme")
def _encode_tallied(
    x: Array, params: Params, keys: Any, rounding: Rounding, scheme: Scheme
) -> tuple[Array, Tally]:
    element, tiling = scheme.element, tiling_of(scheme, x.shape)
    fast = rounding.mode == "nearest_even" and elements.has_fast_codes(element)
    if not (fast and isinstance(element, Float)):
        return _REFERENCE.encode_tallied(x, scheme, params, replace(rounding, seed=keys))
    view, spread = _tiled(widen(x), tiling, params)
    levels = elements.quotient(view, element, spread)
    unbounded = elements.unbounded_codes(levels, element)
    overflows = (unbounded > element.max_code) & ~jnp.isnan(view)
    underflows = (unbounded == 0) & (jnp.abs(view) > 0)
    amax, *counts = _per_block(
        tiling,
        (jnp.minimum(bits_of(view) & MAGNITUDE, INFINITY), lax.max, 0),
        (overflows.astype(jnp.int32), lax.add, 0),
        (underflows.astype(jnp.int32), lax.add, 0),
    )
    codes = elements.float_codes(view, levels, unbounded, element, rounding)
    return _pack(codes, element), Tally(from_bits(amax), *counts)


@_compiled("element")
def _pack(codes: Array, element: Format) -> Array:
    bits = element.bits
    if bits == 8:
        return codes.astype(jnp.uint8).reshape(-1)
    if bits == 16:
        return lax.bitcast_convert_type(codes.astype(jnp.uint16), jnp.uint8).reshape(-1)
    if bits not in (2, 4) or codes.size * bits % 8:
        return _REFERENCE.pack(codes, element)
    # Reading neighbours as one word vectorizes on a CPU, which slicing them apart does not.
    word = jnp.uint16 if bits == 4 else jnp.uint32
    words = lax.bitcast_convert_type(codes.astype(jnp.uint8).reshape(-1, 8 // bits), word)
    fields = ((words >> (8 * at) & (2**bits - 1)) << (bits * at) for at in range(8 // bits))
    return reduce(lax.bitwise_or, fields).astype(jnp.uint8)


@_compiled("element", "count")
def _unpack(data: Array, element: Format, count: int) -> Array:
    """Return the codes as int32."""
    bits = element.bits
    if bits == 16:
        kind = jnp.int16 if isinstance(element, Int) and element.signed else jnp.uint16
        return lax.bitcast_convert_type(data.reshape(-1, 2), kind)[:count].astype(jnp.int32)
    if 8 % bits:
        return _REFERENCE.unpack(data, element, count).astype(jnp.int32)
    # Each field is moved to the top of a word, so that shifting it back extends its sign.
    top = data.astype(jnp.int32)[:, None] << (32 - bits - jnp.arange(0, 8, bits, dtype=jnp.int32))
    codes = (top >> (32 - bits)).reshape(-1)[:count]
    return codes if isinstance(element, Int) and element.signed else codes & (2**bits - 1)


KERNELS = XlaKernels()
