"""Folds each BatchNorm into the scales and the bias of the quantized layer before it."""

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

import anyquant as aq
from anyquant.errors import some_of
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.load import Model
from anyquant_plugins.models.formats.onnx.traced.storable import by_rows, plain_params
from anyquant_plugins.models.formats.onnx.uses import Readers

_DEFAULT_EPSILON = 1e-5
_SMALLEST_SCALE = 1e-30  # Its product with an input's scale is still a normal float32.


def fold_batch_norms(
    model: Model, matrices: dict[str, aq.QuantizedTensor], names: graphs.Names
) -> list[str]:
    """Update the graph and ``matrices``, and return a notice about the norms that must stay."""
    graph = model.skeleton.graph
    readers, folded, kept = Readers(graph), set(), []
    layers = {node.output[0]: node for node in graph.node if _has_rows(node, matrices)}
    for norm in graph.node:
        if graphs.operator(norm) != "BatchNormalization" or norm.input[0] not in layers:
            continue
        layer = layers[norm.input[0]]
        weight, result = layer.input[1], layer.output[0]
        alone = len(readers.of(weight)) == len(readers.of(result)) == 1
        constants = [name for name in (*norm.input[1:], *layer.input[2:]) if name]
        if not alone or result in readers.outputs or not set(constants) <= model.stored.keys():
            kept.append(weight)
            continue
        gain, shift, mean, variance, *bias = (model.stored[name].array() for name in constants)
        factor = gain / np.sqrt(variance + graphs.attribute(norm, "epsilon", _DEFAULT_EPSILON))
        matrices[weight] = _times(by_rows(matrices[weight]), factor)
        name = names.fresh(f"{weight.removesuffix('weight')}folded_bias")
        layer.input[2:] = [model.store(name, (sum(bias) - mean) * factor + shift)]
        layer.output[0] = norm.output[0]
        folded.add(result)
    graphs.remove(graph.node, lambda node: not folded.isdisjoint(node.input[:1]))
    if not kept:
        return []
    return [
        f"{some_of(dict.fromkeys(kept))}: the BatchNorm that follows stays in float, because the "
        "weight or the result has another use, or the norm's statistics are not fixed."
    ]


def _has_rows(node: NodeProto, matrices: dict[str, aq.QuantizedTensor]) -> bool:
    """Return whether each output channel of the node is one row of a quantized weight."""
    kind = graphs.operator(node)
    plain = all(graphs.attribute(node, name, 1) == 1 for name in ("alpha", "beta"))
    linear = kind == "Gemm" and plain and graphs.attribute(node, "transB", 0)
    return bool(kind == "Conv" or linear) and node.input[1] in matrices


def _times(q: aq.QuantizedTensor, factor: NDArray[np.float32]) -> aq.QuantizedTensor:
    """Multiply each row by its factor. The codes stay, so a negative factor negates the scale."""
    params = plain_params(q)
    scale = params.scale * factor[:, None]
    scale = np.copysign(np.maximum(np.abs(scale), _SMALLEST_SCALE), scale)
    return aq.QuantizedTensor.from_codes(q.codes, q.scheme, aq.Params(scale, params.zero_point))
