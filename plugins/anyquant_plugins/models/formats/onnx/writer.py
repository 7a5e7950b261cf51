"""Writes a copy of an ONNX model with quantized weights and, optionally, activations."""

import dataclasses
import glob
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anyquant as aq
from anyquant.errors import naming, some_of
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.calibration.chain import Step
from anyquant_plugins.models.checkpoint.advice import include_flags
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter, Tensors
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.record import record_metadata
from anyquant_plugins.models.evaluation.loss import MeasuredLoss, measure_loss
from anyquant_plugins.models.formats.detection import ONNX_SUFFIX, require
from anyquant_plugins.models.formats.onnx import (
    dynamic,
    forms,
    graphs,
    kernels,
    reasons,
    save,
    side_files,
)
from anyquant_plugins.models.formats.onnx.activations import Sites, find_sites, loadable
from anyquant_plugins.models.formats.onnx.fusion import fuse_between_layers
from anyquant_plugins.models.formats.onnx.load import Model, load_model
from anyquant_plugins.models.formats.onnx.opsets import opset_of, upgraded
from anyquant_plugins.models.formats.onnx.reader import OnnxCheckpoint
from anyquant_plugins.models.formats.onnx.rewrite import write_quantized
from anyquant_plugins.models.formats.onnx.runnable import OnnxModel
from anyquant_plugins.models.formats.onnx.samples import read_data
from anyquant_plugins.models.formats.onnx.schemes import (
    amended,
    check_static,
    is_byte,
    may_saturate,
)
from anyquant_plugins.models.formats.onnx.sessions import observe
from anyquant_plugins.models.formats.onnx.traced.export import write_traced
from anyquant_plugins.models.formats.onnx.weights import GraphWeight, captured, plan_weights
from anyquant_plugins.models.frameworks.adapter import ModelAdapter
from anyquant_plugins.models.policy.layers import Role
from anyquant_plugins.models.policy.scale_rules import DEFAULT_METHOD

_QUANTIZED_OPERATORS = re.compile(
    r"[Qq]uantize|Integer|NBits|Bnb4|^Q(Linear|Gemm|Attention|MoE|Ordered|Embed)"
)


