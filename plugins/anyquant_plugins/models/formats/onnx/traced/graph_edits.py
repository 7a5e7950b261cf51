"""Small edits of a traced model's outermost graph."""

import numpy as np
from numpy.typing import ArrayLike
from onnx import GraphProto, NodeProto, TensorProto

from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.load import Model, initializer
from anyquant_plugins.models.formats.onnx.stored import Stored


def store(model: Model, name: str, values: ArrayLike, data_type: int = TensorProto.FLOAT) -> str:
    """Add or replace an initializer, and return its name."""
    graph = model.skeleton.graph
    if name in model.stored:
        graphs.remove(graph.initializer, lambda tensor: tensor.name == name)
        graphs.remove(graph.value_info, lambda value: value.name == name)
    model.stored[name] = Stored.of(np.asarray(values), data_type)
    graph.initializer.append(initializer(name, model.stored[name]))
    return name


def position_of(graph: GraphProto, node: NodeProto) -> int:
    return next(at for at, each in enumerate(graph.node) if each.output == node.output)


def prune(graph: GraphProto) -> None:
    """Remove the nodes, initializers and declared shapes that no output depends on."""
    needed = {value.name for value in graph.output}
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            inside = (each for g in graphs.inner_graphs(node) for each in graphs.all_nodes(g))
            needed.update(name for each in (node, *inside) for name in each.input if name)
    graphs.remove(graph.node, lambda node: needed.isdisjoint(node.output))
    for values in (graph.initializer, graph.value_info):
        graphs.remove(values, lambda value: value.name not in needed)
