"""Pieces for exporters that write model folders of safetensors shards."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from anyquant.arrays import Array
from anyquant.checkpoint import files
from anyquant.checkpoint.source import Checkpoint
from anyquant.storage.json_text import write_object
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec, write_safetensors

SHARD_BYTES = 5 * 10**9

Arrays = Iterable[tuple[str, Array]]


def write_shards(
    folder: Path,
    stem: str,
    infos: list[TensorInfo],
    specs_of: Callable[[TensorInfo], dict[str, ArraySpec]],
    arrays: Iterator[Arrays],
    metadata_of: Callable[[list[TensorInfo]], dict[str, str]] = lambda _: {"format": "pt"},
) -> None:
    """Write ``stem.safetensors``, or shards and their index. ``arrays`` has an item per tensor."""
    shards: list[list[TensorInfo]] = [[]]
    total = filled = 0
    for info in infos:
        size = sum(spec.nbytes for spec in specs_of(info).values())
        if shards[-1] and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(info)
        total, filled = total + size, filled + size

    places = {}
    for number, shard in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        specs = {name: spec for info in shard for name, spec in specs_of(info).items()}
        contents = (item for group in islice(arrays, len(shard)) for item in group)
        write_safetensors(
            folder / f"{stem}{part}{files.WEIGHTS}", specs, contents, metadata_of(shard)
        )
        places.update(dict.fromkeys(specs, f"{stem}{part}{files.WEIGHTS}"))
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        write_object(folder / f"{stem}{files.INDEX}", index)


def start_folder(folder: Path, checkpoint: Checkpoint, **config_changes: Any) -> None:
    """Create a model folder with the source's side files and its config, changed as given."""
    folder.mkdir()
    for path in checkpoint.source.side_files:
        files.copy_side_file(path, folder)
    if checkpoint.config is not None:
        write_object(folder / files.CONFIG, {**checkpoint.config, **config_changes})
