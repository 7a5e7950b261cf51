"""Lists the operators that hold weights, and the axis along which each one reads its weight."""

import re
from collections import Counter
from typing import NamedTuple

from onnx import NodeProto

from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.policy.layers import Role


class Operand(NamedTuple):
    """How an operator reads a weight.

    ``axis`` holds a linear layer's inputs, a convolution's output channels, or a table's rows.
    """

    role: Role
    axis: int
    transposed_by: str = ""  # This attribute swaps the last two axes.


_LEFT, _RIGHT = Operand(Role.LINEAR, -1, "transA"), Operand(Role.LINEAR, -2, "transB")
_PRODUCT = {0: _LEFT, 1: _RIGHT}
_OUT_IN, _IN_OUT = Operand(Role.LINEAR, -1), Operand(Role.LINEAR, -2)
_FILTER, _TRANSPOSED_FILTER = Operand(Role.CONVOLUTION, 0), Operand(Role.CONVOLUTION, 1)
_TABLE = Operand(Role.EMBEDDING, 0)
_RECURRENT = {1: _OUT_IN, 2: _OUT_IN}
EMBED_AND_NORMALIZE = "com.microsoft.EmbedLayerNormalization"

# Each operator maps to its weights, by input position. Einsum's equation gives its axes.
WEIGHTS: dict[str, dict[int, Operand]] = {
    "MatMul": _PRODUCT,
    "Gemm": _PRODUCT,
    "Conv": {1: _FILTER},
    "ConvTranspose": {1: _TRANSPOSED_FILTER},
    "DeformConv": {1: _FILTER},
    "LSTM": _RECURRENT,
    "GRU": _RECURRENT,
    "RNN": _RECURRENT,
    "Gather": {0: _TABLE},
    "com.microsoft.FusedMatMul": _PRODUCT,
    "com.microsoft.TransposeMatMul": _PRODUCT,
    "com.microsoft.FusedGemm": _PRODUCT,
    "com.microsoft.FusedConv": {1: _FILTER},
    "com.microsoft.ConvTransposeWithDynamicPads": {1: _TRANSPOSED_FILTER},
    "com.microsoft.CausalConvWithState": {1: _FILTER},
    "com.microsoft.VarlenCausalConvWithState": {1: _FILTER},
    "com.microsoft.Attention": {1: _IN_OUT},
    "com.microsoft.AttnLSTM": dict.fromkeys((8, 9, 13), _IN_OUT) | _RECURRENT,
    "com.microsoft.MoE": dict.fromkeys((2, 4, 6), _OUT_IN),
    "com.microsoft.WordConvEmbedding": {1: _FILTER, 3: _TABLE},
    EMBED_AND_NORMALIZE: dict.fromkeys((2, 3, 4), _TABLE),
}
# These operators hold weights too, but ONNX Runtime has no CPU kernel for them.
WITHOUT_CPU_KERNEL = {
    f"com.microsoft.{name}"
    for name in (
        "DecoderAttention",
        "DecoderMaskedSelfAttention",
        "FusedMatMulActivation",
        "GatedRelativePositionBias",
        "GemmFastGelu",
        "GemmFloat8",
        "HyperConnectionLowRankMix",
        "LongformerAttention",
        "Mamba2Verify",
        "NhwcConv",
        "NhwcFusedConv",
        "PackedAttention",
        "RelativePositionBias",
        "RouterGateUpProj",
        "TorchEmbedding",
    )
}
_EINSUM_LABELS = re.compile(r"\.\.\.|[a-zA-Z]")


def operand(node: NodeProto, position: int, rank: int) -> Operand | None:
    """Return how the node reads this input as a weight, with its axis counted from 0, or None."""
    kind = graphs.operator(node)
    weight = _einsum(node, position) if kind == "Einsum" else WEIGHTS.get(kind, {}).get(position)
    if weight is None or rank < (3 if weight.role is Role.CONVOLUTION else 2):
        return None
    role, axis, flag = weight
    if flag and graphs.attribute(node, flag, 0):
        axis = -3 - axis
    # FusedMatMul's transBatchA and transBatchB move the first axis next to the last.
    if flag and axis == -2 and graphs.attribute(node, f"transBatch{flag[-1]}", 0):
        axis = 0
    if role is Role.EMBEDDING and (rank > 2 or graphs.attribute(node, "axis", 0) not in (0, -2)):
        return None
    return Operand(role, axis % rank)


def _einsum(node: NodeProto, position: int) -> Operand | None:
    """Return the last axis that the equation sums against another input, if there is one."""
    equation = graphs.attribute(node, "equation", b"").decode(errors="replace")
    inputs, _, output = equation.partition("->")
    terms = [_EINSUM_LABELS.findall(term) for term in inputs.split(",")]
    own = terms[position] if position < len(terms) else []
    counts = Counter(label for term in terms for label in set(term))
    for at, label in reversed(list(enumerate(own))):
        if label != "..." and label not in output and counts[label] > 1:
            return Operand(Role.LINEAR, at - len(own) if "..." in own[:at] else at)
    return None
