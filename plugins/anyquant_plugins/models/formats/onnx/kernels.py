"""Replaces operators by ONNX Runtime's own quantized ones, where those compute the same layer.

ONNX Runtime fuses DequantizeLinear only into MatMul, Gemm and Conv. For any other operator it
decodes the whole weight on every run.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from onnx import GraphProto, NodeProto, helper

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.schemes import is_byte
from anyquant_plugins.models.formats.onnx.uses import Readers

DOMAIN = "com.microsoft"
_SMALLEST_GROUP = 16
_INPUT_PARTS = (0, 3, 6)  # These inputs of QAttention are its input's codes, scale and zero point.


class Kernel(NamedTuple):
    """A quantized operator. The keys of ``inputs`` and ``weights`` are the float one's inputs."""

    name: str
    inputs: dict[int, int]
    weights: dict[int, tuple[int, int, int]]  # The positions of the codes, scale and zero point.
    attributes: tuple[str, ...]  # The attributes that both operators have.
    fits: Callable[[NodeProto, TensorInfo, aq.Scheme, aq.Scheme | None], bool]


def _fits_attention(
    node: NodeProto, info: TensorInfo, scheme: aq.Scheme, activations: aq.Scheme | None
) -> bool:
    unsigned = activations is not None and is_byte(activations) and activations.element.min == 0
    by_column = scheme.block_shape(info.shape)[0] is None
    has_bias = any(node.input[2:3])
    return unsigned and is_byte(scheme) and by_column and has_bias and info.dtype == "float32"


def _fits_lstm(
    node: NodeProto, info: TensorInfo, scheme: aq.Scheme, activations: aq.Scheme | None
) -> bool:
    rounds = activations is not None and is_byte(activations)
    # The kernel takes one zero point for all the rows.
    by_row = scheme.block == (None,) and not scheme.asymmetric and len(info.shape) == 3
    return rounds and is_byte(scheme) and by_row and info.dtype == "float32"


def _fits_experts(
    node: NodeProto, info: TensorInfo, scheme: aq.Scheme, activations: aq.Scheme | None
) -> bool:
    bits, (*_, rows, width) = scheme.element.bits, info.shape
    # On the CPU, QMoE normalizes the routing weights whatever the attribute says.
    normalizes = graphs.attribute(node, "normalize_routing_weights", 0) == 1
    if not (normalizes and isinstance(scheme.element, aq.Int) and bits in (4, 8)):
        return False
    match scheme.block:
        case (None,):
            zero_points = rows
        case (int(size),) if bits == 4:  # With 8-bit groups, QMoE rounds its activations.
            if size < _SMALLEST_GROUP or size.bit_count() > 1 or width % size:
                return False
            zero_points = width // size
        case _:
            return False
    fills_bytes = width % 2 == 0 and (zero_points % 2 == 0 or not scheme.asymmetric)
    return len(info.shape) == 3 and fills_bytes and scheme.zero_point is None


ATTENTION = Kernel(
    "QAttention",
    {0: 0, 2: 2, 3: 5, 4: 8},
    {1: (1, 4, 7)},
    ("num_heads", "unidirectional", "scale", "mask_filter_value"),
    _fits_attention,
)
LSTM = Kernel(
    "DynamicQuantizeLSTM",
    {at: at for at in (0, 3, 4, 5, 6, 7)},
    {1: (1, 8, 9), 2: (2, 10, 11)},
    (
        *("activations", "activation_alpha", "activation_beta"),
        *("clip", "direction", "hidden_size", "input_forget"),
    ),
    _fits_lstm,
)
EXPERTS = Kernel(
    "QMoE",
    {0: 0, 1: 1, 3: 4, 5: 7},
    {2: (2, 3, 11), 4: (5, 6, 12)},
    (
        *("activation_type", "activation_alpha", "activation_beta", "k"),
        *("normalize_routing_weights", "swiglu_fusion", "swiglu_limit", "use_sparse_mixer"),
    ),
    _fits_experts,
)
# This one is for the weights in ``plan.params``, which have dynamic activations.
PRODUCT = Kernel("MatMulIntegerToFloat", {}, {1: (1, 3, 5)}, (), lambda *_: False)
KERNELS = {f"{DOMAIN}.Attention": ATTENTION, "LSTM": LSTM, f"{DOMAIN}.MoE": EXPERTS}


def choose(graph: GraphProto, plan: Plan) -> Iterator[tuple[str, Kernel]]:
    """Yield each weight whose node is to be replaced, with the kernel.

    A kernel has its own layout, so the node must be the only reader of its weights.
    """
    infos, readers = {info.name: info for info in plan.quantized}, Readers(graph)
    yield from ((name, PRODUCT) for name in plan.params)
    for node in graph.node:
        kernel = KERNELS.get(graphs.operator(node))
        if kernel is None or not _has_counterpart(node, kernel):
            continue
        held = [infos.get(node.input[at]) for at in kernel.weights]
        if len({info and info.scheme for info in held}) == 1 and all(
            info
            and info.scheme
            and len(readers.of(info.name)) == 1
            and kernel.fits(node, info, info.scheme, plan.activations)
            for info in held
        ):
            yield from ((node.input[at], kernel) for at in kernel.weights)


def _has_counterpart(node: NodeProto, kernel: Kernel) -> bool:
    """Return whether the kernel has every input and attribute that the node uses."""
    given = {at for at, name in enumerate(node.input) if name}
    others = (attribute for attribute in node.attribute if attribute.name not in kernel.attributes)
    # A flag that is 0, and qkv_hidden_sizes that are all equal, say what the kernel assumes.
    plain = all(not other.i and not other.f and len(set(other.ints)) < 2 for other in others)
    return plain and kernel.weights.keys() <= given <= {*kernel.inputs, *kernel.weights}


def replace(
    node: NodeProto,
    kernel: Kernel,
    scheme: aq.Scheme,
    parts: Mapping[str, list[str]],
    names: graphs.Names,
) -> list[NodeProto]:
    """Turn the node into the kernel, and return the nodes that must come before it.

    ``parts`` has the names of the codes, scale and any zero point of each quantized input.
    """
    inputs = {new: node.input[old] for old, new in kernel.inputs.items() if old < len(node.input)}
    before = []
    for old, positions in kernel.weights.items():
        inputs.update(zip(positions, parts[node.input[old]], strict=False))
        if kernel is LSTM:  # The runtime folds this Transpose as it loads the model.
            codes = node.input[old]
            before.append(names.node("Transpose", [codes], f"{codes}_transposed", perm=[0, 2, 1]))
            inputs[positions[0]] = before[-1].output[0]
    if kernel is ATTENTION:
        inputs.update(zip(_INPUT_PARTS, parts[node.input[0]], strict=True))
    graphs.remove(node.attribute, lambda attribute: attribute.name not in kernel.attributes)
    if kernel is EXPERTS:
        node.attribute.append(helper.make_attribute("expert_weight_bits", scheme.element.bits))
        if scheme.block and scheme.block[0]:
            node.attribute.append(helper.make_attribute("block_size", scheme.block[0]))
    node.op_type, node.domain = kernel.name, DOMAIN
    node.input[:] = [inputs.get(at, "") for at in range(max(inputs) + 1)]
    return before
