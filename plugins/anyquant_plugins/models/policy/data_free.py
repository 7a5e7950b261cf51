"""Quantizing a model's layers from their weights alone, with the scales that fused layers share."""

from collections.abc import Callable, Mapping
from typing import Any

from anyquant.common.arrays import Array
from anyquant.errors import naming
from anyquant.methods.blocks import Blocks
from anyquant.ops.quantization import quantize
from anyquant.ops.representable import check_cast
from anyquant.scheme import Params, Scheme
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.policy.layers import module_name
from anyquant_plugins.models.policy.scale_rules import (
    extreme_blocks,
    largest_scale,
    scale_sharing_groups,
    shared_scale,
)
from anyquant_plugins.models.policy.settings import Settings


class DataFreeLayers:
    """Quantizes the modules of ``schemes``, whose float weights ``matrix`` returns by name.

    A shared scale is found at the first request for it. Make that before changing any weight of
    the fused layer.
    """

    def __init__(
        self, matrix: Callable[[str], Array], schemes: Mapping[str, Scheme], settings: Settings
    ) -> None:
        self._matrix, self._schemes, self._settings = matrix, schemes, settings.without_data
        by_tensor = {f"{name}.weight": scheme for name, scheme in schemes.items()}
        groups = scale_sharing_groups(by_tensor, settings.activations)
        modules = [tuple(map(module_name, group)) for group in groups]
        self._fused = {name: group for group in modules for name in group}
        self._found: dict[tuple[str, ...], Params] = {}

    def fused(self, name: str) -> tuple[str, ...]:
        """Return the layers that share a scale with this one, which is among them."""
        return self._fused.get(name, (name,))

    def tensor_scale(self, name: str) -> Params:
        """Return the scale of a fused layer's values or, if they have blocks, of their scales."""
        if (group := self.fused(name)) not in self._found:
            scheme, settings = self._schemes[name], self._settings
            weights = map(self._matrix, group)
            if scheme.tensor_scale is None:
                arguments = settings.quantize_arguments(scheme)
                found = largest_scale(quantize(x, scheme, **arguments).params for x in weights)
            else:
                extremes = [extreme_blocks(Blocks(x, scheme)) for x in weights]
                found = shared_scale(extremes, scheme, settings.data_free_method, settings.options)
            self._found[group] = found
        return self._found[group]

    def quantize(self, name: str) -> QuantizedTensor:
        scheme = self._schemes[name]
        arguments: dict[str, Any] = self._settings.quantize_arguments(scheme)
        with naming(name):
            if name in self._fused and scheme.tensor_scale is None:
                arguments = {"params": self.tensor_scale(name)}
            elif name in self._fused:
                arguments["scale_params"] = self.tensor_scale(name)
            weight = self._matrix(name)
            check_cast(weight, scheme)
            return quantize(weight, scheme, **arguments)
