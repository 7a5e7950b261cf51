"""Selects the files of a repository that a source needs."""

import mmap
import re
from pathlib import Path, PurePosixPath

import anyquant as aq
from anyquant.errors import some_of
from anyquant_plugins.models.checkpoint.sources.model_folder import (
    INDEX,
    PYTORCH,
    PYTORCH_INDEX,
    WEIGHTS,
    read_index,
)
from anyquant_plugins.models.checkpoint.sources.side_files import is_side_file
from anyquant_plugins.models.checkpoint.sources.source import checkpoint_files
from anyquant_plugins.models.formats.detection import ONNX_FOLDER
from anyquant_plugins.models.hub.address import SINGLE_FILE_SUFFIXES, Address
from anyquant_plugins.models.hub.snapshot import Snapshot
from anyquant_plugins.models.libraries.peft import WEIGHT_FILES as ADAPTER_WEIGHTS
from anyquant_plugins.models.libraries.timm_and_diffusers.components import pipeline_files

# Matches the protobuf bytes before an ONNX external data file's name, and captures its length.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?)([\x00-\x7f])")


def files_inside(address: Address, snapshot: Snapshot) -> list[str]:
    """Return the relative path of every file in the folder that the address names."""
    prefix = address.prefix
    return [name.removeprefix(prefix) for name in snapshot.sizes if name.startswith(prefix)]


def folder_files(address: Address, snapshot: Snapshot) -> list[str]:
    """Return the folder's side files and weights, preferring safetensors to PyTorch's files."""
    prefix, inside = address.prefix, files_inside(address, snapshot)
    if address.path and not inside:
        raise aq.SourceNotFoundError(
            f"{address.repository} has no file or folder {address.path}"
            + _alternatives(address, snapshot)
        )

    def fetch(name: str) -> Path:
        snapshot.require([prefix + name])
        return snapshot.folder / prefix / name

    if address.is_pipeline:
        return [prefix + name for name in pipeline_files(inside, fetch, str(address))]
    needed = checkpoint_files(inside, fetch, str(address))
    adapters = [name for name in ADAPTER_WEIGHTS if name in needed]
    needed = [name for name in needed if name not in adapters[1:]]
    own = [name.lower() for name in needed if "/" not in name and name not in adapters]
    if not any(name.endswith((WEIGHTS, INDEX)) for name in own):
        if PYTORCH in inside:
            needed.append(PYTORCH)
        elif PYTORCH_INDEX in inside:
            needed += [PYTORCH_INDEX, *read_index(fetch(PYTORCH_INDEX)).values()]
        elif not adapters:
            raise aq.SourceNotFoundError(
                f"{address} holds no {WEIGHTS} file and no {PYTORCH}"
                + _alternatives(address, snapshot)
            )
    return [prefix + name for name in dict.fromkeys(needed)]


def _alternatives(address: Address, snapshot: Snapshot) -> str:
    """Return a hint for an error message that lists other sources in the repository."""
    paths = set()
    for name in snapshot.sizes:
        folder, _, file = name.rpartition("/")
        if file.lower().endswith(SINGLE_FILE_SUFFIXES):
            paths.add(name)
        elif file.lower().endswith(WEIGHTS) or file in (PYTORCH, PYTORCH_INDEX):
            paths.add(folder)
    nearest_first = sorted(paths, key=lambda path: (not path.startswith(address.path), path))
    sources = [f"{address.repository}/{path}".removesuffix("/") for path in nearest_first]
    return f"; name a file or folder that it has, such as {some_of(sources, 3)}" if paths else ""


def external_data(name: str, snapshot: Snapshot) -> list[str]:
    """Return the repository's files that hold the external data of a downloaded ONNX model."""
    path = snapshot.folder / name
    if path.suffix.lower() != ".onnx" or not path.stat().st_size:
        return []
    # Searching needs neither the onnx extra nor the memory for a parsed model.
    locations = set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for entry in _ONNX_LOCATION.finditer(data):
            low, high = entry.groups()
            length = (low[0] & 0x7F) + (high[0] << 7) if low else high[0]
            locations.add(data[entry.end() : entry.end() + length].decode(errors="replace"))
    beside = {str(PurePosixPath(name).parent / place.replace("\\", "/")) for place in locations}
    return sorted(beside & snapshot.sizes.keys())


def files_beside_graph(name: str, snapshot: Snapshot) -> list[str]:
    """Return the config, tokenizer, processor or voice settings that belong to an ONNX file."""
    path = PurePosixPath(name)
    if path.suffix.lower() != ".onnx" or snapshot.is_offline:
        return []
    folders = path.parents[: 2 if path.parent.name.lower() == ONNX_FOLDER else 1]
    near = (other for other in map(PurePosixPath, snapshot.sizes) if other.parent in folders)
    voice = PurePosixPath(f"{name}.json")
    return [str(other) for other in near if other == voice or is_side_file(other.name)]
