"""Converts a model to the opset that its quantization needs."""

import onnx
from onnx import ModelProto, helper, version_converter

import anyquant as aq
from anyquant_plugins.files.onnx import graphs
from anyquant_plugins.files.onnx.loading import Model


def opset_of(model: ModelProto) -> int:
    own = (each.version for each in model.opset_import if each.domain in graphs.STANDARD_DOMAINS)
    return int(max(own, default=0))


def upgraded(model: Model, opset: int) -> Model:
    """Return a copy of the model with at least this opset, and an IR version that supports it."""
    model = model.copy()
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
    converted = version_converter.convert_version(model, opset)
    # The converter infers shapes and invents dimension names, so the declared shapes are restored.
    for field in ("input", "output", "value_info"):
        converted.graph.ClearField(field)
        getattr(converted.graph, field).extend(getattr(model.graph, field))
    graphs.make_names_unique(converted.graph)
    return converted
