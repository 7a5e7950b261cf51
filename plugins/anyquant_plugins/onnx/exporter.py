"""Writing an ONNX model again, with quantized weights and maybe activations."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import anyquant as aq
from anyquant.extend import Exporter, Plan, Role, TensorInfo, Tensors, naming
from anyquant_plugins.onnx import SUFFIX, forms, graphs, require, writing
from anyquant_plugins.onnx.activations import Sites, find_sites, fitting_bias, round_activations
from anyquant_plugins.onnx.loading import Model
from anyquant_plugins.onnx.opsets import opset_of, upgraded
from anyquant_plugins.onnx.reader import OnnxCheckpoint
from anyquant_plugins.onnx.samples import Feeds
from anyquant_plugins.onnx.stored import Stored
from anyquant_plugins.onnx.uses import conflict
from anyquant_plugins.onnx.weights import Weight, decode_weights, plan_weights

_QUANTIZED_OPERATORS = re.compile(
    r"[Qq]uantize|Integer|NBits|Bnb4|^Q(Linear|Gemm|Attention|MoE|Ordered|Embed)"
)


class OnnxExporter(Exporter):
    suffix = SUFFIX
    default_scheme = "int8-row"
    calibrates = True

    def check(self, scheme: aq.Scheme, activations: aq.Scheme | None, output: Path) -> None:
        forms.check_scheme(scheme)
        if activations is None:
            return
        forms.check_scheme(activations)
        if not activations.per_tensor or activations.element.bits < 8:
            raise aq.SchemeError(
                f"ONNX activations have 8 or 16 bits and one calibrated scale, such as int8-asym; "
                f"{activations} does not"
            )

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        if info.dtype not in forms.FLOAT_TYPES:
            _checkpoint(plan)
            return f"{info.dtype}, to which ONNX Runtime does not decode"
        return conflict(role, _checkpoint(plan).uses[info.name])

    def amend(self, plan: Plan) -> Plan:
        _refuse_quantized(_checkpoint(plan))
        tensors = [
            _by_channel(i) if plan.roles[i.name] is Role.CONVOLUTION else i for i in plan.tensors
        ]
        notices = [
            f"{_some(names)}: a convolution has no groups in ONNX, so is written as {scheme}."
            for scheme, names in _changed(plan.tensors, tensors).items()
        ]
        return dataclasses.replace(plan, tensors=tensors, notices=plan.notices + notices)

    def review(self, plan: Plan) -> list[str]:
        source = _checkpoint(plan).model
        model, weights, _ = _prepared(plan)
        notices = []
        if (old := opset_of(source.skeleton)) < (new := opset_of(model.skeleton)):
            notices.append(f"The opset is raised from {old} to {new}, which the scheme needs.")
        if inputs := [value.name for value in source.skeleton.graph.input if value.name in weights]:
            notices.append(f"{_some(inputs)}: no longer among the graph's inputs.")
        tables = [name for name in weights if plan.roles[name] is Role.EMBEDDING]
        if whole := [name for name in tables if not weights[name].gathers_codes]:
            notices.append(f"{_some(whole)}: decoded whole on every run; in int8-row it is not.")
        if plan.samples is not None:
            require("onnxruntime", "calibrating an ONNX model")
            Feeds(plan.samples, source.skeleton.graph)
            sites = _sites(plan, model, weights)
            if not sites.layers:
                raise aq.CalibrationError(
                    f"{plan.checkpoint.source.name} has no layer whose input can be observed: "
                    "those inside If, Loop and Scan cannot; drop --calibration"
                )
            if sites.nested:
                notices.append(f"{_some(sites.nested)}: inside a subgraph, inputs stay in float.")
        return notices

    def write(self, plan: Plan, tensors: Tensors, path: Path, as_file: bool) -> None:
        model, weights, names = _prepared(plan)
        graph, sites, params = model.skeleton.graph, Sites(), {}
        if plan.samples is not None and plan.activations is not None:
            from anyquant_plugins.onnx.observing import observe

            sites, feeds = _sites(plan, model, weights), Feeds(plan.samples, graph)
            schemes = {
                name: aq.get_scheme(plan.activations, scale_dtype=dtype)
                for name, dtype in sites.dtypes.items()
            }
            params = observe(model, schemes, feeds, plan.samples.observer, path.parent)
            round_activations(graph, sites, plan.activations, params, names)
        decode_weights(graph, weights, names)

        def quantized() -> Iterator[tuple[str, Stored]]:
            for name, value in tensors:
                if not isinstance(value, aq.QuantizedTensor):
                    yield name, Stored.of(value, model.stored[name].data_type)
                    continue
                with aq.use_backend("numpy"), naming(name):
                    q = value.to("numpy")
                    for layer in sites.layers:
                        if layer.weight == name and layer.bias:
                            q = fitting_bias(
                                q, model.stored[layer.bias].array(), params[layer.input].scale
                            )
                    parts = list(weights[name].stored(q))
                yield from parts

        writing.write_model(model, quantized(), path, writing.needs_data_file(model))


def _checkpoint(plan: Plan) -> OnnxCheckpoint:
    if not isinstance(plan.checkpoint, OnnxCheckpoint):
        raise aq.CheckpointError(
            f"{plan.checkpoint.source.name} holds weights but no ONNX graph; "
            "export the model to ONNX first, and name the .onnx file"
        )
    return plan.checkpoint


def _refuse_quantized(checkpoint: OnnxCheckpoint) -> None:
    for node in graphs.all_nodes(checkpoint.model.skeleton.graph):
        if _QUANTIZED_OPERATORS.search(node.op_type):
            raise aq.CheckpointError(
                f"{checkpoint.source.name} is already quantized: it has {node.op_type} nodes; "
                "use the original model"
            )


def _by_channel(info: TensorInfo) -> TensorInfo:
    """Groups would lie along the kernel's width. A whole channel is too much for 4 bits."""
    scheme = info.scheme
    if scheme is None or scheme.block is None:
        return info
    if scheme.element.bits < 8:
        scheme = aq.Scheme(aq.Int(8), asymmetric=scheme.asymmetric, scale_dtype=scheme.scale_dtype)
    return dataclasses.replace(info, scheme=dataclasses.replace(scheme, block=None, axis=0))


def _changed(old: list[TensorInfo], new: list[TensorInfo]) -> dict[str, list[str]]:
    changed: dict[str, list[str]] = {}
    for before, after in zip(old, new, strict=True):
        if before != after:
            changed.setdefault(str(after.scheme), []).append(after.name)
    return changed


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def _prepared(plan: Plan) -> tuple[Model, dict[str, Weight], graphs.Names]:
    """A copy of the model at the opset that the plan needs, and how its weights are stored."""
    checkpoint = _checkpoint(plan)
    names = graphs.Names(checkpoint.model.skeleton.graph)
    weights = plan_weights(plan, names)
    needs = [forms.opset_for(w.scheme, w.form, w.info.dtype) for w in weights.values()]
    if plan.activations is not None:
        needs.append(forms.opset_for(plan.activations, forms.Form((), {}), "float32"))
    with naming(checkpoint.source.name):
        return upgraded(checkpoint.model, max(needs)), weights, names


def _sites(plan: Plan, model: Model, weights: dict[str, Weight]) -> Sites:
    assert plan.activations is not None
    return find_sites(model, weights, isinstance(plan.activations.element, aq.Int))
