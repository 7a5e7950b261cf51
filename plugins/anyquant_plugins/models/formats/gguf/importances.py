"""Reads llama.cpp's importance matrices: the mean square of each input of each layer."""

import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anyquant import CheckpointError, FileFormatError
from anyquant.common.arrays import Shape
from anyquant.storage.regular_files import open_regular
from anyquant.storage.spans import Span
from anyquant_plugins.models.formats.detection import GGUF_MAGIC
from anyquant_plugins.models.formats.gguf.header import parse_header, read_span

Floats = NDArray[np.float32]

_SUMS, _COUNTS = ".in_sum2", ".counts"


def read_importances(path: Path, shapes: Mapping[str, Shape]) -> dict[str, Floats]:
    """Return a matrix for each tensor, with a row for each expert. Rows without data are zero.

    ``shapes`` has the model's tensors by GGUF name. Raise if the file was made for other ones.
    """
    with open_regular(path) as file:
        start = file.read(len(GGUF_MAGIC))
        entries = (
            _from_gguf(path) if start == GGUF_MAGIC else _from_records(path, start + file.read())
        )
    if not all(np.isfinite(values).all() and (values >= 0).all() for values in entries.values()):
        raise FileFormatError(f"{path} is damaged: an importance is negative or not finite")
    matrices, other = {}, f"{path} is the importance matrix of another model"
    for name, values in entries.items():
        if name not in shapes and name == "output.weight":
            continue  # The head is tied to the embedding.
        if name not in shapes:
            raise CheckpointError(f"{other}: this one has no {name}")
        experts, _, width = (1, 1, *shapes[name])[-3:]
        if values.size != experts * width:
            raise CheckpointError(f"{other}: its {name} has {values.size} inputs, not {width}")
        matrices[name] = values.reshape(-1, width)
    # llama-imatrix does not run the blocks that predict further tokens.
    needed = _layers(shapes) - _layers(name for name in shapes if ".nextn." in name)
    if not (covered := _layers(matrices)) >= needed:
        raise CheckpointError(f"{other}: it has {len(covered)} layers, not {len(needed)}")
    return matrices


def _layers(names: Iterable[str]) -> set[str]:
    return {name.split(".")[1] for name in names if name.startswith("blk.")}


def _from_gguf(path: Path) -> dict[str, Floats]:
    header = parse_header(path)

    def read(name: str) -> Floats:
        if (stored := header.tensors.get(name)) is None or stored.type != "f32":
            raise FileFormatError(f"{path} is damaged: it has no float32 tensor {name}")
        return np.frombuffer(read_span(path, Span(header.offsets[name], stored.nbytes)), "<f4")

    names = [name.removesuffix(_SUMS) for name in header.tensors if name.endswith(_SUMS)]
    if not names:
        raise FileFormatError(f"{path} is a GGUF file, but not an importance matrix")
    means: dict[str, Floats] = {}
    for name in names:
        sums, counts = read(name + _SUMS), read(name + _COUNTS)
        if not counts.size or sums.size % counts.size:
            raise FileFormatError(f"{path} is damaged: the sums and counts of {name} do not match")
        means[name] = np.divide(sums.reshape(counts.size, -1), np.maximum(counts, 1)[:, None])
    return means


def _from_records(path: Path, data: bytes) -> dict[str, Floats]:
    """Read the older layout: a count, and then each name, number of calls and vector."""
    entries, position = {}, 4
    try:
        for _ in range(struct.unpack_from("<I", data)[0]):
            (length,) = struct.unpack_from("<I", data, position)
            name, _, count = struct.unpack_from(f"<{length}sII", data, position + 4)
            position += 12 + length
            entries[name.decode()] = np.frombuffer(data, "<f4", count, position)
            position += 4 * count
    except (struct.error, ValueError):
        entries = {}
    if not entries:
        raise FileFormatError(f"{path} is truncated, or is not an importance matrix of llama.cpp")
    return entries
