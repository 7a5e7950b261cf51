"""Finds the layers behind the Identity nodes that mark a traced model's rounded inputs."""

from typing import NamedTuple

from onnx import GraphProto, NodeProto

import anyquant as aq
from anyquant.errors import some_of
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.activations import has_integer_kernel
from anyquant_plugins.models.formats.onnx.uses import Readers
from anyquant_plugins.models.frameworks.adapter import Activation, Quantization, Trace


class Mark(NamedTuple):
    """A value that the model rounds, and the product that alone reads it, if there is one."""

    node: NodeProto
    layer: str
    activation: Activation
    product: NodeProto | None


def find_marks(
    graph: GraphProto,
    trace: Trace,
    quantization: Quantization,
    tensors: dict[str, aq.QuantizedTensor],
) -> list[Mark]:
    readers = Readers(graph)
    products = {
        use.node.output[0]
        for name, q in tensors.items()
        for use in readers.uses(name, q.shape)
        if use.node and has_integer_kernel(use.node, use, q.shape)
    }
    inner = (node for scope in list(graphs.all_graphs(graph))[1:] for node in scope.node)
    if nested := [trace.sites[n][0] for node in inner for n in node.output if n in trace.sites]:
        raise aq.CheckpointError(
            f"{some_of(nested)} is inside a branch or a loop, where an input cannot be rounded; "
            "leave that layer unquantized"
        )
    return [
        Mark(node, site[0], quantization.activations[site], _product(node, readers, products))
        for node in graph.node
        if (site := trace.sites.get(node.output[0]))
    ]


def _product(node: NodeProto, readers: Readers, products: set[str]) -> NodeProto | None:
    """Follow a mark through reshapes and padding, which give the same before or after rounding."""
    while node.output[0] not in readers.outputs:
        following = [read for read in readers.of(node.output[0]) if read[0].op_type != "Shape"]
        if len(following) != 1 or following[0][1] != 0:
            return None
        node = following[0][0]
        if node.output[0] in products:
            return node
        pads = graphs.operator(node) == "Pad" and not any(node.input[2:3])
        if not pads and graphs.operator(node) != "Reshape":
            return None
    return None
