"""Chooses the activations to quantize, and adds QuantizeLinear/DequantizeLinear pairs for them."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant_plugins.models.formats.onnx import forms, graphs, kernels
from anyquant_plugins.models.formats.onnx.load import Model, inline
from anyquant_plugins.models.formats.onnx.opsets import opset_of
from anyquant_plugins.models.formats.onnx.schemes import as_unsigned
from anyquant_plugins.models.formats.onnx.uses import Readers, Use
from anyquant_plugins.models.formats.onnx.weights import GraphWeight
from anyquant_plugins.models.frameworks.adapter import Activation
from anyquant_plugins.models.policy.layers import Role

_LARGEST_BIAS = 2.0**30  # This is half of int32's range, which leaves room for the products.
_FUSED = ("MatMul", "Gemm", "Conv", "ConvTranspose")
# ONNX Runtime repeats a QuantizeLinear/DequantizeLinear pair after each of these operators.
_COPIED_ACROSS = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
_OPTIMIZED_AWAY = ("Identity", "Dropout", "Cast")
_TYPED_COPIES_OPSET = 21


class LayerValues(NamedTuple):
    weight: str
    input: str
    result: str  # The node's own output, before any Relu or Clip.
    bias: str | None


@dataclass
class Sites:
    """The activations to quantize, which are the keys of ``dtypes``.

    Only ``layers`` read the quantized value, so a residual connection keeps its precision. A value
    in ``outputs`` is quantized for every node that reads it. A value in ``same_params`` is not
    calibrated, and takes the scale and zero point of the value that it maps to.
    """

    layers: list[LayerValues] = field(default_factory=list)
    outputs: set[str] = field(default_factory=set)
    dtypes: dict[str, str] = field(default_factory=dict)
    same_params: dict[str, str] = field(default_factory=dict)
    nested: list[str] = field(default_factory=list)  # The weights of layers inside subgraphs.
    unfused: list[tuple[str, Use]] = field(default_factory=list)  # These have no integer kernel.

    def round_for_all(self, name: str, dtype: str) -> None:
        self.outputs.add(name)
        self.dtypes[name] = dtype

    def calibrated_as(self, name: str) -> str:
        """Return the value whose scale and zero point this one has."""
        while name in self.same_params:
            name = self.same_params[name]
        return name


def find_sites(
    model: Model, weights: dict[str, GraphWeight], results: Container[str] | None = None
) -> Sites:
    """Return the sites of every layer, or of only the layers that compute these ``results``."""
    graph = model.skeleton.graph
    readers, sites = Readers(graph), Sites()
    outermost = {name for node in graph.node for name in node.output}
    for name, weight in weights.items():
        for use in readers.uses(name, weight.info.shape):
            if (node := use.node) is None or use.role is Role.EMBEDDING:
                continue
            if results is not None and node.output[0] not in results:
                continue
            if weight.kernel is kernels.LSTM:  # It rounds its inputs itself, on each run.
                continue
            if weight.kernel is kernels.ATTENTION:
                sites.layers.append(LayerValues(name, node.input[0], node.output[0], None))
                sites.dtypes[node.input[0]] = weight.info.dtype
                continue
            if not has_integer_kernel(node, use, weight.info.shape):
                sites.unfused.append((name, use))
                continue
            if node.output[0] not in outermost:
                sites.nested.append(name)
                continue
            bias = _bias(node, readers, model)
            sites.layers.append(LayerValues(name, node.input[0], node.output[0], bias))
            sites.dtypes[node.input[0]] = weight.info.dtype
            # ONNX Runtime's integer Conv and Gemm need a quantized output, but its MatMul does not.
            if node.op_type != "MatMul" and (output := fused_output(node, readers)):
                sites.round_for_all(output, weight.info.dtype)
    return sites


def has_integer_kernel(node: NodeProto, use: Use, shape: Shape) -> bool:
    """Return whether ONNX Runtime makes an integer kernel of the node, given a quantized input."""
    kind = graphs.operator(node)
    is_matrix = kind in ("MatMul", "Gemm") and len(shape) == 2
    return use.position == 1 and use.whole and (is_matrix or (kind == "Conv" and not use.channels))


def fused_output(node: NodeProto, readers: Readers) -> str | None:
    """Return the value to quantize after the node and any Relu or Clip, if there is one."""
    name = node.output[0]
    match readers.of(name):
        case [(after, 0)] if (
            graphs.operator(after) in ("Relu", "Clip") and name not in readers.outputs
        ):
            name = after.output[0]
    return None if name in readers.outputs else str(name)


def _bias(node: NodeProto, readers: Readers, model: Model) -> str | None:
    names = list(node.input[2:])
    for after, position in readers.of(node.output[0]) if node.op_type == "MatMul" else ():
        if graphs.operator(after) == "Add":  # The runtime fuses MatMul and Add into a Gemm.
            names.append(after.input[1 - position])
    return next((name for name in names if name in model.stored), None)


def loadable(scheme: aq.Scheme, model: Model, sites: Sites) -> aq.Scheme:
    """Return the activations' scheme, as uint8 if ONNX Runtime would fail to load it as int8.

    From opset 21, the runtime types its copies of a pair as int8, and then makes them uint8.
    """
    rounded = set(sites.outputs) if opset_of(model.skeleton) >= _TYPED_COPIES_OPSET else set()
    for node in model.skeleton.graph.node:
        kind = None if rounded.isdisjoint(node.input) else graphs.operator(node)
        if kind in _COPIED_ACROSS:
            return as_unsigned(scheme)
        if kind in _OPTIMIZED_AWAY:
            rounded.update(node.output)
    return scheme


def keep_unfused(graph: GraphProto, sites: Sites, names: graphs.Names) -> None:
    """Put a Sum, which only copies, between each unfused weight and the node that reads it.

    If a neighbour's rounding reaches that node, ONNX Runtime would otherwise make it an integer
    kernel that cannot take the weight's scales.
    """
    positions = defaultdict(set)
    for _, use in sites.unfused:
        if use.node and graphs.operator(use.node) in _FUSED:
            positions[use.node.output[0]].add(use.position)
    added = defaultdict(list)
    for at, node in enumerate(graph.node):
        for index in sorted(index for name in node.output for index in positions.get(name, ())):
            added[at].append(names.node("Sum", [node.input[index]], f"{node.input[index]}_float"))
            node.input[index] = added[at][-1].output[0]
    graphs.insert(graph, added)


def round_activations(
    graph: GraphProto, sites: Sites, rounding: Mapping[str, Activation], names: graphs.Names
) -> None:
    """Insert a QuantizeLinear/DequantizeLinear pair for each site, and connect its readers."""
    after = {name: at + 1 for at, node in enumerate(graph.node) for name in node.output}
    added: dict[int, list[NodeProto]] = {}
    rounded = {}
    for name, dtype in sites.dtypes.items():
        parts = [names.fresh(f"{name}_{part}") for part in ("scale", "zero_point")]
        own = rounding[sites.calibrated_as(name)]
        assert own.params is not None
        stored = forms.stored_params(own.params, own.scheme, (), dtype)
        graph.initializer.extend(map(inline, parts, stored))
        encode = names.node("QuantizeLinear", [name, *parts], f"{name}_quantized")
        decode = names.node("DequantizeLinear", [*encode.output, *parts], f"{name}_dequantized")
        added.setdefault(after.get(name, 0), []).extend([encode, decode])
        rounded[name] = decode.output[0]
    results = {layer.result for layer in sites.layers}
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in sites.outputs or (index == 0 and not results.isdisjoint(node.output)):
                node.input[index] = rounded[name]
    graphs.insert(graph, added)


def fitting_bias(
    q: aq.QuantizedTensor, bias: NDArray[Any], input_scale: NDArray[Any]
) -> aq.QuantizedTensor:
    """Return ``q``, requantized with larger scales where the bias would otherwise overflow.

    Runtimes hold a bias as int32 whose scale is the input's scale times the weight's, so a channel
    of tiny weights can overflow it.
    """
    scale = q.scale
    assert scale is not None
    least = np.abs(bias.astype(np.float32)) / _LARGEST_BIAS / input_scale
    least = least.reshape(scale.shape) if least.size == scale.size else least.max(initial=0)
    if (np.abs(scale) >= least).all():
        return q
    raised = np.copysign(np.maximum(np.abs(scale), least), scale)
    params = aq.Params(raised, q.zero_point if q.scheme.asymmetric else None)
    return aq.quantize(q.dequantize(), q.scheme, params=params)
