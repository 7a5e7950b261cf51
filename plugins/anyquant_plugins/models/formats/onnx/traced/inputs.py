"""Turns a traced model's marks into the sites to round, and calibrates those that it lacks."""

import statistics
from collections.abc import Mapping
from pathlib import Path

import anyquant as aq
from anyquant_plugins.models.calibration.chain import Step
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.activations import Sites, find_sites
from anyquant_plugins.models.formats.onnx.fusion import fuse_between_layers
from anyquant_plugins.models.formats.onnx.load import Model
from anyquant_plugins.models.formats.onnx.schemes import is_byte
from anyquant_plugins.models.formats.onnx.sessions import Feed, observe
from anyquant_plugins.models.formats.onnx.traced import dynamic
from anyquant_plugins.models.formats.onnx.traced.layouts import separate_biases
from anyquant_plugins.models.formats.onnx.traced.marks import Mark
from anyquant_plugins.models.formats.onnx.traced.storable import storable_activation
from anyquant_plugins.models.formats.onnx.weights import GraphWeight
from anyquant_plugins.models.frameworks.adapter import Activation

Activations = dict[str, Activation]

_DTYPE = "float32"
_RESULTS = aq.get_scheme("uint8")
_NARROW_EXAMPLE = 0.5


def place_marks(
    model: Model,
    marks: list[Mark],
    tensors: dict[str, aq.QuantizedTensor],
    weights: dict[str, GraphWeight],
    channel_axes: Mapping[str, int],
    names: graphs.Names,
) -> tuple[Sites, Activations]:
    """Return the sites, and the model's own rounding of those that are its layers' inputs."""
    graph, own = model.skeleton.graph, Activations()
    products, elsewhere = [], []
    for mark in marks:
        activation, product = mark.activation, mark.product
        if activation.params is None:
            if not dynamic.has_integer_product(mark, tensors):
                dynamic.round_in_float(model, mark, channel_axes[mark.layer], names)
                continue
            dynamic.scale_around(model, mark, names)
            activation = dynamic.LEVELS
        activation = storable_activation(activation)
        if product is None:
            own[mark.node.output[0]] = activation
            elsewhere.append(mark.node.output[0])
            continue
        # Layers that read one value share its codes, unless their scales differ.
        if _same(own.get(mark.node.input[0], activation), activation):
            graphs.reconnect(graph, {mark.node.output[0]: mark.node.input[0]})
        own[product.input[0]] = activation
        products.append(product)
    separate_biases(graph, products, names)
    results = {node.output[0] for node in products}
    graphs.prune(graph)
    sites = _sites(model, weights, results, own)
    for name in elsewhere:
        sites.round_for_all(name, _DTYPE)
    return sites, own


def _same(first: Activation, second: Activation) -> bool:
    params = (activation.params for activation in (first, second))
    levels = {(float(own.scale), own.zero_point) for own in params if own}
    return first.scheme == second.scheme and len(levels) == 1


def _sites(
    model: Model, weights: dict[str, GraphWeight], products: set[str], own: Activations
) -> Sites:
    """Return the layers' inputs, and only those results whose rounding gives an integer kernel."""
    layers = find_sites(model, weights, products).layers
    convolutions = {n.output[0] for n in model.skeleton.graph.node if n.op_type == "Conv"}
    integer = {
        layer.result
        for layer in layers
        if is_byte(own[layer.input].scheme) and is_byte(weights[layer.weight].scheme)
    }
    sites = find_sites(model, weights, integer & convolutions)
    sites.layers = [layer for layer in layers if layer.result in integer]
    sites.dtypes |= {layer.input: _DTYPE for layer in layers}
    fuse_between_layers(model.skeleton.graph, sites, weights)
    sites.layers, sites.unfused = layers, find_sites(model, weights).unfused
    sites.same_params = {name: as_ for name, as_ in sites.same_params.items() if name not in own}
    return sites


def calibrate_results(
    model: Model, sites: Sites, own: Activations, feed: Feed, scratch: Path
) -> tuple[Activations, list[str]]:
    """Return the rounding of every site, and a notice if the example seems unlike real data."""
    lacking = [name for name in sites.dtypes if name not in own and name not in sites.same_params]
    if not lacking:
        return own, []
    schemes = dict.fromkeys(lacking, _RESULTS) | {name: known.scheme for name, known in own.items()}
    observed = observe(model, schemes, [feed], Step("minmax", {}), scratch)
    ratio = statistics.median(_scale(observed[name]) / _scale(known) for name, known in own.items())
    if ratio >= _NARROW_EXAMPLE:
        return observed | own, []
    return observed | own, [
        f"The example's activations span about {ratio:.0%} of the ranges that the model was "
        "calibrated for, so the graph may clip real data; give a batch of typical inputs."
    ]


def _scale(activation: Activation) -> float:
    assert activation.params is not None
    return float(activation.params.scale)
