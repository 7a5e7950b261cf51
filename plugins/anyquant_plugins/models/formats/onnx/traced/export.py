"""The steps from a quantized model in memory to an ONNX file."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.errors import naming, some_of
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.load import Model, load_model
from anyquant_plugins.models.formats.onnx.rewrite import write_quantized
from anyquant_plugins.models.formats.onnx.schemes import check_static, is_byte
from anyquant_plugins.models.formats.onnx.sessions import open_session, running
from anyquant_plugins.models.formats.onnx.traced.batch_norm import fold_batch_norms
from anyquant_plugins.models.formats.onnx.traced.dynamic import check_dynamic
from anyquant_plugins.models.formats.onnx.traced.inputs import calibrate_results, place_marks
from anyquant_plugins.models.formats.onnx.traced.layouts import (
    lay_out_weights,
    restore_global_pools,
)
from anyquant_plugins.models.formats.onnx.traced.marks import find_marks
from anyquant_plugins.models.formats.onnx.traced.storable import (
    storable_activation,
    storable_weight,
    unsigned_weight,
)
from anyquant_plugins.models.formats.onnx.weights import plan_weight
from anyquant_plugins.models.frameworks.adapter import ModelAdapter, Quantization, Tied, Trace
from anyquant_plugins.models.policy.layers import Role

_TOLERANCE = 0.01  # This is far above float rounding, and far below a wrong operator's effect.


def write_traced(adapter: ModelAdapter, example: Any, path: Path) -> list[str]:
    """Write the model's graph to ``path``, and return notices for the user."""
    quantization = adapter.quantization()
    with aq.use_backend("numpy"):
        matrices = _storable(quantization)
    # The files beside the output move with it, so this folder is removed before that.
    with TemporaryDirectory(dir=path.parent) as folder:
        source = Path(folder, "traced.onnx")
        trace = adapter.trace(example, source)
        if not trace.weights:
            raise aq.CheckpointError("the model runs no quantized layer on the example")
        _check_recorded(source, trace)
        with aq.use_backend("numpy"):
            notices = _rewrite(load_model(source), adapter, quantization, matrices, trace, path)
    _run_example(path, trace)
    return notices


def _storable(quantization: Quantization) -> dict[Tied, aq.QuantizedTensor]:
    """Return the weights as they are stored. Raise if ONNX cannot hold a layer's schemes."""
    matrices = {}
    for tied, q in quantization.weights.items():
        with naming(tied[0]):
            matrices[tied] = storable_weight(q)
            inputs = (quantization.activations.get((layer, "input")) for layer in tied)
            for activation in filter(None, inputs):
                if not activation.scheme.per_tensor or activation.params is None:
                    check_dynamic(activation.scheme)
                else:
                    check_static(matrices[tied].scheme, storable_activation(activation).scheme)
                # On x86 without VNNI, sums of products of bytes saturate if the weight is signed.
                if is_byte(q.scheme) and is_byte(activation.scheme):
                    matrices[tied] = unsigned_weight(matrices[tied])
    return matrices


def _rewrite(
    model: Model,
    adapter: ModelAdapter,
    quantization: Quantization,
    stored: dict[Tied, aq.QuantizedTensor],
    trace: Trace,
    path: Path,
) -> list[str]:
    graph, layers = model.skeleton.graph, adapter.layers()
    names = graphs.Names(graph)
    matrices = {name: stored[tied] for name, tied in trace.weights.items()}
    kinds = {name: {layers[layer].kind for layer in tied} for name, tied in trace.weights.items()}
    channel_axes = {
        layer: min(1 - len(model.stored[name].shape), -1)
        for name, tied in trace.weights.items()
        for layer in tied
    }
    notices = fold_batch_norms(model, matrices, names)
    inputs_first = {name for name in matrices if "conv1d" in kinds[name]}
    tensors = lay_out_weights(model, matrices, inputs_first, names)
    restore_global_pools(model)
    graphs.prune(graph)
    weights = {
        name: plan_weight(
            TensorInfo(name, q.shape, "float32", q.scheme),
            Role.EMBEDDING if "embedding" in kinds[name] else Role.LINEAR,
            None,
            names,
        )
        for name, q in tensors.items()
    }
    marks = find_marks(graph, trace, quantization, tensors)
    sites, own = place_marks(model, marks, tensors, weights, channel_axes, names)
    rounding, doubts = calibrate_results(model, sites, own, dict(trace.feed), path.parent)
    notices += doubts + _fixed_batch(model)
    write_quantized(model, weights, iter(tensors.items()), sites, rounding, names, path)
    return notices


def _fixed_batch(model: Model) -> list[str]:
    inputs = model.skeleton.graph.input
    first = {value.name: value.type.tensor_type.shape.dim[:1] for value in inputs}
    if not (fixed := [name for name, axes in first.items() if axes and axes[0].dim_value]):
        return []
    return [f"{some_of(fixed)}: the model's code fixes the first axis at the example's size."]


def _run_example(path: Path, trace: Trace, fuses: bool = True) -> list[NDArray[Any]]:
    with running("run the model's graph", aq.CheckpointError):
        return list(open_session(path, fuses).run(list(trace.outputs), dict(trace.feed)))


def _check_recorded(path: Path, trace: Trace) -> None:
    """Raise unless the float graph at ``path`` computes what the model does."""
    results = _run_example(path, trace, fuses=False)
    for (name, expected), actual in zip(trace.outputs.items(), results, strict=True):
        # Near a tie, float rounding alone can change an index or a count.
        if expected.dtype.kind == "f" and not _is_close(actual, expected):
            raise aq.CheckpointError(
                f"the recorded graph and the model differ in {name}, on the example; the model may "
                "be random, keep a state, or use an operator that is translated wrongly"
            )


def _is_close(actual: NDArray[Any], expected: NDArray[Any]) -> bool:
    if actual.shape != expected.shape:
        return False
    finite = np.isfinite(expected)
    actual, expected = (array[finite].astype(np.float64) for array in (actual, expected))
    return bool(np.linalg.norm(actual - expected) <= _TOLERANCE * np.linalg.norm(expected))
