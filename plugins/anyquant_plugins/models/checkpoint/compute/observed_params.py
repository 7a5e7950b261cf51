"""Choosing, in a pass over its pieces, the scales of a tensor whose blocks span all its rows."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from anyquant.common.arrays import namespace
from anyquant.common.options import keywords
from anyquant.definition.ranges import Range
from anyquant.definition.scales import params_from_range
from anyquant.errors import naming
from anyquant.methods.blocks import Blocks
from anyquant.methods.lookup import has_own_method
from anyquant.methods.minmax import convention_of
from anyquant.observers.observer import Observer
from anyquant.ops.transposition import transpose
from anyquant.registry.entries import registry
from anyquant.scheme import Params, Scheme
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.pieces import cut, label, read_piece, row_multiple


def can_observe(scheme: Scheme, method: str, **options: Any) -> bool:
    """Return whether the method can choose such scales piece by piece."""
    if scheme.preset or scheme.codec or has_own_method(method, scheme):
        return False
    if any(part and part.scaled for part in scheme.parts.values()):
        return False
    if method == "minmax":
        return True
    entry = registry().find("observers", method)
    # A histogram for every column could outgrow the tensor.
    return (
        entry is not None
        and scheme.per_tensor
        and options.keys() <= {"negative_scales", *(keywords(entry.value) or ())}
    )


def observed_params(plan: Plan, info: TensorInfo, method: str, **options: Any) -> Params:
    scheme = info.scheme
    assert scheme is not None
    if method == "minmax":
        extent = reduce(_union, piece_ranges(plan, info, lambda blocks: blocks.range))
        params = params_from_range(*extent, scheme, convention_of(**options))
        grid = scheme.scale_shape(info.first_rows(1).shape)
        return params.map(lambda part: namespace(part).reshape(part, grid))
    # An observer's scales are positive, which suits either setting.
    options.pop("negative_scales", None)
    observer = Observer(method, scheme, **options)
    for rows in cut(plan.checkpoint, info.name):
        with naming(label(info.name, rows)):
            piece: Any = read_piece(plan.checkpoint, info.name, rows)  # It is not quantized.
            observer.update(piece)
    return observer.params()


def piece_ranges(
    plan: Plan, info: TensorInfo, measure: Callable[[Blocks], Range]
) -> Iterator[Range]:
    assert info.scheme is not None
    is_transposed = info.name in plan.transposed
    for rows in cut(plan.checkpoint, info.name, None if is_transposed else row_multiple(info)):
        piece = read_piece(plan.checkpoint, info.name, rows)
        with naming(label(info.name, rows)):
            extent = measure(Blocks(transpose(piece) if is_transposed else piece, info.scheme))
        yield extent


def _union(first: Range, second: Range) -> Range:
    xp = namespace(first[0])
    return Range(xp.minimum(first[0], second[0]), xp.maximum(first[1], second[1]))
