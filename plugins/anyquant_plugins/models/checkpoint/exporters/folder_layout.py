"""The layout of a model folder: safetensors shards, their index, and the side files."""

import json
from collections.abc import Callable
from typing import Any

from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec, safetensors_layout
from anyquant.storage.spans import FileLayout
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.record import record_metadata
from anyquant_plugins.models.checkpoint.sources import model_folder
from anyquant_plugins.models.checkpoint.sources.side_files import side_content


def folder_layout(
    plan: Plan,
    stem: str,
    specs_of: Callable[[TensorInfo], dict[str, ArraySpec]],
    metadata_of: Callable[[list[TensorInfo]], dict[str, str]] = lambda _: {"format": "pt"},
    **config_changes: Any,
) -> dict[str, FileLayout]:
    """Return the layout of each file of a model folder, by name.

    The weights go in ``<stem>.safetensors``, or in numbered shards with an index. The source's side
    files and the subfolders that it needs are copied.

    Args:
        plan: the plan to write.
        stem: the start of the weight files' names, such as ``"model"``.
        specs_of: a function that returns the arrays that a planned tensor is stored as, by name.
        metadata_of: a function that returns a shard's safetensors metadata, given its tensors.
        **config_changes: the keys to set in the source's config, if it has one.
    """
    specs = {info.name: specs_of(info) for info in plan.tensors}
    shards: list[list[TensorInfo]] = [[]]
    total = filled = 0
    for info in plan.tensors:
        size = sum(spec.nbytes for spec in specs[info.name].values())
        if shards[-1] and filled + size > plan.shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(info)
        total, filled = total + size, filled + size

    layouts, places = {}, dict[str, str]()
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        name, own = f"{stem}{part}{model_folder.WEIGHTS}", {i.name: specs[i.name] for i in shard}
        record = record_metadata(plan) if number == 1 else {}
        layouts[name] = safetensors_layout(own, metadata_of(shard) | record)
        places.update({array: name for arrays in own.values() for array in arrays})
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        layouts[f"{stem}{model_folder.INDEX}"] = _json_file(index)
    for name, path in plan.checkpoint.source.carried_files.items():
        if name != model_folder.CONFIG:
            layouts[name] = FileLayout(side_content(path))
    if plan.checkpoint.config is not None:
        layouts[model_folder.CONFIG] = _json_file({**plan.checkpoint.config, **config_changes})
    return layouts


def _json_file(value: dict[str, Any]) -> FileLayout:
    return FileLayout(json.dumps(value, indent=2).encode() + b"\n")
