"""Checks params from a user or a plugin, and rounds them to the formats that the scheme stores."""

import dataclasses
import math
from functools import reduce
from typing import Any

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    Array,
    Shape,
    device_of,
    flatten,
    namespace,
    replace,
    same_blocks,
    size_of,
    widen,
)
from anyquant.common.waits import is_unreadable
from anyquant.definition.scales import Storage, nearest_zero_point, outside
from anyquant.errors import DTypeError, OptionError, ScaleError, ShapeError, is_out_of_memory
from anyquant.registry.entries import registry
from anyquant.scheme import Params, Scheme


def settle_params(
    params: Params, scheme: Scheme, shape: Shape, like: SupportsArrayAPI, decoding: bool = False
) -> Params:
    """Check ``params``, and round them to their stored values for a tensor of ``shape``.

    The results are float32 arrays on the device of ``like``, with one number per block. A scale
    of zero is allowed when ``decoding``, because other tools' encoders may store one.
    """
    if not scheme.scaled:
        raise OptionError(f"{scheme} is a cast without scales, so it takes no params")
    xp, grid = namespace(like), scheme.scale_shape(shape)
    given = {part: _per_block(value, part, grid, like) for part, value in params._arrays().items()}
    for part in scheme.parts.keys() - given.keys():
        raise ScaleError(f"{scheme} needs a {part} in its params")
    preset = scheme.plain.preset
    own_encoder = bool(preset and registry().find("methods", f"{preset}:minmax"))
    if not (decoding or own_encoder):
        _require(given["scale"] != 0, "a scale is zero in float32; scales must be nonzero")

    zero_point = given.get("zero_point")
    if scheme.asymmetric:
        zero_point = nearest_zero_point(given["zero_point"], scheme)
        held = zero_point == given["zero_point"]
        _require(held, f"a zero point is not a value of {scheme.element.name}")
    else:
        fixed = scheme.zero_point or 0
        if zero_point is not None:
            _require(zero_point == fixed, f"{scheme} has zero point {fixed}; use an -asym scheme")
        zero_point = None if scheme.zero_point is None else xp.full_like(given["scale"], fixed)
    if "offset" in given and not scheme.has_offset:
        raise ScaleError(f"{scheme} has no offset, but the params do")

    stored = {"zero_point": zero_point}
    inner = {}
    for part in ("scale", "offset"):
        if part in given:
            nested, nested_params = scheme.parts[part], params.inner(part)
            if nested is not None and nested_params is not None:
                lenient = nested.as_preset(preset)  # A preset may allow zero scales.
                nested_params = settle_params(nested_params, lenient, grid, like, decoding)
            storage = Storage.fit(nested, given[part], grid, nested_params)
            storage.check(given[part], part)
            rounded = storage.round_scale if part == "scale" and not decoding else storage.round
            stored[part] = rounded(given[part])
            inner[f"{part}_params"] = storage.params
    shaped = {part: v if v is None else xp.reshape(v, grid) for part, v in stored.items()}
    return Params(**shaped, **inner)


def finite_params(
    params: Params, scheme: Scheme, shape: Shape, like: SupportsArrayAPI
) -> tuple[Params, Array]:
    """Replace NaN and infinity in params, and return a flat mask of the blocks that had any.

    A lazy part that overflows its stored format counts too, since no error can be raised for it.
    """
    xp, grid, parts, masks = namespace(like), scheme.scale_shape(shape), {}, []
    for part, value in params._arrays().items():
        values = _broadcast(value, part, grid, like)
        lost, storage = ~xp.isfinite(values), scheme.parts.get(part)
        if is_unreadable(values) and part != "zero_point" and storage and not storage.scaled:
            lost = lost | outside(values, storage.element)
        parts[part] = xp.reshape(replace(values, lost, int(part == "scale")), grid)
        masks.append(lost)
    return dataclasses.replace(params, **parts), reduce(xp.logical_or, masks)


def _per_block(value: Any, part: str, grid: Shape, like: SupportsArrayAPI) -> Array:
    xp, values = namespace(like), _broadcast(value, part, grid, like)
    _require(xp.isfinite(values), f"a {part} is NaN or infinite")
    return xp.astype(values, xp.float32, copy=True)  # The caller may modify the original later.


def _broadcast(value: Any, part: str, grid: Shape, like: SupportsArrayAPI) -> Array:
    xp = namespace(like)
    try:
        values = value if hasattr(value, "dtype") else xp.asarray(value, device=device_of(like))
        values = widen(values)
    except (TypeError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise DTypeError(f"the {part} must be a number or an array of them: {error}") from None
    if size_of(values) != 1 and not same_blocks(tuple(values.shape), grid):
        raise ShapeError(f"the {part} has shape {tuple(values.shape)}, but the blocks form {grid}")
    return xp.broadcast_to(flatten(values), (math.prod(grid),))


def _require(holds: SupportsArrayAPI, problem: str) -> None:
    if not is_unreadable(holds) and not bool(namespace(holds).all(holds)):
        raise ScaleError(problem)
