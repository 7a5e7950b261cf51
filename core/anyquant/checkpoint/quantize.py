"""Quantizing a checkpoint: from the caller's arguments to a job, and its run."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anyquant.checkpoint.compute.data_free import data_free_method
from anyquant.checkpoint.exporters.exporter import SHARD_BYTES, Exporter, Samples
from anyquant.checkpoint.output.cluster import Cluster
from anyquant.checkpoint.output.target import Output
from anyquant.checkpoint.output.writer import Progress
from anyquant.checkpoint.plan.calibration_request import (
    CalibrationRequest,
    calibration_request,
    samples_request,
)
from anyquant.checkpoint.plan.job import Job
from anyquant.checkpoint.plan.planner import DEFAULT_SCHEME
from anyquant.checkpoint.report import CheckpointReport
from anyquant.checkpoint.run import Run
from anyquant.checkpoint.sources.source import find_source, read_source
from anyquant.common.options import check_count
from anyquant.dispatch.selection import check_device, use_backend
from anyquant.errors import OptionError
from anyquant.models.problems import Problems
from anyquant.models.recipe import Recipe, as_recipe
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme

_STATIC_ACTIVATIONS = "int8-asym"


def quantize_checkpoint(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    scheme: str | os.PathLike[str] | Scheme | Recipe | None = None,
    *,
    revision: str | None = None,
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
    shard_size: int = SHARD_BYTES,
    dry_run: bool = False,
    force: bool = False,
    backend: str | None = None,
    device: Any = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> CheckpointReport:
    """Quantize the linear layers of a checkpoint without holding the model in memory.

    Args:
        source: a model folder, a file that a reader knows, or a Hub id, which may go on with the
            path of a folder or a file in the repository.
        output: a folder, or a file if it ends in ``.safetensors``, ``.gguf`` or ``.onnx``. It
            appears whole or not at all, and the same call takes up an interrupted run.
        scheme: a scheme, a ``Recipe`` or its ``.toml`` file; by default int4 in the largest groups
            of 128, 64 or 32 that fit every layer.
        revision: the branch, tag or commit of a source that is not a local path.
        method: ``"mse"`` by default, or with calibration the most accurate. ``options`` go to it.
        activations: the scheme that runtimes are told to apply to each layer's input: per token,
            or per tensor with calibrated scales.
        calibration: a file of text or JSON Lines, or ``"self"`` for text that the model writes.
            For ONNX, an ``.npz`` file of the model's inputs.
        samples: how many windows of that text are used; 32 by default.
        seq_len: the tokens in each window; 512 by default.
        observer: chooses the scales of per-tensor activations; ``"minmax"`` by default.
        bits: the quantized layers' mean bits per weight, met by choosing each one's precision.
        format: by default the one that the output's suffix names, else ``"compressed-tensors"``
            where there is a config, else ``"anyquant"``.
        ignore: patterns of tensors to keep as they are; these win over ``include``.
        include: patterns of further tensors to quantize, such as embeddings or the head.
        shard_size: the most bytes of tensors in one file of a folder.
        dry_run: read only headers, write nothing, and list every problem in the report.
        force: replace an existing output, or an unfinished run with other options.
        backend: where to compute.
        device: one of that backend's devices.
        scheduler: the address of a dask.distributed cluster to spread the shards over.
        workers: start a local cluster of so many processes instead.
        progress: called as work goes on, with a tensor's name, the work done and its total.
    """
    recipe = None if scheme is None else as_recipe(scheme)
    inputs = None if activations is None else get_scheme(activations)
    check_count("shard_size", shard_size)
    format = _format_for(Path(output), format)
    exporter: Exporter | None = None if format is None else registry().get("exporters", format)
    named = recipe or Recipe((exporter and exporter.default_scheme) or DEFAULT_SCHEME)
    schemes = [named.scheme, *filter(None, named.rules.values())]

    request: CalibrationRequest | Samples | None
    if exporter and exporter.calibrates and calibration is not None:
        inputs = inputs or get_scheme(_STATIC_ACTIVATIONS)
        request = samples_request(calibration, samples, seq_len, observer, bits, inputs)
    else:
        request = calibration_request(calibration, samples, seq_len, observer, bits, inputs, recipe)
    runs_model = isinstance(request, CalibrationRequest)
    chosen = _method(method, options, schemes, inputs, request)
    if runs_model and backend is not None:
        raise OptionError(
            "calibration computes where the model runs; drop --backend, or use --device"
        )
    cluster = None if scheduler is None and workers is None else Cluster(scheduler, workers)
    target = Output.of(output, force, exporter.suffix if exporter else None)
    problems = Problems(dry_run)
    if shard_size != SHARD_BYTES and target.as_file:
        raise OptionError(f"{target.path} is one file, so a shard size does not apply")
    with problems.noting():
        target.check()
    with use_backend(backend), TemporaryDirectory() if dry_run else nullcontext() as outline:
        if not runs_model:
            check_device(device)
        if exporter is not None:
            _check_format(exporter, schemes, inputs, request is not None, target)
        found = find_source(source, outline=Path(outline) if outline else None, revision=revision)
        checkpoint = read_source(found)
        if format is None:
            format = "anyquant" if checkpoint.config is None else "compressed-tensors"
            exporter = registry().get("exporters", format)
            _check_format(exporter, schemes, inputs, request is not None, target)
        assert exporter is not None
        job = Job(
            format=registry().canonical("exporters", format),
            as_file=target.as_file,
            scheme=recipe,
            method=chosen,
            options=options,
            activations=inputs,
            calibration=request,
            ignore=_listed(ignore),
            include=_listed(include),
            shard_size=shard_size,
            backend=backend,
            device=device,
        )
        run = Run(checkpoint, exporter, job, target, cluster, problems)
        if (method or options) and run.only_converts:
            raise OptionError("the source's codes and scales are kept, so a method does not apply")
        return run.preview() if dry_run else run.carry_out(progress)


def _format_for(output: Path, format: str | None) -> str | None:
    """The format that was asked for, in words or by the output's suffix."""
    entry = registry().find("exporters", output.suffix[1:])
    if entry is None or entry.value.suffix != output.suffix.lower():
        return format
    if format is not None and registry().get("exporters", format) is not entry.value:
        raise OptionError(f"{output.name} names the format {entry.name}, not {format}; rename it")
    return entry.name


def _method(
    method: str | None,
    options: dict[str, Any],
    schemes: list[Scheme],
    inputs: Scheme | None,
    request: CalibrationRequest | Samples | None,
) -> str | None:
    needs_model = registry().find("layer_methods", method) is not None
    if needs_model and isinstance(request, Samples):
        raise OptionError(f"this format calibrates only activations, so {method} does not apply")
    if not needs_model and not isinstance(request, CalibrationRequest):
        return data_free_method(schemes, inputs, method, options)
    # Imported late, like the run itself, so that a data-free one starts sooner.
    from anyquant.models.calibration.driver import DEFAULT_METHOD, check_method

    check_method(method or DEFAULT_METHOD, options, request is not None)
    return method or DEFAULT_METHOD


def _listed(patterns: str | Sequence[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def _check_format(
    exporter: Exporter,
    schemes: list[Scheme],
    inputs: Scheme | None,
    calibrated: bool,
    output: Output,
) -> None:
    for scheme in schemes:
        exporter.check(scheme, inputs, output.path)
    if inputs is not None and inputs.per_tensor and not calibrated:
        raise OptionError(
            f"{inputs} activations are static, and need --calibration; {inputs}-row ones do not"
        )
