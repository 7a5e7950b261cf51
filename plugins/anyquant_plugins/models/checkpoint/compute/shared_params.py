"""Scales that depend on more values than are in memory at once, and so need an extra pass."""

from collections.abc import Callable, Iterable, Iterator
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
from anyquant_plugins.models.policy.scale_rules import (
    extreme_blocks,
    largest_scale,
    scale_sharing_groups,
    shared_scale,
)


class SharedParams:
    """Finds shared scales from the source alone, so that every process gets the same ones."""

    def __init__(self, plan: Plan, method: str) -> None:
        stored, infos = plan.checkpoint.tensors, {info.name: info for info in plan.tensors}
        schemes = {n: i.scheme for n, i in infos.items() if i.scheme and not stored[n].scheme}
        groups = scale_sharing_groups(schemes, plan.activations)
        self._groups = {name: [infos[n] for n in group] for group in groups for name in group}
        self._checkpoint, self._method = plan.checkpoint, method
        self._transposed = plan.transposed
        self._found: dict[str, Params] = {}

    def is_fused(self, info: TensorInfo) -> bool:
        return info.name in self._groups

    def fused(self, info: TensorInfo) -> list[TensorInfo]:
        """Return the layers that share a scale with this one, which is among them."""
        return self._groups.get(info.name, [info])

    def largest(self, info: TensorInfo, own: Iterable[Params | None]) -> Params:
        """Return a fused layer's only scale. Its parts' ``own`` are computed for the first call."""
        first = self.fused(info)[0].name
        if first not in self._found:
            self._found[first] = largest_scale(own)
        return self._found[first]

    def scale_of_scales(self, info: TensorInfo, options: dict[str, Any]) -> Params:
        """Return the tensor scale of a layer and those fused with it, in whichever shards."""
        first, *_ = group = self.fused(info)
        if first.name not in self._found:
            assert first.scheme is not None
            extremes = [each for layer in group for each in self._ranges(layer, extreme_blocks)]
            self._found[first.name] = shared_scale(extremes, first.scheme, self._method, options)
        return self._found[first.name]

    def can_observe(self, scheme: Scheme, options: dict[str, Any]) -> bool:
        """Return whether the method can choose scales piece by piece when blocks span all rows."""
        if scheme.preset or scheme.codec or has_own_method(self._method, scheme):
            return False
        if any(part and part.scaled for part in scheme.parts.values()):
            return False
        if self._method == "minmax":
            return True
        entry = registry().find("observers", self._method)
        # A histogram for every column could outgrow the tensor.
        return (
            entry is not None
            and scheme.per_tensor
            and _observer_options(options).keys() <= set(keywords(entry.value) or ())
        )

    def observed(self, info: TensorInfo, options: dict[str, Any]) -> Params:
        """Return the params of a tensor whose blocks span all rows, from a pass over its pieces."""
        scheme = info.scheme
        assert scheme is not None
        if self._method == "minmax":
            extent = reduce(_union, self._ranges(info, lambda blocks: blocks.range))
            params = params_from_range(*extent, scheme, convention_of(**options))
            grid = scheme.scale_shape(info.first_rows(1).shape)
            return params.map(lambda part: namespace(part).reshape(part, grid))
        observer = Observer(self._method, scheme, **_observer_options(options))
        for rows in cut(self._checkpoint, info.name):
            with naming(label(info.name, rows)):
                piece: Any = read_piece(self._checkpoint, info.name, rows)  # It is not quantized.
                observer.update(piece)
        return observer.params()

    def _ranges(self, info: TensorInfo, measure: Callable[[Blocks], Range]) -> Iterator[Range]:
        assert info.scheme is not None
        is_transposed = info.name in self._transposed
        multiple = None if is_transposed else row_multiple(info)
        for rows in cut(self._checkpoint, info.name, multiple):
            piece = read_piece(self._checkpoint, info.name, rows)
            with naming(label(info.name, rows)):
                found = measure(Blocks(transpose(piece) if is_transposed else piece, info.scheme))
            yield found


def _observer_options(options: dict[str, Any]) -> dict[str, Any]:
    """Drop ``negative_scales``: an observer's scales are positive, which suits either value."""
    return {key: value for key, value in options.items() if key != "negative_scales"}


def _union(first: Range, second: Range) -> Range:
    xp = namespace(first[0])
    return Range(xp.minimum(first[0], second[0]), xp.maximum(first[1], second[1]))
