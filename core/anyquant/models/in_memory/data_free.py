"""Quantizing a model's layers from their weights alone."""

from collections.abc import Mapping
from typing import Any

from anyquant.checkpoint.compute.data_free import layer_options
from anyquant.common.arrays import dtype_name, namespace
from anyquant.definition.scales import tensor_params
from anyquant.errors import naming
from anyquant.methods.blocks import Blocks
from anyquant.methods.lookup import get_method
from anyquant.models.conventions import fused_siblings, module_name
from anyquant.models.in_memory.adapter import ModelAdapter, Tied
from anyquant.ops.quantization import quantize
from anyquant.scheme import Params, Scheme
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor


def round_weights(
    adapter: ModelAdapter,
    schemes: Mapping[Tied, Scheme],
    method: str,
    options: dict[str, Any],
    activations: Scheme | None,
) -> dict[Tied, QuantizedTensor]:
    """The model is left as it is."""
    shared, weights = _shared_scales(adapter, schemes, headroom=method == "mse"), {}
    for tied, scheme in schemes.items():
        own = {**shared.get(tied[0], {}), **method_arguments(scheme, method, options, activations)}
        with naming(tied[0]):
            weights[tied] = quantize(adapter.matrix(tied[0]), scheme, **own)
    return weights


def method_arguments(
    scheme: Scheme, method: str, options: dict[str, Any], activations: Scheme | None
) -> dict[str, Any]:
    """The keywords of ``aq.quantize`` for a layer, whose ``activations`` may be quantized too."""
    if not scheme.scaled:
        return {}
    get_method(method, options, scheme)
    return {"method": method, **layer_options(scheme, activations, method, options)}


def _shared_scales(
    adapter: ModelAdapter, schemes: Mapping[Tied, Scheme], headroom: bool
) -> dict[str, dict[str, Params]]:
    """One scale of scales for the layers that runtimes fuse."""
    nested = []
    for (name, *_), own in schemes.items():
        if own.tensor_scale is not None:
            x = adapter.matrix(name)
            nested.append(TensorInfo(f"{name}.weight", tuple(x.shape), dtype_name(x.dtype), own))
    shared = {}
    for group in fused_siblings(nested):
        (scheme, _), *others = {(info.scheme, info.shape[1]) for info in group}
        if scheme is not None and not others:
            names = [module_name(info.name) for info in group]
            matrices = list(map(adapter.matrix, names))
            extent = Blocks(namespace(matrices[0]).concat(matrices), scheme).range
            outer = tensor_params(extent, scheme, headroom=headroom)
            shared.update({name: {"scale_params": outer} for name in names})
    return shared
