"""Small inputs on which an operation takes the path of a user's call, and what it must give."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from anyquant import Params, Scheme
from anyquant.definition.scales import params_from_range
from anyquant.definition.tiling import tiling_of
from anyquant.dispatch.kernels import DEFINITION
from anyquant.dispatch.lookup import beside, host, resolve_dtype
from anyquant.dispatch.nested import each_leaf
from anyquant.extend import Array, Binning, Kernels, Rounding, Shape
from anyquant_backends.kernels.cuda.geometry import route_of


class Path(NamedTuple):
    """All that decides which variants a call launches, and which of their branches it takes."""

    operation: str
    scheme: Scheme
    dtype: str
    route: str
    options: tuple[Any, ...]

    def __str__(self) -> str:
        is_decoded = self.operation == "minmax" and self.options[2]
        operation = "minmax round_trip" if is_decoded else self.operation
        return f"The kernel {operation} of {self.scheme} in {self.dtype} ({self.route})"


@lru_cache(maxsize=4096)
def path_of(operation: str, scheme: Scheme, dtype: str, shape: Shape, *options: Any) -> Path:
    return Path(operation, scheme, dtype, route_of(tiling_of(scheme, shape)), options)


def small_shape(path: Path, shape: Shape) -> Shape:
    """Shorten each axis as far as the route allows. A last, short block keeps its length."""
    extents = (1,) * len(shape) + path.scheme.block_shape(shape)
    for axis, length in enumerate(shape):
        unit = math.lcm(extents[axis - len(shape)] or 1, 256 if axis == len(shape) - 1 else 2)
        while 2 * unit <= length:
            shorter = (*shape[:axis], unit + length % unit, *shape[axis + 1 :])
            if route_of(tiling_of(path.scheme, shorter)) == path.route:
                shape = shorter
                break
            unit *= 2
    return shape


class Probe:
    """The arguments of one small call, and the reference's result, which NumPy computes."""

    def __init__(self, path: Path, shape: Shape) -> None:
        self.path, shape = path, small_shape(path, shape)
        operation, scheme, dtype, _, options = path
        # Magnitudes vary from block to block, so that a scale in the wrong place shows.
        gains = 1.5 ** -(np.arange(math.prod(shape)) // 24 % 7)
        x = np.random.default_rng(0).normal(0, gains).reshape(shape).astype(np.float32)
        x = x.astype(resolve_dtype(dtype, x))
        extent, finite = DEFINITION.block_range(x, scheme)
        convention = options[0] if operation == "minmax" else "amax"
        params = params_from_range(*extent, scheme, convention) if scheme.scaled else None
        self.arguments = _arguments(path, x, params)
        if operation == "minmax":
            cast = DEFINITION.round_trip if options[2] else DEFINITION.encode
            self.expected: Any = cast(x, scheme, params, options[1])[0], params, finite
        elif operation == "multiply":
            rows, data, *_ = self.arguments
            decoded = DEFINITION.decode(data, shape, scheme, params, np.dtype(np.float32))
            self.expected = rows.astype(np.float32) @ decoded.T
        else:
            self.expected = getattr(DEFINITION, operation)(*self.arguments)

    def agrees(self, kernels: Kernels, like: Array) -> bool:
        arguments = each_leaf(self.arguments, lambda value: _moved(value, like))
        found = getattr(kernels, self.path.operation)(*arguments)
        # Only sums depend on the order of the work. A product may also be rounded to bfloat16.
        relative = {"squared_errors": 1e-3, "multiply": 2**-7}.get(self.path.operation, 0)
        absolute = 1e-3 * (self.path.operation == "multiply")
        return found is not None and all(
            ours.shape == theirs.shape and np.allclose(ours, theirs, relative, absolute, True)
            for ours, theirs in zip(_arrays(found), _arrays(self.expected), strict=True)
        )


def _arguments(path: Path, x: Array, params: Params | None) -> tuple[Any, ...]:
    operation, scheme, _, _, options = path
    if operation in ("decode", "multiply", "pack", "unpack"):
        data = DEFINITION.encode(x, scheme, params, Rounding())[0]
        if operation == "decode":
            return data, x.shape, scheme, params, x.dtype
        if operation == "multiply":
            (variant, stored), width = options, x.shape[1]
            rows = np.random.default_rng(1).normal(0, width**-0.5, (variant.packs, width))
            params = params and params.map(lambda part: part.astype(resolve_dtype(stored, x)))
            return rows.astype(np.float32).astype(x.dtype), data, x.shape, scheme, params
        packed = data, scheme.element, x.size
        return packed if operation == "unpack" else (DEFINITION.unpack(*packed), scheme.element)
    if operation == "count_bins":
        bits, has_slots, depth = options
        slots = np.arange(256, dtype=np.int32)[None] % depth if has_slots else None
        return x, scheme, Binning(bits, slots, depth)
    if operation == "squared_errors":
        assert params is not None
        tried = params.map(lambda part: np.stack([part.ravel(), np.flip(part.ravel())]))
        importance = np.linspace(1, 2, x.shape[-1], dtype=np.float32) if options[0] else None
        return x, scheme, tried, np.ones_like(tried.scale[0]), importance
    return (x, scheme, *(() if operation in ("minmax", "block_range") else (params,)), *options)


def _moved(value: Any, like: Array) -> Any:
    if isinstance(value, np.dtype):
        return resolve_dtype(value, like)
    return beside(np.array(value), like) if isinstance(value, np.ndarray | np.generic) else value


def _arrays(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, Params):
        result = result.scale, result.zero_point, result.scale_params
    if isinstance(result, tuple):
        for part in result:
            yield from _arrays(part)
    elif result is not None:
        yield np.asarray(host().adopt(result), np.float64)
