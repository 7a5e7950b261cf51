"""Appends rows to stored tensors. docs/files.md specifies the folder.

Each array has a raw file, and a manifest says how much of it counts. New rows are written behind
the old ones, and the manifest is replaced only once they are on the disk.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from anyquant.common.arrays import Array
from anyquant.common.text_files import user_path
from anyquant.dispatch.lookup import host
from anyquant.errors import (
    DTypeError,
    FileFormatError,
    OptionError,
    OutputExistsError,
    SchemeError,
    ShapeError,
    file_access,
    naming,
)
from anyquant.storage.atomic_files import flush_names, staged
from anyquant.storage.json_text import parse_object
from anyquant.storage.layout import (
    TensorInfo,
    file_metadata,
    file_specs,
    parts_of,
    tensor_from,
    tensors_in,
)
from anyquant.storage.regular_files import map_file, open_regular
from anyquant.storage.safetensors import ArraySpec, is_shape
from anyquant.storage.saving import stored_arrays, tensor_info

_MANIFEST, _LOCK, _VERSION = "anyquant-rows.json", ".anyquant-rows.lock", 1
_SHARED = "centre"  # This tensor of a collection belongs to all its rows.


@dataclass
class _Folder:
    path: Path
    specs: dict[str, ArraySpec]
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "_Folder":
        with open_regular(path / _MANIFEST) as file:
            record = parse_object(file.read(), path / _MANIFEST)
        match record:
            case {"version": 1, "arrays": dict(arrays), "metadata": dict(metadata)} if all(
                isinstance(text, str) for text in metadata.values()
            ):
                return cls(path, {name: _spec(own, path) for name, own in arrays.items()}, metadata)
        raise FileFormatError(f"{path / _MANIFEST} is damaged, or needs a newer anyquant")

    def commit(self) -> None:
        record = {"version": _VERSION, "arrays": self.specs, "metadata": self.metadata}
        flush_names(self.path)
        with staged(self.path / _MANIFEST) as new:
            new.write_text(json.dumps(record), "ascii")
        flush_names(self.path)

    def file(self, name: str) -> Path:
        return self.path / f"array-{sorted(self.specs).index(name)}.bin"

    def memory(self, name: str) -> memoryview:
        return map_file(self.file(name), self.specs[name].nbytes)


def _spec(entry: Any, path: Path) -> ArraySpec:
    match entry:
        case [str(dtype), shape] if is_shape(shape):
            with suppress(DTypeError):
                if (spec := ArraySpec(dtype, tuple(shape))).itemsize:
                    return spec
    raise FileFormatError(f"{path / _MANIFEST} has an array without a valid dtype and shape")


def read_tensors(
    path: str | os.PathLike[str], *, mmap: bool = False
) -> Iterator[tuple[str, Any]] | None:
    if not (path := user_path(path)).is_dir() or not (path / _MANIFEST).exists():
        return None
    folder = _Folder.read(path)

    def read(name: str) -> Array:
        memory = folder.memory(name)
        return host().from_buffer(memory if mmap else bytearray(memory), *folder.specs[name])

    return ((info.name, tensor_from(info, read)) for info in tensors_in(folder))


def append(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Add rows to the tensors of a folder, which the first call creates. ``load`` reads it.

    The old rows are not rewritten, and a call that fails or is killed adds nothing. Several
    processes may append and load at once.

    Args:
        path: the folder.
        tensors: quantized tensors or arrays by name, each joined along its first axis. Every call
            gives the same names. The ``"centre"`` of a collection is stored once, and must match.

    Raises:
        OutputExistsError: ``path`` is a file, or a folder that holds something else.
        OptionError: the names or the centre differ from the stored ones.
        SchemeError: a scheme differs, or has a scale that the new rows would have to share.
        ShapeError: a tensor has no rows to join, or its other axes differ.
        DTypeError: a value is no tensor, or its dtype differs.
        FileFormatError: the folder is damaged.
        FileAccessError: the folder cannot be written.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> for count in (3, 2):
        ...     aq.append("rows", {"x": aq.quantize(np.ones((count, 8), np.float32), "int4-row")})
        >>> aq.load("rows", mmap=True)["x"].shape
        (5, 8)
    """
    from filelock import FileLock

    if not isinstance(tensors, Mapping) or not all(isinstance(name, str) for name in tensors):
        raise DTypeError("append takes a mapping from names to tensors, such as {'vectors': q}")
    new = {name: tensor_info(name, value) for name, value in sorted(tensors.items())}
    for info in new.values():
        with naming(f"tensor {info.name!r}"):
            _check_extensible(info)
    # These raise for what no file can hold, before the folder is made.
    file_metadata([*new.values()])
    sum(spec.nbytes for spec in file_specs([*new.values()]).values())
    with file_access("write", path := user_path(path)):
        _check_ours(path)
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / _LOCK):
            if not (path / _MANIFEST).exists():  # From now on, the folder is known to be ours.
                _Folder(path, {}, {}).commit()
            _extend(_Folder.read(path), new, tensors)


