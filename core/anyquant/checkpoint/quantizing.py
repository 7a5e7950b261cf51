"""Quantizing a checkpoint, a tensor or a block at a time."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anyquant.checkpoint.data_free import Values, data_free_method, data_free_values
from anyquant.checkpoint.exporter import Exporter, Plan, Tensors
from anyquant.checkpoint.output import Output
from anyquant.checkpoint.planning import DEFAULT_SCHEME, make_plan, reviewed
from anyquant.checkpoint.request import calibration_request
from anyquant.checkpoint.source import open_checkpoint
from anyquant.dispatch.selection import check_device, use_backend
from anyquant.errors import OptionError
from anyquant.names import get_scheme
from anyquant.recipe import Recipe, as_recipe
from anyquant.registry import registry
from anyquant.scheme import Scheme

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: tuple[int, ...]
    scheme: str
    bits_per_weight: float
    sqnr_db: float | None  # None after calibration, which moves weights on purpose


@dataclass(frozen=True)
class CheckpointReport:
    """What a run did. Bytes count weight files; ``bits_per_weight`` is over quantized layers."""

    source: str
    output: str
    format: str
    scheme: str
    method: str | None
    source_bytes: int
    output_bytes: int
    bits_per_weight: float
    overall_bits_per_weight: float
    layers: tuple[LayerReport, ...]
    skipped: dict[str, str]  # tensor: why
    notices: tuple[str, ...]


def quantize_checkpoint(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    scheme: str | os.PathLike[str] | Scheme | Recipe | None = None,
    *,
    method: str | None = None,
    activations: str | Scheme | None = None,
    calibration: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    observer: str | None = None,
    bits: float | None = None,
    format: str | None = None,
    ignore: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    force: bool = False,
    backend: str | None = None,
    device: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> CheckpointReport:
    """Quantize the linear layers of a checkpoint without holding the model in memory.

    Args:
        source: a Hub id, a model folder or one ``.safetensors`` file.
        output: a folder, or a file if it ends in ``.safetensors``. It appears whole or not at all.
        scheme: a scheme, a ``Recipe`` or its ``.toml`` file; by default int4 in the largest groups
            of 128, 64 or 32 that fit every layer.
        method: ``"mse"`` by default, or with calibration the most accurate. ``options`` go to it.
        activations: the scheme that runtimes are told to apply to each layer's input: per token,
            or per tensor with calibrated scales.
        calibration: a file of text or JSON Lines, or ``"self"`` for text that the model writes.
        samples: how many windows of that text are used; 32 by default.
        seq_len: the tokens in each window; 512 by default.
        observer: chooses the scales of per-tensor activations; ``"minmax"`` by default.
        bits: the quantized layers' mean bits per weight, met by choosing each one's precision.
        format: ``"compressed-tensors"`` by default where there is a config, else ``"anyquant"``.
        ignore: patterns of tensors to keep as they are; these win over ``include``.
        include: patterns of further tensors to quantize, such as embeddings or the head.
        force: replace an existing output.
        backend: where to compute.
        device: one of that backend's devices.
        progress: called before each tensor with its name, the work done and its total.
    """
    recipe = None if scheme is None else as_recipe(scheme)
    named = recipe or Recipe(DEFAULT_SCHEME)
    schemes = [named.scheme, *filter(None, named.rules.values())]
    inputs = None if activations is None else get_scheme(activations)
    request = calibration_request(calibration, samples, seq_len, observer, bits, inputs, recipe)
    if request is not None or registry().find("layer_methods", method):
        # Imported late, like the run itself, so that a data-free one starts sooner.
        from anyquant.model.calibration import DEFAULT_METHOD, check_method

        method = method or DEFAULT_METHOD
        check_method(method, options, request is not None)
    if request is None:
        method = data_free_method(schemes, inputs, method, options)
    elif backend is not None:
        raise OptionError(
            "calibration computes where the model runs; drop --backend, or use --device"
        )
    target = Output.checked(output, force)
    with use_backend(backend):
        if request is None:
            check_device(device)
        if format is not None:
            _exporter(format, schemes, inputs, request is not None, target)
        checkpoint = open_checkpoint(source)
        target.check_apart_from(checkpoint.source.path)
        format = format or ("anyquant" if checkpoint.config is None else "compressed-tensors")
        exporter = _exporter(format, schemes, inputs, request is not None, target)
        draft = make_plan(checkpoint, exporter, recipe, inputs, _listed(ignore), _listed(include))
        plan = reviewed(draft, exporter)
        sqnrs: dict[str, float | None] = {}
        with target.staged() as path:
            if request is None:
                values = data_free_values(plan, method, options, device)
            else:
                from anyquant.checkpoint.calibrating import calibrated_values

                assert method is not None
                spill = path.with_name("calibrated")
                plan, values = calibrated_values(
                    draft, exporter, request, method, options, device, spill, progress
                )
                progress = None  # it has reached its end
            exporter.write(plan, _tensors(plan, values, sqnrs, progress), path, target.as_file)
    return _report(plan, target, format.lower(), method, sqnrs)


def _tensors(
    plan: Plan, values: Values, sqnrs: dict[str, float | None], progress: Progress | None
) -> Tensors:
    done, total = 0, sum(info.size for info in plan.tensors)
    for info in plan.tensors:
        if progress:
            progress(info.name, done, total)
        value, sqnrs[info.name] = values(info)
        yield info.name, value
        done += info.size


def _report(
    plan: Plan, target: Output, format: str, method: str | None, sqnrs: dict[str, float | None]
) -> CheckpointReport:
    checkpoint, notices = plan.checkpoint, list(plan.notices)
    if target.as_file and checkpoint.source.side_files:
        notices.append("A single file has no config or tokenizer; give a folder to keep them.")
    quantized, written = plan.quantized, target.weight_bytes
    return CheckpointReport(
        source=checkpoint.source.name,
        output=str(target.path),
        format=format,
        scheme=str(plan.scheme),
        method=method,
        source_bytes=checkpoint.nbytes,
        output_bytes=written,
        bits_per_weight=8 * sum(i.nbytes for i in quantized) / sum(i.size for i in quantized),
        overall_bits_per_weight=8 * written / sum(info.size for info in plan.tensors),
        layers=tuple(
            LayerReport(i.name, i.shape, str(i.scheme), 8 * i.nbytes / i.size, sqnrs[i.name])
            for i in quantized
        ),
        skipped=plan.kept,
        notices=tuple(notices),
    )


def _listed(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _exporter(
    format: str, schemes: list[Scheme], inputs: Scheme | None, calibrated: bool, output: Output
) -> Exporter:
    exporter: Exporter = registry().get("exporters", format)
    for scheme in schemes:
        exporter.check(scheme, inputs, output.path)
    if inputs is not None and inputs.per_tensor and not calibrated:
        raise OptionError(
            f"{inputs} activations are static, and need --calibration; {inputs}-row ones do not"
        )
    return exporter
