"""``quantize_checkpoint``, which checks its arguments, builds a job and runs it."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anyquant.common.options import check_count, parse_size
from anyquant.common.text_files import user_path
from anyquant.dispatch.lookup import check_device, use_backend
from anyquant.errors import OptionError
from anyquant.methods.lookup import method_name
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.trees.recipe import Recipe
from anyquant_plugins.models.calibration.layer_method import AnyMethod, get_layer_method
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.output.cluster import Cluster
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.plan.calibration_request import (
    CalibrationRequest,
    samples_request,
    text_request,
)
from anyquant_plugins.models.checkpoint.plan.format_choice import (
    OWN_FORMAT,
    check_format,
    default_format,
    named_format,
    named_mixture,
)
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.plan import SHARD_BYTES, Samples
from anyquant_plugins.models.checkpoint.report import CheckpointReport
from anyquant_plugins.models.checkpoint.run import Run
from anyquant_plugins.models.checkpoint.size_budget.choice import check_sizable, sized
from anyquant_plugins.models.checkpoint.sources.adapters import open_model
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.settings import Settings

_STATIC_ACTIVATIONS = "int8-asym"


class _Default(int):
    """A default value that can be told from the same number given by the caller."""


USUAL_SHARD_SIZE: int = _Default(SHARD_BYTES)


def quantize_checkpoint(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    scheme: str | os.PathLike[str] | Scheme | Recipe | None = None,
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    method: AnyMethod | None = None,
    activations: str | Scheme | None = None,
    kv_cache: str | Scheme | None = None,
    calibration: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    observer: str | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    format: str | None = None,
    ignore: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    shard_size: int = USUAL_SHARD_SIZE,
    dry_run: bool = False,
    force: bool = False,
    backend: str | None = None,
    device: Any = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    announce: Callable[[list[str]], None] | None = None,
    **options: Any,
) -> CheckpointReport:
    """Quantize the layers of a checkpoint without holding the model in memory.

    Args:
        source: a model folder, a file in a readable format, or a Hub id. The id may be followed by
            the path of a folder or a file in the repository. An adapter stands for its base model
            with that adapter merged.
        output: a folder, or a file if it ends in ``.safetensors``, ``.gguf`` or ``.onnx``. It
            appears only once it is complete. Repeating the call resumes an interrupted run.
        scheme: a scheme, a ``Recipe`` or its TOML file, or one of the format's mixtures, such as
            GGUF's ``"Q4_K_M"``. The default is ``"Q5_K_M"`` for GGUF. Otherwise it is
            ``"int8-row"``, for large embeddings too where the format's loader takes that.
        revision: the branch, tag or commit of a source that is not a local path.
        adapter: the folder or Hub id of a LoRA adapter to merge into the source first.
        method: the name of a method, or a ``LayerMethod`` class or object. The default is
            ``"mse"``, or ``"compensated"`` with calibration text.
        activations: the scheme that runtimes apply to each layer's input. Scales per token are
            dynamic. A scale per tensor is static, and needs calibration data.
        kv_cache: a per-tensor scheme for attention's keys and values, such as ``"fp8_e4m3"``. It
            needs calibration data.
        calibration: a file of text or records, a folder of images, or ``"self"`` for text that the
            model generates. For ONNX, it is an ``.npz`` file of the model's inputs.
        samples: the number of windows of text or of images, 32 by default. For ONNX, it is the
            number of inputs, and the default is all of them.
        seq_len: the number of tokens in each window, 512 by default.
        observer: the observer that chooses static scales, ``"minmax"`` by default.
        bits: the most bits per quantized weight, on average and including scales. Each layer's bit
            width is chosen to fit. It needs calibration data.
        size: the most bytes in all the output's files, or a text such as ``"80MB"``. Each tensor's
            scheme is chosen to fit, those of the embedding and the head too. With a ``scheme``,
            only its integer width is chosen, and a recipe's rules are kept.
        imatrix: an importance matrix from llama.cpp, which weights the scale search for GGUF.
        format: the output format. The default is the one that the output's suffix names, else
            ``"compressed-tensors"`` if transformers will load the result, else ``"anyquant"``.
        ignore: patterns of tensors to leave unquantized. These take precedence over ``include``.
        include: patterns of further tensors to quantize, such as embeddings or the head.
        shard_size: the most bytes of tensors in each shard of a folder, 5 GB by default. A
            GGUF file is split only if this is given.
        dry_run: whether to change no file, not even in the download cache, and, without a ``size``,
            read only headers. Problems with the plan or the output are then listed in the report
            instead of raised.
        force: whether to replace an existing output, or an unfinished run with other options.
        backend: the backend to compute with.
        device: the device to compute on, which is one of that backend's.
        scheduler: the address of a dask.distributed cluster to spread the shards over.
        workers: the number of processes in a local cluster to start instead.
        progress: a function that is called repeatedly with a tensor's name, the amount of work done
            and the total amount.
        announce: a function that is called once, before the work starts, with the notices about
            what will load the output. The report has them too.
        **options: the options of the method.

    Returns:
        A report of the sizes, each quantized layer's error, and why the other tensors were skipped.

    Raises:
        SourceNotFoundError: the source or the calibration file does not exist.
        FileFormatError: an input file is damaged, or is in a format that cannot be read.
        OutputExistsError: the output exists, and ``force`` is not set.
        FileAccessError: a read or a write failed, or the disk has too little space.
        SchemeError: a scheme is unknown, does not suit its use, or cannot be stored in the format.
        OptionError: an option is invalid or conflicts with another, or a pattern matches nothing.
        CheckpointError: the source is already quantized, has nothing to quantize, or cannot be
            written in this format, or the adapter cannot be merged.
        CalibrationError: an option needs calibration data, and there is none or too little.
        NonFiniteError: a weight holds a NaN or an infinity.
        BackendError: the backend, the device or the cluster is not available.

    Examples:
        >>> import anyquant as aq
        >>> import numpy as np
        >>> weight = np.random.default_rng(0).standard_normal((32, 64), np.float32)
        >>> aq.save("model.safetensors", {"fc.weight": weight, "fc.bias": np.zeros(32, np.float32)})
        >>> report = aq.quantize_checkpoint("model.safetensors", "int4.safetensors", "int4-g32")
        >>> [(layer.name, layer.bits_per_weight) for layer in report.layers]
        [('fc.weight', 5.0)]
        >>> report.skipped
        {'fc.bias': 'bias or other vector'}
    """
    check_count("shard_size", shard_size)
    if imatrix is not None and calibration is not None:
        raise OptionError("calibration finds its own importances; give it or an importance matrix")
    size = parse_size(size) if isinstance(size, str) else size
    if size is not None:
        check_count("size", size)
        if bits is not None:
            raise OptionError("size and bits are two budgets; give one of them")
    format = named_format(Path(output), format)
    exporter: Exporter | None = None if format is None else registry().get("exporters", format)
    exporter_calibrates = exporter is not None and exporter.calibrates and calibration is not None
    if exporter_calibrates and activations is None:
        activations = _STATIC_ACTIVATIONS
    named = exporter.default_scheme if exporter and scheme is None else scheme
    if mixture := named_mixture(named, exporter):
        assert exporter is not None
        named = exporter.mixtures[mixture]
        if scheme is None and size is not None:
            mixture = None  # The size chooses every tensor's type.
        elif method is None and calibration is None:
            method = exporter.mixture_method(imatrix is not None)
    settings = Settings.parse(
        named, method, options, activations, kv_cache, observer, bits, ignore, include
    )
    request: CalibrationRequest | Samples | None
    if exporter_calibrates and calibration is not None:
        request = samples_request(calibration, samples, seq_len, settings)
        if get_layer_method(method, options) is not None:
            raise OptionError(
                f"this format calibrates only activations, so {method_name(method)} does not apply"
            )
    else:
        request = text_request(calibration, samples, seq_len)
    runs_model = isinstance(request, CalibrationRequest)
    settings = settings.with_method(runs_model)
    if runs_model and backend is not None:
        raise OptionError(
            "calibration computes where the model runs; drop --backend, or use --device"
        )
    cluster = None if scheduler is None and workers is None else Cluster(scheduler, workers)
    target = Output.of(output, force, exporter.suffix if exporter else None)
    problems = Problems(dry_run)
    splits_file = shard_size is not USUAL_SHARD_SIZE and bool(exporter and exporter.splits_files)
    if shard_size != SHARD_BYTES and target.as_file and not splits_file:
        raise OptionError(f"{target.path} is one file, so a shard size does not apply")
    with problems.noting():
        target.check()
    with use_backend(backend), TemporaryDirectory() if dry_run else nullcontext() as scratch:
        if not runs_model:
            check_device(device)
        if format is not None and size is not None:
            check_sizable(format)
        if format is not None:
            check_format(format, settings, target.path)
        if request is None:
            settings.check_without_data()
        checkpoint = open_model(
            source,
            True,
            revision,
            adapter,
            Path(scratch) if scratch else None,
            size is not None,
            exporter.check_source if exporter else None,
        )
        target = target.sparing(checkpoint, scheme, calibration, imatrix)
        job = Job(
            format=registry().canonical("exporters", format or OWN_FORMAT),
            as_file=target.as_file,
            settings=replace(settings, scheme=None) if scheme is None else settings,
            calibration=request,
            shard_size=int(shard_size),
            splits_file=splits_file,
            mixture=mixture,
            importance_file=None if imatrix is None else user_path(imatrix).absolute(),
            backend=backend,
            device=device,
        )
        notices: list[str] = []
        if size is not None:
            job, notices = sized(checkpoint, job, size, target.path, format is None, progress)
            check_format(job.format, job.settings, target.path)
        elif format is None:
            format, notices = default_format(checkpoint, job, target.path)
            check_format(format, settings, target.path)
            job = replace(job, format=registry().canonical("exporters", format))
        run = Run(checkpoint, job, target, cluster, problems, notices)
        if (method or options) and run.only_converts:
            raise OptionError("the source's codes and scales are kept, so a method does not apply")
        if announce is not None and not dry_run:
            announce(run.loading_notices)
        report = run.preview() if dry_run else run.carry_out(progress)
        chosen = None if size is None else job.settings.scheme
        return replace(report, recipe=None if chosen is None else chosen.to_toml())
