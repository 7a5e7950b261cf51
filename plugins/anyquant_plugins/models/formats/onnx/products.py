"""Turns a MatMul into an integer product, whose input is rounded anew on each run."""

from collections.abc import Mapping

from onnx import NodeProto

from anyquant_plugins.models.formats.onnx import graphs, kernels
from anyquant_plugins.models.formats.onnx.load import Model
from anyquant_plugins.models.formats.onnx.uses import Readers
from anyquant_plugins.models.formats.onnx.weights import GraphWeight


def use_integer_products(
    model: Model, weights: Mapping[str, GraphWeight], names: graphs.Names
) -> None:
    """Replace each MatMul whose weight has that kernel, and the addition of its bias."""
    graph, biased = model.skeleton.graph, set()
    readers, outermost = Readers(graph), {name for node in graph.node for name in node.output}
    rounded: dict[str, list[str]] = {}  # Layers that read one value share its codes.
    added: dict[int, list[NodeProto]] = {}
    for position, node in enumerate(graph.node):
        weight = weights.get(node.input[1]) if graphs.operator(node) == "MatMul" else None
        if weight is None or weight.kernel is not kernels.PRODUCT:
            continue
        if (x := node.input[0]) not in rounded:
            added[position] = [rounding := names.node("DynamicQuantizeLinear", [x], "codes")]
            rounding.output.extend(map(names.fresh, ("scale", "zero_point")))
            rounded[x] = list(rounding.output)
        codes, scale, zero_point = rounded[x]
        node.op_type, node.domain = kernels.PRODUCT.name, kernels.DOMAIN
        node.input[:] = [codes, weight.parts[0], scale, weight.parts[1], zero_point]
        match [] if node.output[0] in readers.outputs else readers.of(node.output[0]):
            case [(after, at)] if graphs.operator(after) == "Add" and after.output[0] in outermost:
                bias = model.stored.get(after.input[1 - at])
                if bias and bias.shape == weight.info.shape[1:]:
                    node.input.extend(["", after.input[1 - at]])
                    node.output[0] = after.output[0]
                    biased.add(after.output[0])
    graphs.insert(graph, added)
    graphs.remove(graph.node, lambda node: node.op_type == "Add" and node.output[0] in biased)
