"""Recognizes NumPy and PyTorch files, alone or as the weights in a model folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import anyquant as aq
from anyquant.common.arrays import LARGEST_VALUE, Array
from anyquant.errors import file_access
from anyquant.storage.layout import TensorInfo
from anyquant.storage.regular_files import open_regular
from anyquant_plugins.models.checkpoint.sources.model_folder import (
    PYTORCH,
    PYTORCH_INDEX,
    read_index,
)
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.detection import GGUF_MAGIC
from anyquant_plugins.models.policy.layers import Role

_NUMPY, _TORCH = (".npy", ".npz"), (".bin", ".pt", ".pth")
_NPY, _ZIP, _PICKLE = b"\x93NUMPY", b"PK", b"\x80"


class ArrayFile(Protocol):
    path: Path
    tensors: dict[str, TensorInfo]

    def read(self, name: str, rows: range | None = None) -> Array: ...


def read_checkpoint(source: Source) -> Checkpoint | None:
    path = source.path
    if path.is_dir():
        return _folder(source)
    suffix = path.suffix.lower()
    if suffix not in _NUMPY + _TORCH:
        return None
    start = _start(path)
    if start.startswith(GGUF_MAGIC) or (start[5:9] == b"\0\0\0{" and not start.startswith(_ZIP)):
        return None  # The file is GGUF or safetensors despite its suffix, so another reader has it.
    if suffix in _TORCH:
        return _checkpoint(source, "pytorch", _pytorch_files([path]))
    _check_start(path, (_NPY, _ZIP), "NumPy")
    from anyquant_plugins.models.formats.array_files.numpy_files import NpyFile, NpzFile

    if start.startswith(_ZIP):
        return _checkpoint(source, "npz", [NpzFile(path)])
    checkpoint = _checkpoint(source, "npy", [NpyFile(path)])
    (info,) = checkpoint.tensors.values()
    if len(info.shape) == 2 and info.size and info.dtype in LARGEST_VALUE:
        checkpoint.roles[info.name] = Role.LINEAR  # The file's name must not decide the role.
    return checkpoint


def _folder(source: Source) -> Checkpoint | None:
    with file_access("read", source.path):
        names = {p.name.lower(): p.name for p in source.path.iterdir() if p.name[0] != "."}
    if not names.keys() & {PYTORCH, PYTORCH_INDEX} or any(
        name.endswith(".safetensors") and name != "adapter_model.safetensors" for name in names
    ):
        return None
    if source.quantization:
        return None
    places = {} if PYTORCH in names else read_index(source.path / names[PYTORCH_INDEX])
    shards = sorted(set(places.values())) or [names[PYTORCH]]
    files = dict(zip(shards, _pytorch_files([source.path / name for name in shards]), strict=True))
    for tensor, shard in places.items():
        if tensor not in files[shard].tensors:
            raise aq.FileFormatError(
                f"{files[shard].path} lacks {tensor!r}, which {PYTORCH_INDEX} lists"
            )
    return _checkpoint(source, "pytorch", list(files.values()))


def _pytorch_files(paths: list[Path]) -> Sequence[ArrayFile]:
    for path in paths:
        _check_start(path, (_ZIP, _PICKLE), "PyTorch")
    try:
        from anyquant_plugins.models.formats.array_files.torch_files import FileCache, TorchFile
    except ImportError as error:
        raise aq.BackendError(
            f"{paths[0]} is a PyTorch file, and reading it needs the torch extra ({error})"
        ) from error
    cache = FileCache()
    return [TorchFile(path, cache) for path in paths]


def _start(path: Path) -> bytes:
    with open_regular(path) as file:
        return file.read(64)


def _check_start(path: Path, magics: tuple[bytes, ...], kind: str) -> None:
    start = _start(path)
    if not start.startswith(magics):
        raise aq.FileFormatError(f"{path} is not a {kind} file" if start else f"{path} is empty")


def _checkpoint(source: Source, format: str, files: Sequence[ArrayFile]) -> Checkpoint:
    owners: dict[str, ArrayFile] = {}
    for file in files:
        for name in file.tensors:
            if (first := owners.setdefault(name, file)) is not file:
                raise aq.FileFormatError(f"{name!r} is in both {first.path} and {file.path}")

    def read(name: str, rows: range | None = None) -> Array:
        return owners[name].read(name, rows)

    tensors = {name: file.tensors[name] for name, file in owners.items()}
    size = sum(file.path.stat().st_size for file in files)
    return Checkpoint(source, format, tensors, read, size, read_rows=read)
