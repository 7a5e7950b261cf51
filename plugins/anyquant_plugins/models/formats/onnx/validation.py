"""Rejects invalid ONNX models that protobuf's parser accepts."""

from typing import Any

from onnx import AttributeProto, GraphProto

import anyquant as aq
from anyquant_plugins.models.formats.onnx import graphs, operators

# These fields are only copied to the output, so their encoding does not matter.
_REMARKS = ("doc_string", "metadata_props", "producer_name", "producer_version")
# The minimum number of inputs of each operator that the reader or the exporter inspects.
_INPUTS = {
    **dict.fromkeys(operators.WEIGHTS, 2),
    **dict.fromkeys(("Identity", "Cast", "Transpose", "Relu", "Clip"), 1),
    **dict.fromkeys(("Flatten", "Squeeze", "Unsqueeze", "Einsum"), 1),
    operators.EMBED_AND_NORMALIZE: 4,
    "com.microsoft.QMoE": 4,
    **dict.fromkeys(("Reshape", "Add", "DequantizeLinear"), 2),
    "Constant": 0,
}
_ATTRIBUTES = {
    ("Constant", "value"): AttributeProto.TENSOR,
    ("Transpose", "perm"): AttributeProto.INTS,
    ("Gemm", "transB"): AttributeProto.INT,
    ("Einsum", "equation"): AttributeProto.STRING,
    ("Flatten", "axis"): AttributeProto.INT,
    ("Squeeze", "axes"): AttributeProto.INTS,
    ("Unsqueeze", "axes"): AttributeProto.INTS,
    ("com.microsoft.QMoE", "block_size"): AttributeProto.INT,
    ("com.microsoft.QMoE", "expert_weight_bits"): AttributeProto.INT,
    ("Gather", "axis"): AttributeProto.INT,
    ("DequantizeLinear", "axis"): AttributeProto.INT,
    ("DequantizeLinear", "block_size"): AttributeProto.INT,
}


def check_text(message: Any) -> None:
    """Raise if a string in the protobuf message is not UTF-8. Protobuf returns those as bytes."""
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in _REMARKS:
            continue
        single = isinstance(value, str | bytes) or hasattr(value, "ListFields")
        for item in [value] if single else value:
            if isinstance(item, bytes):
                raise aq.FileFormatError(f"the {field.full_name} {item[:80]!r} is not UTF-8")
            if not isinstance(item, str):
                check_text(item)


def check_nodes(graph: GraphProto) -> None:
    """Raise if a node that anyquant inspects lacks an input or output, or has a bad attribute."""
    for node in graphs.all_nodes(graph):
        if (kind := graphs.operator(node)) not in _INPUTS:
            continue
        if len(node.input) < _INPUTS[kind] or not node.output:
            raise aq.FileFormatError(f"the {kind} node {node.name!r} lacks an input or an output")
        for attribute in node.attribute:
            expected = _ATTRIBUTES.get((kind, attribute.name))
            if attribute.ref_attr_name or (expected and attribute.type != expected):
                raise aq.FileFormatError(
                    f"the {kind} node {node.name!r} has an invalid attribute {attribute.name!r}"
                )
