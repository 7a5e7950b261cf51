"""Infers the role of each initializer from the nodes that read it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from anyquant.extend import LARGEST_VALUE, Role, TensorInfo
from anyquant_plugins.files.onnx import graphs

_TRANSPOSED = {Role.LINEAR: Role.CONV1D, Role.CONV1D: Role.LINEAR}
_READS_NO_VALUES = ("Shape", "Size")


class Use(NamedTuple):
    node: NodeProto | None  # This is None if the tensor is a graph's output.
    role: Role  # This describes the stored tensor, before any Transpose.


class Readers:
    """An index of the nodes that read each value, in the graph and its subgraphs."""

    def __init__(self, graph: GraphProto) -> None:
        self.outputs = {value.name for each in graphs.all_graphs(graph) for value in each.output}
        self._nodes: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in graphs.all_nodes(graph):
            for position, name in enumerate(node.input):
                self._nodes[name].append((node, position))

    def of(self, name: str) -> list[tuple[NodeProto, int]]:
        return self._nodes.get(name, [])

    def uses(self, name: str, rank: int) -> Iterator[Use]:
        """Yield the uses of a value, following it through Identity, Cast and matrix Transpose."""
        # A chain of such nodes may exceed Python's recursion limit, so this uses a stack.
        waiting, followed = self._reads(name, 0), {name}
        while waiting:
            node, position, transposes = waiting.pop()
            if node is None:
                yield Use(None, Role.OTHER)
                continue
            kind = graphs.operator(node)
            turns = kind == "Transpose" and graphs.attribute(node, "perm", [1, 0]) == [1, 0]
            if turns or kind in ("Identity", "Cast"):
                if node.output[0] not in followed:
                    followed.add(node.output[0])
                    waiting += self._reads(node.output[0], transposes + turns)
            elif kind not in _READS_NO_VALUES:
                role = _role_in(node, position, rank)
                for _ in range(transposes):
                    role = _TRANSPOSED.get(role, Role.OTHER)
                yield Use(node, role)

    def _reads(self, name: str, transposes: int) -> list[tuple[NodeProto | None, int, int]]:
        """Return (node, input position, ``transposes``) for each reader, in reverse order."""
        as_output = [(None, 0, transposes)] if name in self.outputs else []
        return [*((node, at, transposes) for node, at in reversed(self.of(name))), *as_output]


def _role_in(node: NodeProto, position: int, rank: int) -> Role:
    match graphs.operator(node), position, rank:
        case "MatMul", 1, 2:
            return Role.CONV1D
        case "Gemm", 1, 2:
            return Role.LINEAR if graphs.attribute(node, "transB", 0) else Role.CONV1D
        case "Conv", 1, _ if rank > 2:
            return Role.CONVOLUTION
        case "Gather", 0, 2 if graphs.attribute(node, "axis", 0) in (0, -2):
            return Role.EMBEDDING
    return Role.OTHER


def role_of(info: TensorInfo, uses: list[Use]) -> Role:
    roles = [use.role for use in uses if use.role is not Role.OTHER]
    if info.dtype not in LARGEST_VALUE:
        return Role.NOT_FLOAT
    if info.size == 0:
        return Role.EMPTY
    if len(info.shape) < 2:
        return Role.VECTOR
    return Role.EMBEDDING if Role.EMBEDDING in roles else next(iter(roles), Role.OTHER)


def conflict(role: Role, uses: list[Use]) -> str | None:
    """Return why the tensor's uses rule out quantizing it, or None if they do not.

    An embedding may also serve as a tied output head, because both are quantized by rows.
    """
    fitting = (Role.EMBEDDING, Role.LINEAR) if role is Role.EMBEDDING else (role,)
    if role is not Role.OTHER and role is not Role.VECTOR:
        if all(use.role in fitting for use in uses):
            return None
        kinds = sorted({use.node.op_type if use.node else "an output" for use in uses})
        return f"used in more than one way, by {' and '.join(kinds)}"
    return "not the weight of a MatMul, Gemm, Conv or Gather"
