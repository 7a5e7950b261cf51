"""Which Flax modules are layers, and how a layer's arrays are read as matrices."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from anyquant.common.arrays import LARGEST_VALUE, Array

_KINDS: dict[Any, str] = {
    nnx.Embed: "embedding",
    nnx.Conv: "conv",
    nnx.Linear | nnx.LinearGeneral | nnx.Einsum: "linear",
}


class Axes(NamedTuple):
    """The weight's axes that form a matrix's rows and columns, and the channels of the data."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]
    inputs: tuple[int, ...] = (-1,)
    outputs: tuple[int, ...] = (-1,)


def modules_of(model: Any) -> dict[str, Any]:
    """Return each module once, by its dotted name, in the order of the parents' attributes."""
    paths: dict[Any, Any] = dict(nnx.iter_modules(model))
    places = {path: {key: at for at, key in enumerate(vars(own))} for path, own in paths.items()}

    def place(path: Any) -> list[int]:
        return [
            key if isinstance(key, int) else places.get(path[:depth], {}).get(key, 0)
            for depth, key in enumerate(path)
        ]

    return {".".join(map(str, path)): paths[path] for path in sorted(paths, key=place)}


def parameters_of(module: Any) -> dict[str, Any]:
    return {key: own for key, own in vars(module).items() if isinstance(own, nnx.Param)}


def kind_of(module: Any) -> str | None:
    return next((kind for base, kind in _KINDS.items() if isinstance(module, base)), None)


def weight_key(layer: Any) -> str:
    return "embedding" if isinstance(layer, nnx.Embed) else "kernel"


def weight_of(layer: Any) -> Any:
    """Return the variable that stores a layer's weight, which may be packed."""
    return vars(layer).get(weight_key(layer))


def axes_of(layer: Any) -> Axes:
    if isinstance(layer, nnx.Embed):
        return Axes((0,), (1,))
    if isinstance(layer, nnx.Conv):
        count = len(layer.kernel_size)
        return Axes((count + 1,), (count, *range(count)))
    if isinstance(layer, nnx.LinearGeneral):
        count, more = len(layer.in_features), len(layer.out_features)
        rows, outputs = tuple(range(count, count + more)), tuple(range(-more, 0))
        # Flax pairs the weight's axes with the input's in ascending order.
        inputs = tuple(sorted(layer.axis, key=lambda axis: (axis < 0, axis)))
        return Axes(rows, tuple(range(count)), inputs, outputs)
    if isinstance(layer, nnx.Einsum):
        x, weight, y = layer.einsum_str.replace("->", ",").replace("...", ".").split(",")
        rows_in, columns_in = (
            [c for c in weight if c in a and c not in b] for a, b in ((y, x), (x, y))
        )
        rows_in.sort(key=y.index)
        pairs = (weight, rows_in), (weight, columns_in), (x, columns_in), (y, rows_in)
        return Axes(*(tuple(_axis(term, c) for c in own if c != ".") for term, own in pairs))
    return Axes((1,), (0,))


def _axis(term: str, letter: str) -> int:
    at: int = term.index(letter)
    return at - len(term) if "." in term[:at] else at


def as_matrix(weight: Array, layer: Any) -> Array:
    """Return a weight as (outputs, inputs), with its columns in the order that Torch has them."""
    rows, columns, *_ = axes_of(layer)
    return weight.transpose(*rows, *columns).reshape(math.prod(weight.shape[i] for i in rows), -1)


def matrix_of(layer: Any) -> Array:
    return as_matrix(np.asarray(weight_of(layer)[...]), layer)


def as_weight(matrix: Array, layer: Any, shape: Sequence[int]) -> Array:
    rows, columns, *_ = axes_of(layer)
    order = [axis % len(shape) for axis in (*rows, *columns)]
    return matrix.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def channels_last(x: Array, axes: tuple[int, ...]) -> Array:
    """Join these axes into a last one."""
    x = x.__array_namespace__().moveaxis(x, axes, tuple(range(-len(axes), 0)))
    return x.reshape(*x.shape[: -len(axes)], math.prod(x.shape[-len(axes) :]))


def as_rows(x: Array, axes: tuple[int, ...]) -> Array:
    x = channels_last(np.asarray(x, np.float32), axes)
    return x.reshape(-1, x.shape[-1])


def input_rows(x: Array, layer: Any) -> Array | None:
    """Return the float32 rows that the layer's matrix multiplies, if it is one matrix product."""
    if isinstance(layer, nnx.Conv):
        if layer.feature_group_count > 1 or layer.mask is not None:
            return None

        def patches(x: Array, kernel: Array, *sizes: Any, **options: Any) -> Array:
            kept = {key: options[key] for key in options if key.endswith(("dilation", "numbers"))}
            return jax.lax.conv_general_dilated_patches(x, kernel.shape[:-2], *sizes, **kept)

        # Flax pads the input in its own way, and then calls this function.
        reader = copy.copy(layer)
        vars(reader).update(conv_general_dilated=patches, use_bias=False)
        x = nnx.Conv.__call__(reader, x)
    return as_rows(x, axes_of(layer).inputs)


def store(variable: Any, values: Array) -> None:
    """Give a variable new values, in its own shape and dtype and on its own devices."""
    old = variable.get_value()
    new = np.array(values, old.dtype).reshape(old.shape)
    variable.set_value(jax.device_put(new, old.sharding if getattr(old, "committed", 0) else None))


def obstacle_of(layer: Any) -> str | None:
    """Return why a float layer's weight cannot be quantized, or None if it can."""
    weight, (rows, columns, *_) = weight_of(layer), axes_of(layer)
    values = weight.get_value() if isinstance(weight, nnx.Variable) else None
    is_plain = isinstance(values, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    if not is_plain or str(weight.dtype) not in LARGEST_VALUE:
        return "its weight is not a variable that holds a plain array of floats"
    if weight.ndim != len(rows + columns) or not (rows and columns):
        return "its weight is not one matrix, as in layers that are stacked by vmap or scan"
    return None if weight.size else "its weight is empty"
