"""Chooses the further activations to quantize, so that values stay integers between layers.

ONNX Runtime has integer kernels for additions and pools, which it uses if all their inputs and
their result are quantized.
"""

from onnx import GraphProto, NodeProto

from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.activations import Sites, fused_output
from anyquant_plugins.models.formats.onnx.schemes import is_byte
from anyquant_plugins.models.formats.onnx.uses import Readers
from anyquant_plugins.models.formats.onnx.weights import GraphWeight

_INTEGER_KERNELS = ("Add", "AveragePool", "GlobalAveragePool", "MaxPool")
_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Identity")
_DTYPE = "float32"  # The kernels are not used in a float16 model.


def fuse_between_layers(graph: GraphProto, sites: Sites, weights: dict[str, GraphWeight]) -> None:
    """Add the sites of the additions and pools that lead from one integer layer to another.

    Elsewhere, as in a transformer's residual stream, rounding would cost accuracy and save no time.
    """
    readers = Readers(graph)
    integer = {
        layer.result: layer.input
        for layer in sites.layers
        if is_byte(weights[layer.weight].scheme) and sites.dtypes[layer.input] == _DTYPE
    }
    results = _reached(graph, readers, integer)
    needed = set(integer.values())
    for node in reversed(graph.node):
        if graphs.operator(node) in _RESHAPES and not needed.isdisjoint(node.output):
            needed.update(node.input[:1])
        elif (result := results.get(next(iter(node.output), ""))) and result in needed:
            needed.update(node.input)
            for name in (*node.input, result):
                sites.round_for_all(name, _DTYPE)
    _share_params(graph, readers, sites)


def _reached(graph: GraphProto, readers: Readers, integer: dict[str, str]) -> dict[str, str]:
    """Map the output of each node that could follow integer layers to the value to quantize.

    ``integer`` maps the result of each integer layer to its input.
    """
    layers = [node for node in graph.node if not integer.keys().isdisjoint(node.output)]
    rounded = {fused_output(node, readers) for node in layers if node.op_type != "MatMul"}
    # A residual connection can start at any convolution's input, whatever computed that.
    shortcuts = {node.input[0] for node in layers if node.op_type == "Conv"}
    results = {}
    for node in filter(_is_fusable, graph.node):
        others = set(node.input) - rounded
        follows = others <= shortcuts and not rounded.isdisjoint(node.input)
        if follows and (result := _result(node, readers)):
            results[node.output[0]] = result
            rounded.add(result)
    return results


def _is_fusable(node: NodeProto) -> bool:
    # QLinearAveragePool takes no dilations, and the indices of a MaxPool have no integer form.
    dilated = node.op_type == "AveragePool" and graphs.attribute(node, "dilations", None)
    return graphs.operator(node) in _INTEGER_KERNELS and len(node.output) == 1 and not dilated


def _result(node: NodeProto, readers: Readers) -> str | None:
    if node.op_type != "MaxPool":
        return fused_output(node, readers)
    return None if node.output[0] in readers.outputs else str(node.output[0])


def _share_params(graph: GraphProto, readers: Readers, sites: Sites) -> None:
    """Give one scale to both sides of a node that only selects values, so that it moves codes."""
    for node in graph.node:
        if graphs.operator(node) not in ("MaxPool", *_RESHAPES):
            continue
        source, result = node.input[0], node.output[0]
        if source not in sites.outputs or result not in sites.dtypes:
            continue
        # The result's range may be narrower, and clipping to it first changes nothing.
        if len(readers.of(source)) == 1:
            sites.same_params[source] = result
        elif node.op_type == "MaxPool":
            sites.same_params[result] = source
