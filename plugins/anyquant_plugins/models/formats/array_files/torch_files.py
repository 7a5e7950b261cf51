"""Reads ``torch.save`` files with Torch's weights-only loader, which runs no pickled code."""

import pickle
import re
import threading
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

import anyquant as aq
from anyquant.common.arrays import dtype_name
from anyquant.errors import file_access, is_out_of_memory, naming, some_of
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import is_shape

_WRAPPERS = ("state_dict", "model_state_dict", "model", "module")
_DEEPEST = 32
# The pages of a mapped file stay resident once read, so it is mapped afresh after this many bytes.
_MOST_RESIDENT = 1 << 25


class FileCache:
    """Keeps one file of a checkpoint open at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._path: Path | None = None
        self._contents = _Contents(0)
        self._mapped, self._touched = False, 0

    def contents(self, path: Path, reading: int = 0) -> "_Contents":
        if path != self._path or (self._mapped and self._touched >= _MOST_RESIDENT):
            with file_access("read", path), naming(str(path)):
                self._path, self._contents = None, _Contents(path.stat().st_size)
                self._mapped, self._touched = _can_map(path), 0
                self._contents.gather(_load(path, self._mapped), path.stem)
            self._path = path
        self._touched += reading
        return self._contents


class TorchFile:
    def __init__(self, path: Path, cache: FileCache) -> None:
        self.path, self._cache = path, cache
        contents = cache.contents(path)
        self.tensors: dict[str, TensorInfo] = {}
        for name, tensor in contents.tensors.items():
            with naming(f"{path}: {name!r}"):
                self.tensors[name] = _described(name, tensor, path.stat().st_size)
        if not self.tensors:
            raise aq.FileFormatError(f"{path} holds no tensors")
        if others := contents.others:
            message = f"{path}: only its weights are read, not {some_of(map(repr, others), 4)}"
            warnings.warn(message, aq.AnyquantWarning, stacklevel=1)

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        info = self.tensors[name]
        piece = info if rows is None else info.first_rows(len(rows))
        shape, size = piece.shape, piece.nbytes
        with self._cache.lock:
            contents = self._cache.contents(self.path, size)
        tensor = contents.tensors.get(name)
        if tensor is None or (tensor.shape, dtype_name(tensor.dtype)) != (info.shape, info.dtype):
            raise aq.FileFormatError(f"{self.path} changed while it was being read")
        # NumPy allocates, because Torch's aligned allocations fragment the heap and raise the peak.
        data = np.empty(size, np.uint8)
        if size:
            copy = torch.from_numpy(data).view(tensor.dtype).reshape(shape)
            copy.copy_(tensor.detach() if rows is None else _rows(tensor.detach(), info, rows))
        return data.view(getattr(ml_dtypes, info.dtype, info.dtype)).reshape(shape)


def _rows(tensor: torch.Tensor, info: TensorInfo, rows: range) -> torch.Tensor:
    if tensor.ndim <= 2 or tensor.is_contiguous():
        return tensor.reshape(info.rows, *info.shape[1:][-1:])[rows.start : rows.stop]
    return tensor[torch.unravel_index(torch.arange(rows.start, rows.stop), info.shape[:-1])]


def _can_map(path: Path) -> bool:
    """Return whether the file is an uncompressed zip archive, which Torch can memory-map.

    Files from before PyTorch 1.6 are not zip archives. A TorchScript program raises an error.
    """
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, RuntimeError, ValueError) as error:
        raise aq.FileFormatError(f"the archive is truncated or damaged: {error}") from None
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise aq.FileFormatError("the file is a TorchScript program; save the model's state_dict()")
    return all(member.compress_type == zipfile.ZIP_STORED for member in members)


def _load(path: Path, mapped: bool) -> object:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # Unpickling damaged bytes can raise any error.
        if is_out_of_memory(error):
            error.add_note(f"This was while reading {path}, which is too large or damaged.")
            raise
        refused = isinstance(error, pickle.UnpicklingError)
        if pickled := refused and re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise aq.FileFormatError(
                f"the file holds a pickled {pickled[1]}, and pickled code is never run; "
                "unless the file is truncated, save the model's state_dict() alone"
            ) from None
        # Torch's message is not shown, because it advises turning weights_only off.
        cause = "Torch's weights-only loader rejects it" if refused else repr(error)[:200]
        raise aq.FileFormatError(
            f"the file is truncated, damaged or not from torch.save: {cause}"
        ) from None


def _described(name: str, tensor: torch.Tensor, length: int) -> TensorInfo:
    if tensor.is_quantized:
        raise aq.FileFormatError(
            "the tensor is already quantized, by Torch; use the original model"
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise aq.FileFormatError(
            "the tensor is sparse, nested or without data; save a dense tensor"
        )
    info = TensorInfo(name, tuple(tensor.shape), dtype_name(tensor.dtype))
    try:
        fits = is_shape(list(info.shape)) and info.nbytes <= length
    except aq.DTypeError:
        raise aq.FileFormatError(f"anyquant cannot read dtype {info.dtype}") from None
    if not fits:
        raise aq.FileFormatError(f"the shape {info.shape} exceeds the file's {length:,} bytes")
    return info


class _Contents:
    """The tensors of a file by dotted name, and the names of its other entries."""

    def __init__(self, length: int) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.others: list[str] = []
        # A pickle can refer to one container many times, so the file's size bounds the walk.
        self._entries_left = length

    def gather(self, saved: object, stem: str) -> None:
        """Collect the tensors in a loaded object.

        Only the model is taken from a training checkpoint. A lone tensor is named ``stem``.
        """
        if isinstance(saved, Mapping):
            wrappers = [key for key in _WRAPPERS if isinstance(saved.get(key), Mapping)]
            if wrappers:
                self.others += [str(key) for key in saved if key != wrappers[0]]
                saved = saved[wrappers[0]]
        self._add(saved, () if isinstance(saved, Mapping | list | tuple) else (stem,))

    def _add(self, value: object, keys: tuple[str, ...]) -> None:
        self._entries_left -= 1
        if len(keys) > _DEEPEST or self._entries_left < 0:
            raise aq.FileFormatError("the file's containers are nested without end")
        name = ".".join(keys)
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                self._add(item, (*keys, str(key)))
        elif not isinstance(value, torch.Tensor):
            self.others.append(name)
        elif self.tensors.setdefault(name, value) is not value:
            raise aq.FileFormatError(f"two of its tensors would be named {name!r}")
