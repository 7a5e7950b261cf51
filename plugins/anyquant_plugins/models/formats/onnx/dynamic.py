"""Gives a text encoder dynamic 8-bit activations by default, where a trial shows that it is safe.

ONNX Runtime's fastest product rounds its whole input with one scale, which each run computes. That
is safe only under these conditions, and any other model keeps its float activations:

- The model takes only tokens, and has no cache. A decoder has outliers that are thousands of times
  its usual values, and its errors build up from token to token. One that was exported without a
  cache looks like an encoder, and is left to the trial.
- It has no convolution. Models of images and speech lose much with one scale, and we have no data
  to try them on.
- No sum can saturate. x86 without VNNI adds neighbouring products in 16 bits, so the weights'
  scales keep the codes of any two neighbours within 128 together.
- The loss on a few sentences is small. An encoder's outliers come with its special tokens and its
  punctuation, so any text shows them.
"""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.data.sample_inputs import SENTENCES
from anyquant_plugins.models.evaluation.loss import MeasuredLoss, Outputs, losses_of
from anyquant_plugins.models.formats.onnx import graphs, reasons
from anyquant_plugins.models.formats.onnx.inputs import TEXT_INPUTS, Inputs
from anyquant_plugins.models.formats.onnx.reader import OnnxCheckpoint
from anyquant_plugins.models.formats.onnx.runnable import OnnxModel
from anyquant_plugins.models.formats.onnx.side_files import TOKENIZER
from anyquant_plugins.models.policy.layers import Role

_LARGEST_CODE = 127  # Two neighbours that add up to this can be rounded to 128 at most.
_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal


def candidate(plan: Plan, checkpoint: OnnxCheckpoint) -> Plan | None:
    """Return the plan with dynamic activations, or None unless the model is worth a trial."""
    outermost = {name for node in checkpoint.model.skeleton.graph.node for name in node.output}
    layers = [info for info in plan.quantized if _is_product(info, checkpoint, outermost)]
    names = set(checkpoint.model.inputs)
    is_encoder = "input_ids" in names and names.issubset(TEXT_INPUTS)
    if not (plan.is_default and layers and is_encoder) or Role.CONVOLUTION in plan.roles.values():
        return None
    can_try = find_spec("onnxruntime") and find_spec("tokenizers")
    if not can_try or TOKENIZER not in Inputs(checkpoint).files:
        return None
    params = {}
    for info in layers:
        if not np.isfinite(weight := checkpoint.model.stored[info.name].array()).all():
            return None  # Quantizing the weight will raise the error that names it.
        params[info.name] = aq.Params(unsaturating_scales(weight))
    # The trial also vouches for the small tables, which the default would otherwise keep.
    tables = {
        info.name: aq.get_scheme("int8-row")
        for info in plan.tensors
        if plan.kept.get(info.name) == Role.EMBEDDING and info.size >= reasons.LARGE
        if reasons.obstacle(info, Role.EMBEDDING, checkpoint.uses[info.name]) is None
    }
    tensors = [replace(info, scheme=tables.get(info.name, info.scheme)) for info in plan.tensors]
    kept = {name: reason for name, reason in plan.kept.items() if name not in tables}
    return replace(plan, tensors=tensors, kept=kept, params=params)


def _is_product(info: TensorInfo, checkpoint: OnnxCheckpoint, outermost: set[str]) -> bool:
    """Return whether the weight is a float32 matrix that MatMul nodes read just as it is."""
    return (
        (info.dtype, len(info.shape)) == ("float32", 2)
        and all(
            use.node
            and graphs.operator(use.node) == "MatMul"
            and use.node.input[1] == info.name
            and use.node.output[0] in outermost
            for use in checkpoint.uses[info.name]
        )
        and checkpoint.roles[info.name] is Role.CONV1D
    )


def unsaturating_scales(weight: NDArray[Any]) -> NDArray[Any]:
    """Return a scale for each column, with which 255 times a pair of codes fits in 16 bits.

    The kernels pair each even row with the next. This keeps half a bit more than 7-bit codes do.
    """
    pairs = np.pad(weight / _LARGEST_CODE, [(0, len(weight) % 2), (0, 0)])
    pairs = pairs.reshape(-1, 2, weight.shape[1])
    largest = np.maximum(np.abs(pairs).max(axis=1), np.abs(pairs.sum(axis=1)))
    scales: NDArray[Any] = np.maximum(largest.max(axis=0, keepdims=True), _SMALLEST_SCALE)
    return scales


def trial_loss(checkpoint: OnnxCheckpoint, trial: Path) -> MeasuredLoss:
    """Return the loss of the model at ``trial`` that is the largest for its measure.

    The squared error counts too, as a classifier that is sure of a few sentences would hide it.
    """
    source, output = OnnxModel(checkpoint), OnnxModel(checkpoint, trial)
    tokens = map(source.inputs.tokenize, [*SENTENCES, " ".join(SENTENCES)])
    feeds = [source.inputs.of_tokens(own, source.context) for own in tokens]
    runs = [Outputs(source.named_outputs(feed), output.named_outputs(feed)) for feed in feeds]
    losses = losses_of(runs)
    for name in [loss.output for loss in losses if "logits" in loss.output]:
        losses += losses_of(Outputs({"": a[name]}, {"": b[name]}) for a, b, _ in runs)
    return max(losses, key=lambda loss: loss.mean / loss.measure.good)
