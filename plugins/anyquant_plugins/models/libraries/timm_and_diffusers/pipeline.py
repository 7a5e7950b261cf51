"""Quantizes a diffusers pipeline, with one ordinary run for each of its large models."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from anyquant.errors import CheckpointError, OptionError, SourceNotFoundError, some_of
from anyquant.trees.recipe import Recipe
from anyquant_plugins.models.checkpoint.output.input_files import InputFiles
from anyquant_plugins.models.checkpoint.output.target import Output
from anyquant_plugins.models.checkpoint.output.workspace import Workspace
from anyquant_plugins.models.checkpoint.plan.format_choice import OWN_FORMAT, named_format
from anyquant_plugins.models.checkpoint.report import CheckpointReport
from anyquant_plugins.models.checkpoint.sources import model_folder
from anyquant_plugins.models.checkpoint.sources.local_paths import without_local_paths
from anyquant_plugins.models.checkpoint.sources.source import (
    Source,
    copy_files,
    find_source,
    left_out_notices,
    read_source,
)
from anyquant_plugins.models.json_files import read_object
from anyquant_plugins.models.libraries.timm_and_diffusers.components import (
    MODEL_INDEX,
    check_no_code,
    components_of,
)
from anyquant_plugins.models.policy.problems import Problems, merged

Run = Callable[..., CheckpointReport]

# These are quantized, by library. Any other model, such as a VAE, is small and easily harmed.
_QUANTIZED = {
    "transformers": re.compile(r"(\w+_)?text_encoder(_\d+)?"),
    "diffusers": re.compile(r"(\w+_)?(unet|transformer|prior|controlnet)(_\d+)?"),
}
_FOR_ONE_MODEL = ("adapter", "activations", "kv_cache", "size", "imatrix", "include", "seq_len")
# Text encoders get only these arguments, so they keep the default scheme, which is safe.
_FOR_ALL = ("shard_size", "dry_run", "backend", "scheduler", "workers", "progress")
_VARIANT = re.compile(r"(?<=model)\.\w+(?=\.safetensors$)")


def quantize_pipeline(
    run: Run, arguments: Mapping[str, Any], scratch: Path | None
) -> CheckpointReport:
    """Quantize a pipeline, given ``quantize_checkpoint`` and its arguments.

    A dry run has a ``scratch`` folder for downloads.
    """
    output = Output.of(arguments["output"], arguments["force"])
    _check_options(arguments, output)
    outline = scratch if arguments["max_loss"] is None else None  # A goal needs the weights.
    source = find_source(
        arguments["source"], True, outline, arguments["revision"], scratch=scratch, whole=True
    )
    check_no_code(source.path)
    index = without_local_paths(read_object(source.path / MODEL_INDEX))
    listed = components_of(index, source.name)
    chosen = _chosen(listed, arguments["ignore"], source)
    parts = {name: _component(source, name) for name in listed}
    kept = {name: part for name, part in parts.items() if name not in chosen}
    copies = {path.name: path for path in source.side_files}
    copies |= {
        f"{name}/{file}": path for name in kept for file, path in _files_of(kept[name]).items()
    }
    inputs = [path for part in parts.values() for path in part.path.iterdir()]
    output = replace(output, inputs=InputFiles([source.path / MODEL_INDEX, *inputs]))
    problems = Problems(arguments["dry_run"])
    with problems.noting():
        output.check()
        output.check_apart_from(source)
    notices = [notice for part in kept.values() for notice in left_out_notices(part)]

    def run_into(folder: Path) -> dict[str, CheckpointReport]:
        return {
            name: run(parts[name].path, folder / name, **_options(listed[name][0], arguments))
            for name in chosen
        }

    if arguments["dry_run"]:
        reports = run_into(output.path)
    else:
        named = {key: x for key, x in arguments.items() if isinstance(x, str | int | float)}
        with Workspace(output, source, named | {"force": None}).entered() as workspace:
            # This keeps the folder after an interruption, so that the model's own run can resume.
            (workspace.progress / "start.done").write_text("1", encoding="utf-8")
            reports = run_into(workspace.progress)
            copy_files(copies, workspace.new)
            (workspace.new / MODEL_INDEX).write_bytes(json.dumps(index, indent=2).encode())
            for name in chosen:
                (workspace.progress / name / model_folder.MANIFEST).unlink()
                (workspace.progress / name).rename(workspace.new / name)
            notices += workspace.publish()
    report = _joined(reports, kept)
    return replace(
        report,
        source=source.name,
        output=str(output.path),
        notices=tuple(merged([*report.notices, *notices])),
        problems=(*problems.messages, *report.problems),
        loading_code=_loading_code({name: listed[name] for name in chosen}, output.path),
    )


def _check_options(arguments: Mapping[str, Any], output: Output) -> None:
    is_own = named_format(output.path, arguments["format"]) in (None, OWN_FORMAT)
    if output.as_file or not is_own or arguments["runtime"] not in (None, OWN_FORMAT):
        raise OptionError(f"a pipeline is written as a folder, in the {OWN_FORMAT} format")
    flags = [f"--{name.replace('_', '-')}" for name in _FOR_ONE_MODEL if arguments[name]]
    if isinstance(scheme := arguments["scheme"], Recipe | Path) or str(scheme).endswith(".toml"):
        flags.append("--recipe")
    if flags:
        raise OptionError(
            f"{flags[0]} does not apply to a whole pipeline; drop it, or name one model's subfolder"
        )


def _chosen(listed: Mapping[str, tuple[str, str]], ignore: Any, source: Source) -> list[str]:
    """Return the components to quantize. Denoisers are last, since they may take long."""
    ignored = [ignore] if isinstance(ignore, str) else ignore
    if unknown := [name for name in ignored if name not in listed]:
        raise OptionError(
            f"for a pipeline, --ignore takes one of {some_of(list(listed), 10)}, not {unknown[0]!r}"
        )
    chosen = [
        name
        for library, pattern in _QUANTIZED.items()
        for name, (own, _) in listed.items()
        if own == library and pattern.fullmatch(name) and name not in ignored
    ]
    if not chosen or listed[chosen[-1]][0] != "diffusers":
        raise CheckpointError(
            f"{source.name} has no denoiser to quantize; name the subfolder of one of its models"
        )
    return chosen


def _component(pipeline: Source, name: str) -> Source:
    prefix = f"{name}/"
    remote = [x.removeprefix(prefix) for x in pipeline.remote_files if x.startswith(prefix)]
    part = Source(f"{pipeline.name.rstrip('/')}/{name}", pipeline.path / name, tuple(remote))
    if not part.names:
        raise SourceNotFoundError(f"{pipeline.name} lacks {prefix}, which its {MODEL_INDEX} lists")
    return part


def _files_of(part: Source) -> dict[str, Path]:
    """Return the files of a component that is kept, by their names in the output."""
    if part.config is None:
        return part.carried_files
    weights = {shard.path.name: shard.path for shard in part.shards}
    if index := model_folder.index_among(part.names):
        return part.carried_files | weights | {index: part.path / index}
    if len(weights) > 1:
        raise CheckpointError(f"{part.name} holds {some_of(list(weights))}, and no plain index")
    # A variant, such as model.fp16.safetensors, would need its own argument to be loaded.
    return part.carried_files | {_VARIANT.sub("", name): path for name, path in weights.items()}


def _options(library: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    own = {"format": OWN_FORMAT, "force": True}
    if library != "diffusers":
        return {name: arguments[name] for name in _FOR_ALL} | own
    dropped = ("source", "output", "revision", "ignore", "announce", "options")
    options = {name: value for name, value in arguments.items() if name not in dropped}
    return {**options, **arguments["options"], **own}


def _joined(
    reports: Mapping[str, CheckpointReport], kept: Mapping[str, Source]
) -> CheckpointReport:
    """Return the last denoiser's report, with the layers and the sizes of the whole pipeline."""
    floats = {name: read_source(part) for name, part in kept.items() if part.config is not None}
    copied = sum(model.nbytes for model in floats.values())
    nbytes = copied + sum(own.output_bytes for own in reports.values())
    values = sum(info.size for model in floats.values() for info in model.tensors.values()) + sum(
        8 * own.output_bytes / (own.overall_bits_per_weight or 8) for own in reports.values()
    )
    layers = [replace(x, name=f"{n}/{x.name}") for n, own in reports.items() for x in own.layers]
    sizes = [(prod(layer.shape), layer.bits_per_weight) for layer in layers]
    skipped = {f"{n}/{x}": why for n, own in reports.items() for x, why in own.skipped.items()}
    return replace(
        [*reports.values()][-1],
        source_bytes=copied + sum(own.source_bytes for own in reports.values()),
        output_bytes=nbytes,
        bits_per_weight=sum(n * bits for n, bits in sizes) / max(sum(n for n, _ in sizes), 1),
        overall_bits_per_weight=8 * nbytes / max(values, 1),
        layers=tuple(layers),
        skipped=dict.fromkeys(floats, "component that is copied as it is") | skipped,
        notices=tuple(f"{name}: {x}" for name, own in reports.items() for x in own.notices),
        problems=tuple(f"{name}: {x}" for name, own in reports.items() for x in own.problems),
        advice=None,
        packed_loading_code=None,
    )


def _loading_code(chosen: Mapping[str, tuple[str, str]], folder: Path) -> str:
    """Every model computes in float32, in which diffusers builds them."""
    classes = {"DiffusionPipeline", *(kind for own, kind in chosen.values() if own == "diffusers")}
    lines = ["import anyquant as aq", "import torch"]
    lines.append(f"from diffusers import {', '.join(sorted(classes))}")
    for name, (library, kind) in chosen.items():
        path = str(folder / name)
        if library == "diffusers":
            lines.append(f"{name} = {kind}.from_config({kind}.load_config({path!r}))")
            lines.append(f"{name} = aq.load_model({name}, {path!r}).eval()")
        else:
            lines.append(f"{name} = aq.load_pretrained({path!r}, dtype=torch.float32)")
    given = ", ".join([*(f"{name}={name}" for name in chosen), "dtype=torch.float32"])
    return "\n".join(
        [*lines, f"pipeline = DiffusionPipeline.from_pretrained({str(folder)!r}, {given})"]
    )
