"""Quantizing layers from their weights alone, with the scales that fused layers share."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from anyquant.common.arrays import Array, flatten, namespace, replace
from anyquant.definition.ranges import Range
from anyquant.definition.scales import tensor_params
from anyquant.errors import naming
from anyquant.formats.floating import Float
from anyquant.methods.blocks import Blocks
from anyquant.methods.minmax import convention_of
from anyquant.ops.quantization import quantize
from anyquant.ops.representable import check_cast
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.policy.conventions import fused_layer
from anyquant_plugins.models.policy.scale_rules import is_static
from anyquant_plugins.models.policy.settings import Settings


class SharedScales(ABC):
    """Finds each shared scale once, at the first request for it.

    A name in ``schemes``, followed by ``suffix``, is the name of the layer's weight.
    """

    def __init__(self, schemes: Mapping[str, Scheme], settings: Settings, suffix: str = "") -> None:
        self._schemes, self._settings = schemes, settings.without_data
        groups = scale_sharing_groups(schemes, settings.activations, suffix)
        self._fused = {name: tuple(group) for group in groups for name in group}
        self._scales: dict[tuple[str, ...], Params] = {}

    @abstractmethod
    def _own_params(self, name: str) -> Params | None:
        """Return the per-tensor params that a layer would get if it were not fused with others."""

    @abstractmethod
    def _extremes(self, name: str) -> Iterable[Range]:
        """Return the ``extreme_blocks`` of a layer's weight, or of each of its pieces."""

    def fused(self, name: str) -> tuple[str, ...]:
        """Return the layers that share a scale with this one, which is among them."""
        return self._fused.get(name, (name,))

    def tensor_scale(self, name: str) -> Params:
        """Return the scale of a fused layer's values or, if they have blocks, of their scales."""
        if (group := self.fused(name)) not in self._scales:
            self._scales[group] = self._covering(group, self._schemes[name])
        return self._scales[group]

    def arguments(self, name: str, in_pieces: bool = False) -> dict[str, Any]:
        """Return the keywords of ``aq.quantize`` for a layer, or for each of its pieces."""
        scheme = self._schemes[name]
        if scheme.tensor_scale is None and name in self._fused:
            return {"params": self.tensor_scale(name)}
        arguments = self._settings.quantize_arguments(scheme)
        if scheme.tensor_scale is not None and (in_pieces or name in self._fused):
            arguments["scale_params"] = self.tensor_scale(name)
        return arguments

    def _covering(self, group: tuple[str, ...], scheme: Scheme) -> Params:
        if scheme.tensor_scale is None:
            candidates = filter(None, map(self._own_params, group))
            return max(candidates, key=lambda params: abs(float(params.scale)))
        extremes = [extent for name in group for extent in self._extremes(name)]
        extent = Range(*(namespace(end[0]).concat(end) for end in zip(*extremes, strict=True)))
        method = self._settings.method
        convention = convention_of(**self._settings.options) if method == "minmax" else "amax"
        return tensor_params(extent, scheme, convention, headroom=method == "mse")


class DataFreeLayers(SharedScales):
    """Quantizes the modules of ``schemes``, whose float weights ``matrix`` returns by name.

    Request a shared scale before changing any weight of the fused layer.
    """

    def __init__(
        self, matrix: Callable[[str], Array], schemes: Mapping[str, Scheme], settings: Settings
    ) -> None:
        super().__init__(schemes, settings, ".weight")
        self._matrix = matrix

    def quantize(self, name: str) -> QuantizedTensor:
        with naming(name):
            arguments, weight = self.arguments(name), self._matrix(name)
            check_cast(weight, self._schemes[name])
            return quantize(weight, self._schemes[name], **arguments)

    def _own_params(self, name: str) -> Params | None:
        arguments = self._settings.quantize_arguments(self._schemes[name])
        return quantize(self._matrix(name), self._schemes[name], **arguments).params

    def _extremes(self, name: str) -> Iterable[Range]:
        return [extreme_blocks(Blocks(self._matrix(name), self._schemes[name]))]


def scale_sharing_groups(
    schemes: Mapping[str, Scheme], activations: Scheme | None, suffix: str = ""
) -> list[list[str]]:
    """Return the groups of weights that must share a tensor scale, because runtimes fuse them."""
    groups = defaultdict(list)
    for name, scheme in schemes.items():
        if _has_one_scale_when_fused(scheme, activations) and (layer := fused_layer(name + suffix)):
            groups[layer, scheme].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _has_one_scale_when_fused(scheme: Scheme, activations: Scheme | None) -> bool:
    """Return whether runtimes would round the parts of a fused layer again, to give them one scale.

    FP8 products do. Integer and weight-only kernels take a scale per row, and have no need to.
    """
    if scheme.tensor_scale is not None:
        return True
    is_float = isinstance(scheme.element, Float) and not scheme.two_sided
    return is_float and is_static(scheme) and activations is not None


def extreme_blocks(blocks: Blocks) -> Range:
    """Return the ranges of the widest and narrowest nonzero blocks, which set a tensor scale."""
    low, high = map(flatten, blocks.range)
    xp = namespace(low)
    widths = high / 2 - low / 2 if blocks.scheme.two_sided else xp.maximum(-low, high)
    places = xp.stack([xp.argmax(widths), xp.argmin(replace(widths, widths == 0, math.inf))])
    return Range(xp.take(low, places), xp.take(high, places))
