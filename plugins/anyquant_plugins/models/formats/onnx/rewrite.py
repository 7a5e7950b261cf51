"""Rewrites a float model with its quantized weights and activations, and saves it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import anyquant as aq
from anyquant.errors import naming
from anyquant_plugins.models.checkpoint.exporters.exporter import Tensors
from anyquant_plugins.models.formats.onnx import graphs, kernels, save
from anyquant_plugins.models.formats.onnx.activations import (
    Sites,
    fitting_bias,
    keep_unfused,
    round_activations,
)
from anyquant_plugins.models.formats.onnx.load import Model
from anyquant_plugins.models.formats.onnx.products import use_integer_products
from anyquant_plugins.models.formats.onnx.stored import TensorData
from anyquant_plugins.models.formats.onnx.weights import GraphWeight, decode_weights, use_kernels
from anyquant_plugins.models.frameworks.adapter import Activation


def write_quantized(
    model: Model,
    weights: dict[str, GraphWeight],
    tensors: Tensors,
    sites: Sites,
    rounding: Mapping[str, Activation],
    names: graphs.Names,
    path: Path,
) -> list[str]:
    """Edit ``model`` in place and write it. ``tensors`` must hold the values of all ``weights``.

    Return the names of the weights whose scales were enlarged to fit a bias.
    """
    graph = model.skeleton.graph
    round_activations(graph, sites, rounding, names)
    keep_unfused(graph, sites, names)
    decode_weights(graph, weights, names)
    if any(weight.kernel for weight in weights.values()):
        use_kernels(graph, weights, names)
        use_integer_products(model, weights, names)
        if all(opset.domain != kernels.DOMAIN for opset in model.skeleton.opset_import):
            model.skeleton.opset_import.add(domain=kernels.DOMAIN, version=1)
    biases, adjusted = defaultdict(list), []
    for layer in sites.layers:
        if layer.bias and (params := rounding[sites.calibrated_as(layer.input)].params):
            biases[layer.weight].append((model.stored[layer.bias], params.scale))

    def quantized() -> Iterator[tuple[str, TensorData]]:
        for name, value in tensors:
            if not isinstance(value, aq.QuantizedTensor):
                yield name, TensorData.of(value, model.stored[name].data_type)
                continue
            with aq.use_backend("numpy"), naming(name):
                q = given = value.to("numpy")
                for bias, input_scale in biases[name]:
                    q = fitting_bias(q, bias.array(), input_scale)
                if q is not given:
                    adjusted.append(name)
                parts = list(weights[name].stored(q))
            yield from parts

    save.write_model(model, quantized(), path, save.needs_data_file(model))
    return adjusted
