"""Quantizing a model's layers from their weights alone."""

from collections.abc import Mapping
from typing import Any

from anyquant.errors import naming
from anyquant.methods.blocks import Blocks
from anyquant.models.in_memory.adapter import ModelAdapter, Tied
from anyquant.models.layers import module_name
from anyquant.models.policy import (
    extreme_blocks,
    quantize_arguments,
    scale_sharing_groups,
    shared_scale,
)
from anyquant.models.settings import Settings
from anyquant.ops.quantization import quantize
from anyquant.scheme import Scheme
from anyquant.tensor import QuantizedTensor


def round_weights(
    adapter: ModelAdapter, schemes: Mapping[Tied, Scheme], settings: Settings
) -> dict[Tied, QuantizedTensor]:
    """Quantize each weight without data. The model is not modified."""
    method, options = settings.method, settings.options
    by_tensor = {f"{tied[0]}.weight": scheme for tied, scheme in schemes.items()}
    shared: dict[str, dict[str, Any]] = {}
    for group in scale_sharing_groups(by_tensor):
        scheme, names = by_tensor[group[0]], list(map(module_name, group))
        extremes = [extreme_blocks(Blocks(adapter.matrix(name), scheme)) for name in names]
        outer = shared_scale(extremes, scheme, method, options)
        shared |= {name: {"scale_params": outer} for name in names}
    weights = {}
    for tied, scheme in schemes.items():
        arguments = quantize_arguments(scheme, method, options, settings.activations)
        with naming(tied[0]):
            weights[tied] = quantize(
                adapter.matrix(tied[0]), scheme, **shared.get(tied[0], {}), **arguments
            )
    return weights
