"""Subclasses of the Equinox layers that need their weight as an array, which decode it when called.

A convolution hands its weight to ``jax.lax``, which converts nothing, and an embedding would return
a quantized row.
"""

import sys
from functools import cache
from typing import Any

from anyquant.tensor import QuantizedTensor


def runnable(node: Any) -> Any:
    """Give an Equinox layer the class that can run its weight. Other nodes stay as they are."""
    layers = sys.modules.get("equinox.nn")
    if layers is None or not isinstance(
        node, layers.Conv | layers.ConvTranspose | layers.Embedding
    ):
        return node
    kind = vars(type(node)).get("_float_class", type(node))
    kind = _decoding_class(kind) if isinstance(node.weight, QuantizedTensor) else kind
    return node if kind is type(node) else _copy_as(kind, node)


@cache
def _decoding_class(base: type) -> type:
    def call(layer: Any, *arguments: Any, **options: Any) -> Any:
        # An embedding decodes only the chosen row. Its subclasses may do more with the weight.
        is_lookup = base is sys.modules["equinox.nn"].Embedding
        weight = layer.weight
        if isinstance(weight, QuantizedTensor):
            weight = weight.to("jax") if is_lookup else weight.dequantize(backend="jax")
        output = _copy_as(base, layer, weight=weight)(*arguments, **options)
        return output.dequantize(backend="jax") if isinstance(output, QuantizedTensor) else output

    def reduce(layer: Any) -> Any:  # Pickle cannot find this class by its name.
        return runnable, (_copy_as(base, layer),)

    members = {"__call__": call, "__reduce__": reduce, "__module__": __name__}
    kind = type(f"Quantized{base.__name__}", (base,), members)
    kind._float_class = base  # type: ignore[attr-defined]
    return kind


def _copy_as(kind: type, layer: Any, **fields: Any) -> Any:
    copy: Any = object.__new__(kind)
    vars(copy).update(vars(layer), **fields)
    return copy
