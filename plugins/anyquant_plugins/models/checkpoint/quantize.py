"""``quantize_checkpoint``, which parses its options, makes a job of them and runs it."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from anyquant.dispatch.lookup import check_device, use_backend
from anyquant.errors import OptionError
from anyquant.observers.observer import Observer
from anyquant.scheme import Scheme
from anyquant.trees.recipe import Recipe
from anyquant_plugins.models.calibration.chain import Methods
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.destination import Destination
from anyquant_plugins.models.checkpoint.exporters.streaming import is_sizable
from anyquant_plugins.models.checkpoint.output.cluster import Cluster
from anyquant_plugins.models.checkpoint.plan.calibration_request import DataOptions
from anyquant_plugins.models.checkpoint.plan.format_choice import check_format, default_format
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.quantized_source import prepared
from anyquant_plugins.models.checkpoint.planned_job import PlannedJob
from anyquant_plugins.models.checkpoint.publishing import destinations_of, is_list, joined
from anyquant_plugins.models.checkpoint.report import CheckpointReport
from anyquant_plugins.models.checkpoint.size_budget.choice import sized
from anyquant_plugins.models.checkpoint.sources.model_folder import SeveralModelsError
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.policy.budget import Budget
from anyquant_plugins.models.policy.conventions import ask_conventions
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.settings import AnyScheme, Settings

if TYPE_CHECKING:
    from anyquant_plugins.models.checkpoint.size_budget.goal import Goal


def quantize_checkpoint(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    scheme: str | os.PathLike[str] | Scheme | Recipe | Sequence[str] | None = None,
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    method: Methods = None,
    activations: str | Scheme | None = None,
    kv_cache: str | Scheme | None = None,
    calibration: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    seq_len: int | None = None,
    observer: str | Observer | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    max_loss: float | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    requantize: bool = False,
    runtime: str | None = None,
    format: str | None = None,
    ignore: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    shard_size: int | None = None,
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
            with that adapter merged. A diffusers pipeline comes out as a folder of its components.
        output: a folder, or a file if it ends in ``.safetensors``, ``.gguf`` or ``.onnx``. It
            appears only once it is complete. Repeating the call resumes an interrupted run.
        scheme: a scheme, a ``Recipe`` or its TOML file, or one of the format's mixtures, such as
            GGUF's ``"Q4_K_M"``. The default is ``"Q5_K_M"`` for GGUF. Otherwise it is
            ``"int8-row"``, for large embeddings too where the format's loader takes that. A
            quantized source keeps its codes, in the smallest scheme that holds them. For GGUF, a
            list of names writes a file for each, such as ``m-Q4_K_M.gguf`` for ``m.gguf``.
        revision: the branch, tag or commit of a source that is not a local path.
        adapter: the folder or Hub id of a LoRA adapter to merge into the source first.
        method: a method's name, class or object, or a list of them that forms a chain: rewrites,
            a method for each layer, and then block methods. The default for each layer is
            ``"mse"``, or ``"compensated"`` with calibration text.
        activations: the scheme that runtimes apply to each layer's input. Scales per token are
            dynamic. A scale per tensor is static, and needs calibration data.
        kv_cache: a per-tensor scheme for attention's keys and values, such as ``"fp8_e4m3"``. It
            needs calibration data.
        calibration: a file of text or records, a folder of images or audio, or ``"self"`` for text
            that the model generates. For ONNX, it may also be an ``.npz`` file of the inputs.
        samples: the number of windows of text, or of files, 32 by default. For an ``.npz`` file,
            the default is all its inputs. The loss is measured on further samples.
        seq_len: the number of tokens in each window, 512 by default.
        observer: the name of the observer that chooses static scales, ``"minmax"`` by default, or
            a new ``Observer`` with options.
        bits: the most bits per quantized weight, on average and including scales. Each layer's bit
            width is chosen to fit. It needs calibration data.
        size: the most bytes in all the output's files, or a text such as ``"80MB"``. Each tensor's
            scheme is chosen to fit, those of the embedding and the head too. With a ``scheme``,
            only its integer width is chosen, and a recipe's rules are kept.
        max_loss: the most loss on samples that calibration keeps aside. Schemes are chosen as for
            ``size``, for the smallest output that meets it. Without ``calibration``, a causal
            language model writes its own text. It is 0.03 if there is calibration data and no
            scheme, budget, method, ``activations`` or ``kv_cache``, except for ONNX and diffusers.
        imatrix: an importance matrix from llama.cpp, which weights the scale search for GGUF.
        requantize: whether layers that are quantized to under 8 bits already may be decoded and
            quantized again, where the output cannot hold their codes.
        runtime: what will run the output: ``"transformers"``, ``"vllm"``, ``"llama.cpp"``,
            ``"mlx"``, ``"onnxruntime"``, ``"anyquant"`` or a plugin's. It picks the format, and
            limits budgets and the default to the schemes that it runs on a fast kernel.
        format: the output format. The default is the one that the output's suffix names, else
            ``"compressed-tensors"`` if transformers will load the result, else ``"anyquant"``.
        ignore: patterns of tensors to leave unquantized. These take precedence over ``include``.
        include: patterns of further tensors to quantize, such as embeddings or the head.
        shard_size: the most bytes of tensors in each shard of a folder, 5 GB by default. A
            GGUF file is split only if this is given.
        dry_run: whether to change no file, not even in the download cache, and, without a rewrite,
            a ``size`` or a ``max_loss``, read only headers. Problems with the plan or the output
            are then listed in the report instead of raised.
        force: whether to replace an existing output, or an unfinished run with other options.
        backend: the backend to compute with.
        device: the device to compute on. Without a backend, it chooses one that has it.
        scheduler: the address of a dask.distributed cluster to spread the shards over.
        workers: the number of processes in a local cluster to start instead.
        progress: a function that is called repeatedly with a tensor's name, the amount of work done
            and the total amount.
        announce: a function that is called once, before the work starts, with the notices about
            what will load the output. The report has them too.
        **options: the options of the methods, and of an observer that is named.

    Returns:
        A report of the sizes, the loss, each quantized layer, and why other tensors were skipped.

    Raises:
        SourceNotFoundError: the source or the calibration file does not exist.
        FileFormatError: an input file is damaged, or is in a format that cannot be read.
        OutputExistsError: the output exists, and ``force`` is not set.
        FileAccessError: a read or a write failed, or the disk has too little space.
        SchemeError: a scheme is unknown, does not suit its use, or cannot be stored in the format.
        OptionError: an option is invalid or conflicts with another, or a pattern matches nothing.
        CheckpointError: the source needs ``requantize``, has nothing to quantize, or cannot be
            written in this format, or the adapter cannot be merged.
        CalibrationError: an option needs calibration data, and there is none or too little, or no
            choice of schemes meets ``max_loss``.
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
    arguments = dict(locals())  # A pipeline passes them on to the run of each of its models.
    destination = Destination.parse(output, format, shard_size, force, runtime)
    budget = Budget.parse(bits, size, max_loss)
    if calibration is None and max_loss is not None:
        calibration = "self"
    data = DataOptions(calibration, samples, seq_len, imatrix)
    outputs = destinations_of(scheme, destination, budget)
    can_choose = destination.exporter is None or is_sizable(destination.exporter)

    def job_for(place: Destination, scheme: AnyScheme | None, is_fragile: bool = False) -> Job:
        main, inputs = place.main_scheme(scheme), place.activations(activations, data)
        settings = Settings.parse(
            main, method, options, inputs, kv_cache, observer, budget, ignore, include
        )
        if calibration is not None and scheme is None and can_choose and samples != 1:
            # The format's own default scheme is not a choice of the user's.
            goal = replace(settings, scheme=None).default_budget
            settings = replace(settings, budget=budget if is_fragile else goal)
        job = place.job(scheme, settings, data, backend, device)
        return replace(job, requantize=bool(requantize))

    jobs = [job_for(*own) for own in outputs]
    job = jobs[0]  # They differ only in their schemes, and in the methods that suit those.
    cluster = None if scheduler is None and workers is None else Cluster(scheduler, workers)
    if cluster and job.request:
        raise OptionError("calibration runs block after block, so a cluster cannot share it")
    if cluster and job.settings.chain.before:
        raise OptionError("a rewrite needs the whole model, so a cluster cannot share it")
    problems = [Problems(dry_run) for _ in outputs]
    for (place, _), own in zip(outputs, problems, strict=True):
        with own.noting():
            place.output.check()

    with use_backend(backend), TemporaryDirectory() if dry_run else nullcontext() as folder:
        if job.request is None:
            check_device(device)
        scratch = Path(folder) if folder else None
        needs_weights = job.settings.budget.chooses_schemes or bool(job.settings.chain.before)
        check = destination.exporter.check_source if destination.exporter else None
        try:
            checkpoint = open_checkpoint(
                source, True, revision, adapter, scratch, needs_weights, check
            )
        except SeveralModelsError:
            from anyquant_plugins.models.libraries.timm_and_diffusers import pipeline

            return pipeline.quantize_pipeline(quantize_checkpoint, arguments, scratch)
        checkpoint = prepared(checkpoint, job)
        config = checkpoint.config or {}
        if job.settings.budget != budget and ask_conventions(lambda c: c.is_fragile(config)):
            jobs = [job_for(*own, is_fragile=True) for own in outputs]
        # A dry run may have only the headers, so it skips the default rewrite. No size changes.
        if job.request and not dry_run and not method:
            chain = replace(job.settings, method=None).with_default_chain(config).chain
            jobs = [replace(own, settings=replace(own.settings, chain=chain)) for own in jobs]
        targets = [o.output.sparing(checkpoint, own, calibration, imatrix) for o, own in outputs]
        if jobs[0].settings.chain.before:
            from anyquant_plugins.models.checkpoint.compute.rewritten import rewritten

            checkpoint = rewritten(checkpoint, jobs[0])
        planned = []
        for job, target, own in zip(jobs, targets, problems, strict=True):
            fitted, notices, goal = _fitted(job, checkpoint, destination, progress)
            planned.append(PlannedJob(checkpoint, fitted, target, cluster, own, notices, goal))
            if (method or options) and planned[-1].only_converts:
                raise OptionError(
                    "the source's codes and scales are kept, so a method does not apply"
                )
        if dry_run:
            reports = [own.preview(planned) for own in planned]
        else:
            if announce is not None:
                announce([*dict.fromkeys(n for own in planned for n in own.loading_notices)])
            reports = PlannedJob.carry_out(planned, progress)
    return joined(reports) if is_list(scheme) else reports[0]


def _fitted(
    job: Job, checkpoint: Checkpoint, destination: Destination, progress: Progress | None
) -> tuple[Job, list[str], "Goal | None"]:
    """Make the choices that depend on the model. Return the job, notices, and any loss goal."""
    path, chooses_format, goal = destination.output.path, destination.format is None, None
    if job.settings.budget.max_loss is not None:
        from anyquant_plugins.models.checkpoint.size_budget.goal import Goal

        goal, notices = Goal.of(checkpoint, job, path, chooses_format, progress)
        job = goal.first_job
    elif job.settings.budget.size is not None:
        job, notices = sized(checkpoint, job, path, chooses_format, progress)
    elif chooses_format:
        format, notices = default_format(checkpoint, job, path)
        job = replace(job, format=format)
    else:
        return job, [], None
    check_format(job.format, job.settings, path)
    return job, notices, goal
