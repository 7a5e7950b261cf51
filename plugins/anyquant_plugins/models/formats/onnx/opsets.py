"""Converts a model to the opset that its quantization needs."""

import math

import onnx
from onnx import ModelProto, helper, version_converter

import anyquant as aq
from anyquant_plugins.models.formats.onnx import graphs
from anyquant_plugins.models.formats.onnx.load import Model

_ASIDE = "anyquant.unconverted"
# ONNX Runtime's optimizer writes these into the standard domain before the opset that defines them.
_RUNTIMES_OWN = {"LayerNormalization": 17, "SimplifiedLayerNormalization": math.inf}


def opset_of(model: ModelProto) -> int:
    own = (entry.version for entry in model.opset_import if entry.domain in graphs.STANDARD_DOMAINS)
    return int(max(own, default=0))


def upgraded(model: Model, opset: int) -> Model:
    """Return a copy of the model with at least this opset, and an IR version that supports it."""
    model = model.copy()
    if all(entry.domain not in graphs.STANDARD_DOMAINS for entry in model.skeleton.opset_import):
        model.skeleton.opset_import.append(helper.make_opsetid("", opset))
    if (present := opset_of(model.skeleton)) < opset:
        try:
            model = Model(_converted(model.skeleton, opset), model.stored)
        except (
            RuntimeError,
            version_converter.ConvertError,
            onnx.shape_inference.InferenceError,
        ) as error:
            raise aq.CheckpointError(
                f"the scheme needs opset {opset}, and onnx cannot convert the model from "
                f"{present}; export it with opset {opset}. The cause: {error}"
            ) from None
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model.skeleton.ir_version = max(model.skeleton.ir_version, needed)
    return model


def _converted(model: ModelProto, opset: int) -> ModelProto:
    present = opset_of(model)
    for node in graphs.all_nodes(model.graph):
        if present < _RUNTIMES_OWN.get(graphs.operator(node), 0):
            node.domain = _ASIDE  # The converter leaves the nodes of other domains as they are.
    model.opset_import.append(helper.make_opsetid(_ASIDE, 1))
    converted = version_converter.convert_version(model, opset)
    graphs.remove(converted.opset_import, lambda entry: entry.domain == _ASIDE)
    for node in graphs.all_nodes(converted.graph):
        if node.domain == _ASIDE:
            node.ClearField("domain")
    # The converter infers shapes and invents dimension names, so the declared shapes are restored.
    for field in ("input", "output", "value_info"):
        converted.graph.ClearField(field)
        getattr(converted.graph, field).extend(getattr(model.graph, field))
    graphs.make_names_unique(converted.graph)
    return converted
