"""Gives weights and pools the forms in which ONNX Runtime has integer kernels for them."""

from onnx import GraphProto, NodeProto, TensorProto

import anyquant as aq
from anyquant.ops.transposition import transpose
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.load import Model
from anyquant_plugins.models.formats.onnx.traced.storable import as_filter
from anyquant_plugins.models.formats.onnx.uses import Readers


def lay_out_weights(
    model: Model,
    matrices: dict[str, aq.QuantizedTensor],
    inputs_first: set[str],
    names: graphs.Names,
) -> dict[str, aq.QuantizedTensor]:
    """Return each (outputs, inputs) matrix as its nodes read it, and store its decoded values.

    The graph already holds the weights in ``inputs_first`` transposed.
    """
    graph = model.skeleton.graph
    readers, tensors, transposes, reshapes = Readers(graph), {}, dict[str, str](), []
    for name, q in matrices.items():
        shape, nodes = model.stored[name].shape, [node for node, _ in readers.of(name)]
        if name in inputs_first:
            q = transpose(q)
        elif len(shape) > 2 and (shaped := as_filter(q, shape)) is not None:
            q = shaped
        elif len(shape) > 2:  # Groups run along a whole row, so the filter is stored as a matrix.
            sizes = model.store(names.fresh(f"{name}_shape"), shape, TensorProto.INT64)
            reshapes.append(names.node("Reshape", [name, sizes], f"{name}_filter"))
            for node, position in readers.of(name):
                node.input[position] = reshapes[-1].output[0]
        elif all(
            graphs.operator(node) == "Transpose"
            and graphs.attribute(node, "perm", [1, 0]) == [1, 0]
            and node.output[0] not in readers.outputs
            for node in nodes
        ):
            q = transpose(q)
            transposes |= {node.output[0]: name for node in nodes}
        tensors[name] = q
        model.store(name, q.dequantize())
    graphs.insert(graph, {0: reshapes})
    graphs.reconnect(graph, transposes)
    return tensors


def separate_biases(graph: GraphProto, products: list[NodeProto], names: graphs.Names) -> None:
    """Move each Gemm's bias to an Add, since an integer Gemm with a float result takes none."""
    results, added = {node.output[0] for node in products}, {}
    for at, node in enumerate(graph.node):
        is_plain = graphs.operator(node) == "Gemm" and graphs.attribute(node, "beta", 1) == 1
        if is_plain and node.output[0] in results and any(node.input[2:]):
            result, node.output[0] = node.output[0], names.fresh(f"{node.output[0]}_product")
            add = names.node("Add", [node.output[0], node.input.pop()], f"{result}_biased")
            add.output[0], added[at + 1] = result, [add]
    graphs.insert(graph, added)


def restore_global_pools(model: Model) -> None:
    """Turn each mean over an image's height and width, as Torch writes a pool, into a pool."""
    graph = model.skeleton.graph
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    for node in graph.node:
        if graphs.operator(node) != "ReduceMean" or not graphs.attribute(node, "keepdims", 1):
            continue
        rank, axes = ranks.get(node.input[0]), model.stored.get(node.input[-1])
        if rank == 4 and axes and sorted(axes.array() % rank) == [2, 3]:
            node.op_type = "GlobalAveragePool"
            del node.input[1:], node.attribute[:]
