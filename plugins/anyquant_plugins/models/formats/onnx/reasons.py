"""Says why a float tensor stays in float, and which operators read it."""

import math
from collections.abc import Iterable

from onnx import GraphProto

from anyquant.errors import some_of
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.formats.onnx import graphs, operators, views
from anyquant_plugins.models.formats.onnx.forms import FLOAT_TYPES
from anyquant_plugins.models.formats.onnx.uses import Use
from anyquant_plugins.models.policy.conventions import is_head
from anyquant_plugins.models.policy.layers import Role

LARGE = 2**16  # A vector or an attribute with this many values is worth naming.
_KNOWN_DOMAINS = (*graphs.STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft")


def readers_of(uses: Iterable[Use]) -> str:
    return " and ".join(sorted({use.node.op_type if use.node else "an output" for use in uses}))


def obstacle(info: TensorInfo, role: Role, uses: list[Use]) -> str | None:
    """Return why the tensor cannot be quantized, or None if it can.

    An embedding may also serve as a tied output head, because both are quantized by rows.
    """
    if role in (Role.OTHER, Role.VECTOR):
        return _not_a_weight(info, uses)
    if info.dtype not in FLOAT_TYPES:
        return f"{info.dtype}, to which ONNX Runtime does not decode, read by {readers_of(uses)}"
    fitting = (Role.EMBEDDING, Role.LINEAR) if role is Role.EMBEDDING else (role,)
    if all(use.role in fitting and use.channels == uses[0].channels for use in uses):
        return None
    return f"used in more than one way, by {readers_of(uses)}"


def is_in_head(info: TensorInfo, uses: list[Use]) -> bool:
    """Return whether the weight is a prediction head's, by its name or by its nodes' names.

    Torch names a node after its module, as in ``/bbox_predictor/layers.0/MatMul``.
    """
    paths = (use.node.name.strip("/").rpartition("/")[0] for use in uses if use.node)
    modules = [info.name.rpartition(".")[0], *(path.replace("/", ".") for path in paths)]
    return any(map(is_head, modules))


def explained(reason: str, info: TensorInfo, uses: list[Use]) -> str:
    """Return the planner's reason, or a more exact one if that only names the tensor's role."""
    if reason == Role.EMBEDDING:
        return f"embedding of {readers_of(uses)}, which is quantized only if it is included"
    if reason == Role.OTHER or (reason == Role.VECTOR and info.size >= LARGE):
        return _not_a_weight(info, uses)
    return reason


def _not_a_weight(info: TensorInfo, uses: list[Use]) -> str:
    if not uses:
        return "no node reads its values"
    if len(info.shape) < 2:
        return f"stored as a vector, and read by {readers_of(uses)}"
    by_cause: dict[str, list[Use]] = {}
    for use in uses:
        by_cause.setdefault(_cause(use), []).append(use)
    return "; ".join(cause.format(readers_of(own)) for cause, own in sorted(by_cause.items()))


def _cause(use: Use) -> str:
    """Return why this use is not as a weight, with a placeholder for the operator."""
    if use.node is None:
        return "{} of the graph"
    kind = graphs.operator(use.node)
    if kind in operators.WITHOUT_CPU_KERNEL:
        return "read by {}, which ONNX Runtime cannot run on the CPU"
    if use.node.domain == "com.microsoft.nchwc":
        return "read by {} in a layout that ONNX Runtime made for one kind of CPU"
    if use.node.domain not in _KNOWN_DOMAINS:
        return "read by the custom operator {}, whose use of it is unknown"
    if kind in views.RESHAPES:
        return "read by {}, whose result has no shape that is written in the graph"
    held = operators.WEIGHTS.get(kind, {}).get(use.position)
    if held is None:
        return "read by {}, but not as a layer's weight"
    if held.role is Role.EMBEDDING:
        return "read by {}, but not as the rows of a matrix"
    if use.whole:
        return "multiplied by another constant in {}"
    return "read by {} after a rearrangement that leaves no axis to put the scales on"


def outside_initializers(graph: GraphProto) -> list[str]:
    """Return notices about the large float tensors in attributes and sparse initializers."""
    floats, nodes = FLOAT_TYPES.values(), []
    for node in graphs.all_nodes(graph):
        tensors = (t for field in node.attribute for t in (field.t, field.sparse_tensor.values))
        size = sum(math.prod(t.dims) for t in tensors if t.data_type in floats)
        if size + sum(len(field.floats) for field in node.attribute) >= LARGE:
            nodes.append(f"{node.name or ', '.join(node.output)} ({node.op_type})")
    stored = (t.values for scope in graphs.all_graphs(graph) for t in scope.sparse_initializer)
    sparse = [t.name for t in stored if t.data_type in floats and math.prod(t.dims) >= LARGE]
    causes = {
        "these nodes hold values in their attributes, which stay in float": nodes,
        "these tensors are sparse, so they stay in float": sparse,
    }
    return [f"{some_of(names)}: {cause}." for cause, names in causes.items() if names]