class OnnxExporter(Exporter):
    suffix = ONNX_SUFFIX
    smaller_flags = "--scheme int4-g32"
    default_activations = "int8-asym"

    def check(self, scheme: aq.Scheme, activations: aq.Scheme | None, output: Path) -> None:
        forms.check_scheme(scheme)
        if activations is not None:
            check_static(scheme, activations)

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        return reasons.obstacle(info, role, _checkpoint(plan).uses[info.name])

    def default_obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        uses = _checkpoint(plan).uses[info.name]
        is_head = role is not Role.EMBEDDING and reasons.is_in_head(info, uses)
        return str(Role.HEAD) if is_head else None

    def amend(self, plan: Plan) -> Plan:
        checkpoint = _checkpoint(plan)
        if operator := _quantized_operator(checkpoint.model):
            raise aq.CheckpointError(
                f"{checkpoint.source.name} is already quantized: it has {operator} nodes; "
                "use the original model"
            )
        plan = _with_dynamic_activations(plan)
        kept = {
            name: reasons.explained(reason, checkpoint.tensors[name], checkpoint.uses[name])
            for name, reason in plan.kept.items()
        }
        return amended(dataclasses.replace(plan, kept=kept), checkpoint.uses)

    def review(self, plan: Plan) -> list[str]:
        source = _checkpoint(plan).model
        model, weights, _ = _prepared(plan)
        notices = []
        if (old := opset_of(source.skeleton)) < (new := opset_of(model.skeleton)):
            notices.append(f"The opset is raised from {old} to {new}, which the scheme needs.")
        if inputs := [value.name for value in source.skeleton.graph.input if value.name in weights]:
            notices.append(f"{some_of(inputs)}: quantized, so no longer among the graph's inputs.")
        tables = [name for name in weights if plan.roles[name] is Role.EMBEDDING]
        if whole := [name for name in tables if not weights[name].gathers_codes]:
            notices.append(f"{some_of(whole)}: decoded whole on every run; int8-row avoids this.")
        if outer := captured(model.skeleton.graph, weights):
            notices.append(f"{some_of(outer)}: read by a subgraph, so decoded whole on every run.")
        notices += _decoded_on_each_run(_checkpoint(plan), weights)
        notices += reasons.outside_initializers(source.skeleton.graph)
        return notices + _review_static(plan, model, weights)

    def earlier_files(self, path: Path) -> list[Path]:
        if not any(path.parent.glob(f"{glob.escape(path.name)}*{save.DATA_SUFFIX}")):
            return []
        earlier = load_model(path)
        if _quantized_operator(earlier) is None:
            return []
        return [file for file in earlier.data_files if save.is_data_file_of(path, file)]

    def write(self, plan: Plan, tensors: Tensors, path: Path, as_file: bool) -> list[str]:
        model, weights, names = _prepared(plan)
        sites, rounding = Sites(), {}
        if plan.samples is not None and plan.activations is not None:
            sites = _static_sites(model, weights, plan.activations)
            feeds = read_data(plan.samples, _checkpoint(plan)).observed
            activations = loadable(plan.activations, model, sites)
            schemes = {
                name: aq.get_scheme(activations, scale_dtype=dtype)
                for name, dtype in sites.dtypes.items()
                if name not in sites.same_params
            }
            observer = Step(plan.samples.observer, dict(plan.samples.options))
            rounding = observe(model, schemes, feeds, observer, path.parent)
        for key, blank in record_metadata(plan).items():
            properties = model.skeleton.metadata_props
            stale = (entry for entry in properties if entry.key == key)
            (next(stale, None) or properties.add(key=key)).value = blank
        return write_quantized(model, weights, tensors, sites, rounding, names, path)

    def written_loss(self, plan: Plan, path: Path) -> MeasuredLoss | str:
        assert plan.samples is not None
        checkpoint, is_pipe = _checkpoint(plan), plan.samples.file.is_fifo()
        if is_pipe or not (aside := read_data(plan.samples, checkpoint).aside):
            return "no sample is kept aside from an .npz file, a pipe or fewer than four samples"
        try:
            return measure_loss(OnnxModel(checkpoint), OnnxModel(checkpoint, path), aside)
        except aq.NonFiniteError as error:
            return str(error)

    def files_beside(self, plan: Plan, output: Path) -> tuple[dict[str, Path], list[str]]:
        return side_files.carried(plan.checkpoint.source.path, output)

    def write_traced(self, model: ModelAdapter, example: Any, path: Path) -> list[str]:
        require("onnxruntime", "exporting a model to ONNX")
        return write_traced(model, example, path)


def _with_dynamic_activations(plan: Plan) -> Plan:
    """Return the plan with dynamic activations if they pass a trial, and a notice either way."""
    checkpoint = _checkpoint(plan)
    if (fast := dynamic.candidate(plan, checkpoint)) is None:
        return plan

    def tensors() -> Tensors:
        for info in fast.quantized:
            params = fast.params.get(info.name)
            how: dict[str, Any] = {"params": params} if params else {"method": DEFAULT_METHOD}
            assert info.scheme is not None
            yield info.name, aq.quantize(model.stored[info.name].array(), info.scheme, **how)

    model, weights, names = _prepared(fast)
    try:
        with TemporaryDirectory() as folder:
            path = Path(folder, "trial.onnx")
            write_quantized(model, weights, tensors(), Sites(), {}, names, path)
            loss = dynamic.trial_loss(checkpoint, path)
    except aq.AnyquantError as error:
        plan.notices.append(f"The activations stay in float, as their trial failed: {error}")
        return plan
    figure = f"{loss.mean:.2g} ({loss.measure.name}) on a few sentences"
    if loss.mean > loss.measure.good:
        plan.notices.append(f"The activations stay in float, as 8-bit ones would lose {figure}.")
        return plan
    flags = " ".join(["--scheme int8-row", *include_flags(plan)])
    notice = (
        f"{len(fast.params)} layers round their inputs to 8 bits on each run, which loses "
        f"{figure}. For a slower model that loses less, use {flags}."
    )
    return dataclasses.replace(fast, notices=[*plan.notices, notice])


