"""Writing a quantized model in memory as a checkpoint or a graph that runtimes load."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anyquant.common.text_files import user_path
from anyquant.errors import CheckpointError, OptionError, some_of, warn_of
from anyquant.formats.floating import FP32
from anyquant.ops.conversion import convert
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.exporters.abilities import RenamesTensors, WritesGraphs
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.output.workspace import Workspace
from anyquant_plugins.models.checkpoint.plan.format_choice import check_stored, named_format
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.plan.planner import check_widths
from anyquant_plugins.models.checkpoint.sources.quantized_model import packed_weights, read_model
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.frameworks.adapter import ModelAdapter, Phase, adapter_for
from anyquant_plugins.models.policy.conventions import fused_siblings
from anyquant_plugins.models.policy.layers import Role, module_name
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.shared_scales import scale_sharing_groups

_FOLDER_FORMAT = "compressed-tensors"
_INSTEAD = "aq.save_model can store any model"


def export_model(
    model: Any,
    output: str | os.PathLike[str],
    *,
    format: str = _FOLDER_FORMAT,
    example: Any = None,
    force: bool = False,
) -> None:
    """Write a quantized model for runtimes: as a folder with its config, or as an ONNX graph.

    The tokenizer is not written. Add it with its own ``save_pretrained``.

    Args:
        model: a model after ``quantize_model`` or ``convert_model``. For a folder it must have a
            config, as a transformers model does. It is not modified.
        output: the folder or the ``.onnx`` file to write. It appears only once it is complete.
        format: the name of the output format. An ``.onnx`` output makes the default ONNX. GGUF
            and MLX need ``quantize_checkpoint`` instead.
        example: for ONNX, a batch to record the graph with: a tensor, a tuple of arguments or a
            mapping of keyword arguments. With static activations it also calibrates the results of
            convolutions, additions and pools, so it should be typical data.
        force: whether to replace an existing output.

    Raises:
        DTypeError: ``model`` is not a model, or ``example`` holds no tensor.
        CalibrationError: the model is not quantized.
        OptionError: the format is unknown, is written only from a checkpoint, or cannot store the
            model's quantized activations; or ``example`` is missing, is not needed, or does not
            fit the model.
        SchemeError: the format cannot store one of the model's schemes.
        CheckpointError: the model has no config, has layers that runtimes cannot load quantized,
            or cannot be recorded as a graph. ``save_model`` can store any quantized model.
        BackendError: a library that the format needs is not installed.
        OutputExistsError: the output exists, and ``force`` is not set.
        FileAccessError: the output cannot be written.

    Examples:
        >>> import anyquant as aq
        >>> import torch
        >>> class Config:  # This stands in for the config that a transformers model has.
        ...     def to_dict(self):
        ...         return {}
        ...     def save_pretrained(self, folder):
        ...         (folder / "config.json").write_text("{}")
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> model.config, model.dtype = Config(), torch.float32
        >>> aq.export_model(aq.quantize_model(model, "int4-g32"), "exported")
        >>> str(aq.load("exported")["0.weight"].scheme)
        'int4-g32'
    """
    adapter = adapter_for(model, "export", Phase.QUANTIZED)
    if format == _FOLDER_FORMAT and (named := named_format(user_path(output), None)):
        format = named if isinstance(registry().get("exporters", named), WritesGraphs) else format
    exporter: Exporter = registry().get("exporters", format)
    is_renamed = isinstance(exporter, RenamesTensors)
    if is_renamed or (exporter.suffix is not None and not isinstance(exporter, WritesGraphs)):
        raise OptionError(f"{format} is written from a checkpoint; use aq.quantize_checkpoint")
    if isinstance(exporter, WritesGraphs) and example is None:
        raise OptionError(f"{format} is a graph, which is recorded on a batch; pass example=batch")
    if example is not None and not isinstance(exporter, WritesGraphs):
        raise OptionError(f"{format} holds no graph, so it takes no example; name an .onnx file")
    target = Output.of(output, force, exporter.suffix)
    target.check()
    held = adapter.quantization()
    schemes = [
        *(q.scheme for q in held.weights.values()),
        *(a.scheme for a in held.activations.values()),
    ]
    check_stored(format, schemes, any(slot != "input" for _, slot in held.activations))
    if isinstance(exporter, WritesGraphs):
        with Workspace(target).entered() as workspace:
            notices = exporter.write_traced(adapter, example, workspace.new)
            notices += workspace.publish()
    else:
        notices = _write_checkpoint(adapter, type(model).__name__, exporter, target)
    warn_of(notices)


def _write_checkpoint(
    adapter: ModelAdapter, name: str, exporter: Exporter, target: Output
) -> list[str]:
    _check_model(adapter)
    with TemporaryDirectory() as folder:
        checkpoint, repeated = read_model(adapter, name, Path(folder))
        plan = _plan(checkpoint, repeated)
        _check_plan(plan, exporter, target)
        plan = replace(plan, tensors=[_as_stored(info, exporter) for info in plan.tensors])
        notices = exporter.review(plan) + _unshared_scales(plan)
        with Workspace(target).entered() as workspace:
            tensors = (
                (info.name, _converted(checkpoint.read(info.name), info)) for info in plan.tensors
            )
            exporter.write(plan, tensors, workspace.new, target.as_file)
            return notices + workspace.publish()


def _as_stored(info: TensorInfo, exporter: Exporter) -> TensorInfo:
    return replace(info, scheme=info.scheme and exporter.stored_scheme(info.scheme))


def _converted(value: Any, info: TensorInfo) -> Any:
    return value if info.scheme is None else convert(value, info.scheme)[0]


def _check_model(adapter: ModelAdapter) -> None:
    if not adapter.has_config:
        raise CheckpointError(f"only a model with a config can be exported; {_INSTEAD}")
    layers = adapter.layers()
    if not (packed := packed_weights(adapter)):
        raise CheckpointError(
            f"only a tied embedding is quantized, which runtimes need unquantized; {_INSTEAD}"
        )
    for tied in packed:
        if layers[tied[0]].kind not in ("linear", "embedding"):
            raise CheckpointError(
                f"{tied[0]} is a convolution or a Conv1D layer, which runtimes cannot load "
                f"quantized; {_INSTEAD}"
            )
        if len(tied) > 1:
            raise CheckpointError(
                f"{' and '.join(tied)} share a weight, which runtimes need unquantized; {_INSTEAD}"
            )


def _plan(checkpoint: Checkpoint, repeated: set[str]) -> Plan:
    """Plan to write every tensor as it is."""
    roles, infos = roles_of(checkpoint), checkpoint.tensors.values()
    schemes = {info.name: info.scheme for info in infos if info.scheme}
    linear = [module_name(name) for name in schemes if roles[name] is Role.LINEAR]
    return Plan(
        checkpoint,
        _without_scale_dtype(next(iter(schemes.values()))),
        _only_scheme({module: checkpoint.activations.get(module) for module in linear}),
        [info for info in infos if info.name not in repeated],
        roles,
        kept={info.name: str(roles[info.name]) for info in infos if not info.scheme},
        notices=[],
        kv_cache=_only_scheme(checkpoint.kv_cache),
    )


def _check_plan(plan: Plan, exporter: Exporter, target: Output) -> None:
    schemes = {info.name: info.scheme for info in plan.quantized if info.scheme}
    for scheme in dict.fromkeys(schemes.values()):
        exporter.check(scheme, plan.activations, target.path)
    if exporter.whole_groups:
        check_widths(schemes, {info.name: info.shape[1] for info in plan.quantized}, Problems())
    draft = replace(plan, tensors=[])
    for info in plan.quantized:
        if obstacle := exporter.obstacle(info, plan.roles[info.name], draft):
            raise CheckpointError(f"{info.name} cannot be exported: {obstacle}; {_INSTEAD}")


def _only_scheme(by_module: Mapping[str, Scheme | None]) -> Scheme | None:
    """Return the one scheme that all the modules use, since a checkpoint can record only one."""
    modules = {own and _without_scale_dtype(own): module for module, own in by_module.items()}
    if len(modules) > 1:
        raise CheckpointError(
            f"{some_of(modules.values(), 3)} treat their activations differently, "
            f"which a checkpoint cannot record; {_INSTEAD}"
        )
    return next(iter(modules), None)


def _without_scale_dtype(scheme: Scheme) -> Scheme:
    """Return the scheme as the user named it, before it took the model's 16-bit scale dtype."""
    narrowed = scheme.scale_dtype is not None and scheme.scale_dtype.name in ("fp16", "bf16")
    return get_scheme(scheme, scale_dtype=FP32) if narrowed and not scheme.preset else scheme


def _unshared_scales(plan: Plan) -> list[str]:
    """Return a notice if training has let the scales of a fused layer's parts drift apart."""
    read: Any = plan.checkpoint.read
    schemes = {info.name: info.scheme for info in plan.quantized if info.scheme}
    for group in scale_sharing_groups(schemes, plan.activations):
        scaled = (q.parts["scale"] if q.scheme.tensor_scale else q for q in map(read, group))
        if len({float(q.scale) for q in scaled}) > 1:
            return [f"Runtimes fuse {some_of(group, 3)}, whose tensor scales differ."]
    for siblings in fused_siblings(plan.quantized):
        names = [f"{module_name(info.name)}.input_scale" for info in siblings]
        if len({float(read(name)[0]) for name in names if name in plan.checkpoint.tensors}) > 1:
            return [f"Runtimes use one value for {some_of(names, 3)}, which differ."]
    return []