def _extend(before: _Folder, new: dict[str, TensorInfo], tensors: Mapping[str, Any]) -> None:
    old = {info.name: info for info in tensors_in(before)}
    if old and old.keys() != new.keys():
        raise OptionError(f"{before.path} holds {sorted(old)}, so it cannot take {sorted(new)}")
    joined = [_joined(old[name], info) if old else info for name, info in new.items()]
    after, writes = _Folder(before.path, file_specs(joined), file_metadata(joined)), []
    for name, info in new.items():
        held = _bits(old[name]) if old else dict.fromkeys(_bits(info), 0)
        for (key, bits), array in zip(
            held.items(), stored_arrays(info, tensors[name]), strict=True
        ):
            data = host().to_buffer(host().adopt(array))
            memory = before.memory(key) if old else memoryview(b"")
            if old and name == _SHARED:
                if memory != data:
                    raise OptionError("the centre differs; pass like= to quantize_vectors")
                continue
            if spare := bits % 8:  # The last byte keeps its bits, and takes the first new ones.
                number = int.from_bytes(data, "little") << spare | memory[-1] % 2**spare
                size = after.specs[key].nbytes - bits // 8
                data = memoryview(number.to_bytes(size + 1, "little"))[:size]
            writes.append((after.file(key), bits // 8, data))
    for path, offset, data in writes:
        with path.open("r+b" if old else "wb") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    after.commit()


def _check_ours(path: Path) -> None:
    if path.is_file():
        raise OutputExistsError(
            f"{path} is a file, which cannot grow in place; start a folder with "
            "aq.append(folder, aq.load(file, mmap=True))"
        )
    names = [entry.name for entry in path.iterdir()] if path.exists() else []
    if not (path / _MANIFEST).exists() and any(not n.startswith(".anyquant-rows") for n in names):
        raise OutputExistsError(f"{path} holds other files; append to a new or empty folder")


def _check_extensible(info: TensorInfo) -> None:
    if not info.shape:
        raise ShapeError("a scalar has no rows")
    if (scheme := info.scheme) is None:
        return
    runs_along_rows = scheme.has_runs and len(info.shape) + scheme.run_axis == 0
    if runs_along_rows or (scheme.scaled and scheme.block_shape(info.shape)[0] != 1):
        raise SchemeError(f"rows in {scheme} are coded together; use a scheme such as int8-row")
    for part in parts_of(info).values():
        _check_extensible(part)


def _joined(old: TensorInfo, new: TensorInfo) -> TensorInfo:
    with naming(f"tensor {old.name!r}"):
        if old.scheme != new.scheme:
            raise SchemeError(
                f"it is stored as {old.scheme or 'an array'}, not as {new.scheme or 'an array'}"
            )
        if old.dtype != new.dtype:
            raise DTypeError(f"it is stored from {old.dtype}, not from {new.dtype}")
        if old.shape[1:] != new.shape[1:] or not old.shape:
            raise ShapeError(f"rows of shape {new.shape} cannot follow those of shape {old.shape}")
    rows = old.shape[0] + (0 if old.name == _SHARED else new.shape[0])
    return replace(old, shape=(rows, *old.shape[1:]))


def _bits(info: TensorInfo) -> dict[str, int]:
    """Return how many bits are used in each of a tensor's arrays."""
    if info.scheme is None:
        return {info.name: 8 * info.nbytes}
    parts = {key: bits for part in parts_of(info).values() for key, bits in _bits(part).items()}
    return {f"{info.name}:codes": int(info.size * info.scheme.element.bits), **parts}