def _static_sites(model: Model, weights: dict[str, GraphWeight], activations: aq.Scheme) -> Sites:
    sites = find_sites(model, weights)
    if is_byte(activations):
        fuse_between_layers(model.skeleton.graph, sites, weights)
    return sites


def _checkpoint(plan: Plan) -> OnnxCheckpoint:
    if not isinstance(plan.checkpoint, OnnxCheckpoint):
        raise aq.CheckpointError(
            f"{plan.checkpoint.source.name} holds weights but no ONNX graph; "
            "export the model to ONNX first, and name the .onnx file"
        )
    return plan.checkpoint


def _quantized_operator(model: Model) -> str | None:
    operators = (node.op_type for node in graphs.all_nodes(model.skeleton.graph))
    return next(filter(_QUANTIZED_OPERATORS.search, operators), None)


def _prepared(plan: Plan) -> tuple[Model, dict[str, GraphWeight], graphs.Names]:
    """Return a copy of the model at the needed opset, its weights, and a name generator."""
    checkpoint = _checkpoint(plan)
    names = graphs.Names(checkpoint.model.skeleton.graph)
    weights = plan_weights(plan, checkpoint.model.skeleton.graph, names)
    needs = [forms.opset_for(w.scheme, w.form, w.info.dtype) for w in weights.values()]
    if plan.activations is not None:
        needs.append(forms.opset_for(plan.activations, forms.Form((), {}), "float32"))
    with naming(checkpoint.source.name):
        model = upgraded(checkpoint.model, max(needs, default=forms.FIRST_OPSET))
    if plan.params:  # Shrinking the graph makes up for the bytes that the tables' scales add.
        graphs.drop_repeated_names(model.skeleton.graph)
        graphs.share_constants(model.skeleton.graph, names)
    return model, weights, names


def _decoded_on_each_run(checkpoint: OnnxCheckpoint, weights: dict[str, GraphWeight]) -> list[str]:
    """Return a notice about the operators that have a faster, quantized kernel in other cases."""
    slow = {
        name: use
        for name, weight in weights.items()
        for use in checkpoint.uses[name]
        if use.node and graphs.operator(use.node) in kernels.KERNELS and not weight.kernel
    }
    if not slow:
        return []
    return [
        f"{some_of(slow)}: decoded on every run, because no quantized "
        f"{reasons.readers_of(slow.values())} kernel of ONNX Runtime fits the scheme and the node."
    ]


def _review_static(plan: Plan, model: Model, weights: dict[str, GraphWeight]) -> list[str]:
    """Raise if the activations cannot be calibrated, and return notices about them."""
    if plan.samples is None or plan.activations is None:
        return []
    require("onnxruntime", "calibrating an ONNX model")
    if not plan.samples.file.is_fifo():  # A pipe can be read only once.
        read_data(plan.samples, _checkpoint(plan))  # This checks the data before any work is done.
    sites, source = _static_sites(model, weights, plan.activations), plan.checkpoint.source.name
    operators = reasons.readers_of(use for _, use in sites.unfused)
    unfused = f"this use of {operators} has no integer kernel"
    if not sites.layers and all(weight.kernel is not kernels.LSTM for weight in weights.values()):
        cause = unfused if sites.unfused else "layers inside If, Loop and Scan cannot be"
        raise aq.CalibrationError(
            f"{source} has no layer whose input can be observed, as {cause}; drop --calibration"
        )
    if plan.activations.element.bits > 8 and "float16" in sites.dtypes.values():
        raise aq.SchemeError(
            f"{source} computes in float16, which cannot represent all the levels of "
            f"{plan.activations}; use 8-bit activations"
        )
    notices = []
    if sites.nested:
        notices.append(f"{some_of(sites.nested)}: inside a subgraph, so the inputs stay in float.")
    if sites.unfused:
        notices.append(f"{some_of(dict(sites.unfused))}: {unfused}, so the inputs stay in float.")
    if loadable(plan.activations, model, sites) != plan.activations:
        notices.append(
            "The activations are stored as uint8, with the same levels, because ONNX Runtime "
            "cannot load this graph with int8 ones."
        )
    if may_saturate(plan):
        notices.append(
            "On x86 without VNNI, ONNX Runtime's sums over signed weights can saturate; "
            "with int8-asym activations they cannot."
        )
    return notices
