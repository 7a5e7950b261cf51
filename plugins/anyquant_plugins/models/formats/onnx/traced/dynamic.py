"""Writes the rounding of a layer's input with a scale per row, which each run computes."""

import numpy as np
from onnx import NodeProto, TensorProto

import anyquant as aq
from anyquant.definition.scales import divisors
from anyquant.formats.floating import FP32
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.load import Model
from anyquant_plugins.models.formats.onnx.schemes import is_byte
from anyquant_plugins.models.formats.onnx.traced.layouts import separate_biases
from anyquant_plugins.models.formats.onnx.traced.marks import Mark
from anyquant_plugins.models.frameworks.adapter import Activation

LEVELS = Activation(aq.get_scheme("int8"), aq.Params(1.0))
"""The static rounding of an input that is already divided by its scales."""

_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal


def check_dynamic(scheme: aq.Scheme) -> None:
    element = scheme.element
    plain = scheme.scale_dtype == FP32 and not scheme.has_offset and scheme.zero_point is None
    if not (plain and isinstance(element, aq.Int) and scheme.block == (None,)):
        raise aq.SchemeError(
            f"ONNX Runtime cannot run {scheme} activations: dynamic ones are integers with a scale "
            "per row, such as int8-row"
        )


def has_integer_product(mark: Mark, tensors: dict[str, aq.QuantizedTensor]) -> bool:
    """Return whether the layer can multiply codes, and apply its input's scales afterwards."""
    product, scheme = mark.product, mark.activation.scheme
    if product is None or product.op_type == "Conv" or not is_byte(scheme) or scheme.asymmetric:
        return False
    defaults = {"transA": 0, "beta": 1}
    weight = tensors.get(product.input[1])
    return (
        all(graphs.attribute(product, name, usual) == usual for name, usual in defaults.items())
        and weight is not None
        and is_byte(weight.scheme)
        and not any(size and size > 1 for size in weight.scheme.block or ())
    )


def scale_around(model: Model, mark: Mark, names: graphs.Names) -> None:
    """Divide the product's input by its scales, and multiply the result by them."""
    product, graph = mark.product, model.skeleton.graph
    assert product is not None
    separate_biases(graph, [product], names)
    before, after = _Nodes(model, names, mark.layer), _Nodes(model, names, mark.layer)
    scale = _symmetric_scale(before, product.input[0], mark.activation.scheme, -1)
    product.input[0] = before.add("Div", product.input[0], scale)
    result, product.output[0] = product.output[0], names.fresh(f"{mark.layer}_unscaled")
    after.add("Mul", product.output[0], scale)
    after.nodes[-1].output[0] = result
    position = graphs.position_of(graph, product)
    graphs.insert(graph, {position: before.nodes, position + 1: after.nodes})


def round_in_float(model: Model, mark: Mark, axis: int, names: graphs.Names) -> None:
    """Make the mark round its input, with scales over ``axis``, in float operators."""
    nodes, scheme, x = _Nodes(model, names, mark.layer), mark.activation.scheme, mark.node.input[0]
    add, element = nodes.add, scheme.element
    if scheme.asymmetric:
        low = add("Min", nodes.reduce("ReduceMin", x, axis), 0)
        high = add("Max", nodes.reduce("ReduceMax", x, axis), 0)
        step = add("Div", add("Sub", high, low), element.max - element.min)
        scale = add("Max", step, _SMALLEST_SCALE)
        lowest = add("Round", add("Div", low, scale))
        highest = add("Add", lowest, element.max - element.min)
        levels = add("Min", add("Max", add("Round", add("Div", x, scale)), lowest), highest)
    else:
        scale = _symmetric_scale(nodes, x, scheme, axis)
        levels = add("Round", add("Div", x, scale))
    mark.node.input[0] = add("Mul", levels, scale)
    graph = model.skeleton.graph
    graphs.insert(graph, {graphs.position_of(graph, mark.node): nodes.nodes})


class _Nodes:
    """Collects new nodes, whose inputs are the names of values, or numbers."""

    def __init__(self, model: Model, names: graphs.Names, layer: str) -> None:
        self.nodes: list[NodeProto] = []
        self._model, self._names, self._layer = model, names, layer

    def add(self, kind: str, *inputs: str | float | np.float32) -> str:
        given = [x if isinstance(x, str) else self._model.store(self._fresh(), x) for x in inputs]
        self.nodes.append(self._names.node(kind, given, f"{self._layer}_{kind.lower()}"))
        return str(self.nodes[-1].output[0])

    def reduce(self, kind: str, x: str, axis: int) -> str:
        return self.add(kind, x, self._model.store(self._fresh(), [axis], TensorProto.INT64))

    def _fresh(self) -> str:
        return self._names.fresh(f"{self._layer}_constant")


def _symmetric_scale(nodes: _Nodes, x: str, scheme: aq.Scheme, axis: int) -> str:
    largest = nodes.reduce("ReduceMax", nodes.add("Abs", x), axis)
    return nodes.add("Max", nodes.add("Div", largest, divisors(scheme)[1]), _SMALLEST_SCALE)
