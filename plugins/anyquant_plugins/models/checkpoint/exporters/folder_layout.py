"""The layout of a model folder: safetensors shards, their index, and the side files."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec, safetensors_layout
from anyquant.storage.spans import FileLayout
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.record import record_metadata
from anyquant_plugins.models.checkpoint.sources import model_folder
from anyquant_plugins.models.checkpoint.sources.side_files import side_content
from anyquant_plugins.models.json_files import json_bytes

_T = TypeVar("_T")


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
    sizes = {name: sum(spec.nbytes for spec in own.values()) for name, own in specs.items()}
    shards = shards_of(plan.tensors, lambda info: sizes[info.name], plan.shard_bytes)

    layouts, places = {}, dict[str, str]()
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        name, own = f"{stem}{part}{model_folder.WEIGHTS}", {i.name: specs[i.name] for i in shard}
        record = record_metadata(plan) if number == 1 else {}
        layouts[name] = safetensors_layout(own, metadata_of(shard) | record)
        places.update({array: name for arrays in own.values() for array in arrays})
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        layouts[f"{stem}{model_folder.INDEX}"] = json_file(index)
    for name, path in plan.checkpoint.source.carried_files.items():
        if name != model_folder.CONFIG:
            layouts[name] = FileLayout(side_content(path))
    if plan.checkpoint.config is not None:
        layouts[model_folder.CONFIG] = json_file({**plan.checkpoint.config, **config_changes})
    return layouts


def shards_of(tensors: Iterable[_T], size_of: Callable[[_T], int], most: float) -> list[list[_T]]:
    """Divide the tensors, in order, into shards of ``most`` bytes or else of a single tensor."""
    shards, filled = [list[_T]()], 0
    for tensor in tensors:
        if shards[-1] and size_of(tensor) and filled + size_of(tensor) > most:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += size_of(tensor)
    return shards


def json_file(value: dict[str, Any]) -> FileLayout:
    return FileLayout(json_bytes(value))
