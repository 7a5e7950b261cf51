"""Infers the role of each initializer from the nodes that read it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from anyquant.common.arrays import LARGEST_VALUE, Shape
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.formats.onnx import graphs, operators, views
from anyquant_plugins.models.formats.onnx.views import View
from anyquant_plugins.models.policy.layers import Role

_READS_NO_VALUES = ("Shape", "Size")
_REARRANGES = (*views.COPIES, *views.RESHAPES, *views.CUTS)


class Use(NamedTuple):
    """A node that computes with a tensor, and the role that this gives the tensor as stored."""

    node: NodeProto | None  # This is None if the tensor is a graph's output.
    position: int = 0
    role: Role = Role.OTHER
    channels: int = 0  # A convolution has one scale for each index of this axis.
    whole: bool = True  # Whether the node reads the tensor without a reshape or a cut.


class Readers:
    """An index of the nodes that read each value, in the graph and its subgraphs."""

    def __init__(self, graph: GraphProto) -> None:
        self.outputs = {value.name for scope in graphs.all_graphs(graph) for value in scope.output}
        self._tensors = {tensor.name: tensor for tensor in graphs.all_initializers(graph)}
        self._constants = {"", *self._tensors}
        self._nodes: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in graphs.all_nodes(graph):
            for position, name in enumerate(node.input):
                self._nodes[name].append((node, position))
            if self._is_constant(node):
                self._constants.update(node.output)
            if graphs.operator(node) == "Constant":
                self._tensors[node.output[0]] = graphs.attribute(node, "value", TensorProto())

    def of(self, name: str) -> list[tuple[NodeProto, int]]:
        return self._nodes.get(name, [])

    def uses(self, name: str, shape: Shape) -> Iterator[Use]:
        """Yield the uses of a tensor, following it through the nodes that only rearrange it."""
        # A chain of such nodes may exceed Python's recursion limit, so this uses a stack.
        waiting, followed = self._reads(name, View.of(shape)), {name}
        while waiting:
            node, position, view = waiting.pop()
            if node is None:
                yield Use(None)
            elif result := self._rearranged(node, position, view):
                for output in [value for value in node.output if value and value not in followed]:
                    followed.add(output)
                    waiting += self._reads(output, result)
            elif graphs.operator(node) not in _READS_NO_VALUES:
                yield self._use(node, position, view, shape)

    def _reads(self, name: str, view: View) -> list[tuple[NodeProto | None, int, View]]:
        """Return (node, input position, ``view``) for each reader, in reverse order."""
        as_output = [(None, 0, view)] if name in self.outputs else []
        return [*((node, at, view) for node, at in reversed(self.of(name))), *as_output]

    def _is_constant(self, node: NodeProto) -> bool:
        return self._constants.issuperset(node.input) and not graphs.inner_graphs(node)

    def _integers(self, name: str) -> list[int] | None:
        tensor = self._tensors.get(name, TensorProto())
        if tensor.data_type != TensorProto.INT64 or tensor.data_location == TensorProto.EXTERNAL:
            return None
        try:
            return [int(number) for number in numpy_helper.to_array(tensor).flat]
        except ValueError:  # The values do not fill the shape.
            return None

    def _rearranged(self, node: NodeProto, position: int, view: View) -> View | None:
        kind = graphs.operator(node)
        # A tensor that is joined to activations, such as a class token, is no layer's weight.
        is_data = self._is_constant(node) if kind == "Concat" else position == 0
        return views.after(node, view, self._integers) if is_data and kind in _REARRANGES else None

    def _use(self, node: NodeProto, position: int, view: View, shape: Shape) -> Use:
        other, rank = Use(node, position, whole=view.whole), len(shape)
        operand = operators.operand(node, position, len(view.axes))
        if operand is None or (axis := view.axes[operand.axis]) is None or rank < 2:
            return other
        if operand.role is Role.EMBEDDING:
            return other._replace(role=operand.role) if view.whole and axis == 0 else other
        if operand.role is Role.CONVOLUTION:
            # A depthwise ConvTranspose has its channels first, and one output for each.
            return other._replace(role=operand.role, channels=axis if shape[axis] > 1 else 0)
        if position == 0 and self._is_constant(node):  # The other factor is the weight.
            return other
        if axis < rank - 2:  # Groups lie along one of the last two axes.
            return other._replace(role=Role.CONVOLUTION, channels=rank - 1)
        inputs_first = Role.CONV1D if rank == 2 else Role.TRANSPOSED_EXPERTS
        return other._replace(role=Role.LINEAR if axis == rank - 1 else inputs_first)


def role_of(info: TensorInfo, uses: list[Use]) -> Role:
    roles = [use.role for use in uses if use.role is not Role.OTHER]
    if info.dtype not in LARGEST_VALUE:
        return Role.NOT_FLOAT
    if info.size == 0:
        return Role.EMPTY
    if len(info.shape) < 2:
        return Role.VECTOR
    return Role.EMBEDDING if Role.EMBEDDING in roles else next(iter(roles), Role.OTHER)
