"""Walks and edits an ONNX graph together with its subgraphs."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from itertools import chain, count
from typing import Any, TypeVar

from onnx import GraphProto, NodeProto, TensorProto, helper

STANDARD_DOMAINS = ("", "ai.onnx")
_Item = TypeVar("_Item")


def operator(node: NodeProto) -> str:
    """Return the node's operator type, prefixed with its domain unless that is the standard one."""
    prefix = "" if node.domain in STANDARD_DOMAINS else f"{node.domain}."
    return f"{prefix}{node.op_type}"


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def inner_graphs(node: NodeProto) -> list[GraphProto]:
    return [g for a in node.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield the graph and then its subgraphs. The caller may edit each graph as it is yielded."""
    yield graph
    for node in graph.node:
        for inner in inner_graphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for scope in all_graphs(graph) for node in scope.node)


def all_initializers(graph: GraphProto) -> Iterator[TensorProto]:
    return (tensor for scope in all_graphs(graph) for tensor in scope.initializer)


def read_inside(node: NodeProto) -> set[str]:
    """Return the names that the node's subgraphs read."""
    nodes = chain.from_iterable(map(all_nodes, inner_graphs(node)))
    return {name for inner in nodes for name in inner.input}


def reconnect(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Make every reader of a key of ``names`` read its value instead."""
    for node in all_nodes(graph):
        node.input[:] = [names.get(name, name) for name in node.input]


def defined_in(graph: GraphProto) -> list[str]:
    """Return the names of the values that the graph itself defines, without its subgraphs."""
    stored = chain(graph.input, graph.initializer, (s.values for s in graph.sparse_initializer))
    outputs = (name for node in graph.node for name in node.output if name)
    return list(dict.fromkeys(chain((value.name for value in stored), outputs)))


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for scope in all_graphs(graph):
        sparse = (tensor.values for tensor in scope.sparse_initializer)
        for value in chain(scope.input, scope.output, scope.value_info, scope.initializer, sparse):
            value.name = names.get(value.name, value.name)
        for node in scope.node:
            for ends in (node.input, node.output):
                ends[:] = [names.get(name, name) for name in ends]


def remove(items: MutableSequence[_Item], unwanted: Callable[[_Item], bool]) -> None:
    """Delete the unwanted items from a repeated protobuf field."""
    for index in reversed(range(len(items))):
        if unwanted(items[index]):
            del items[index]


def insert(graph: GraphProto, nodes: Mapping[int, Sequence[NodeProto]]) -> None:
    """Insert each list of nodes before the node that is now at its position."""
    for position in sorted(nodes, reverse=True):
        for node in reversed(nodes[position]):
            graph.node.insert(position, node)


def position_of(graph: GraphProto, node: NodeProto) -> int:
    return next(at for at, other in enumerate(graph.node) if other.output == node.output)


def prune(graph: GraphProto) -> None:
    """Remove the nodes, initializers and declared shapes that no output depends on."""
    needed = {value.name for value in graph.output}
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(filter(None, (*node.input, *read_inside(node))))
    remove(graph.node, lambda node: needed.isdisjoint(node.output))
    for values in (graph.initializer, graph.value_info):
        remove(values, lambda value: value.name not in needed)


class Names:
    """Generates names that no value or node of the model uses."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken = {name for scope in all_graphs(graph) for name in defined_in(scope)}
        self._taken.update(node.name for node in all_nodes(graph))
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(2))

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers[wanted])}"
        self._taken.add(name)
        return name

    def node(self, kind: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
        """Make a node with an unused name, and one output whose name is based on ``output``."""
        name = self.fresh(output)
        return helper.make_node(kind, inputs, [name], self.fresh(f"{name}/{kind}"), **attributes)


def share_constants(graph: GraphProto, names: Names) -> None:
    """Keep one of the Constant nodes that are equal, of which exporters write hundreds."""
    outputs = {value.name for scope in all_graphs(graph) for value in scope.output}
    shared: dict[bytes, str] = {}
    renamed = {}
    for node in graph.node:
        if operator(node) == "Constant" and node.output[0] not in outputs:
            value = b"".join(field.SerializeToString() for field in node.attribute)
            if is_first := value not in shared:
                shared[value] = names.fresh("constant")
            renamed[node.output[0]] = shared[value]
            node.output[:] = [shared[value]] if is_first else []
    remove(graph.node, lambda node: not node.output)
    remove(graph.value_info, lambda value: value.name in renamed)
    reconnect(graph, renamed)


def drop_repeated_names(graph: GraphProto) -> None:
    """Clear each node's name that its output repeats. A MatMul keeps it, for profiles."""
    for node in graph.node:
        if node.op_type != "MatMul" and f"{node.name}_output_0" in node.output:
            node.ClearField("name")


def make_names_unique(graph: GraphProto) -> None:
    """Rename values so that each name is unique in the model. Sibling subgraphs may share names."""
    names, seen = Names(graph), set[str]()
    for scope in all_graphs(graph):
        if clashes := [name for name in defined_in(scope) if name in seen]:
            rename(scope, {name: names.fresh(name) for name in clashes})
        seen.update(defined_in(scope))
