"""Everything that decides a run's bytes, as values that can be stored and sent."""

import hashlib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from anyquant.checkpoint.exporters.exporter import SHARD_BYTES, Samples
from anyquant.checkpoint.plan.calibration_request import CalibrationRequest
from anyquant.checkpoint.sources import model_folder as files
from anyquant.dispatch.selection import host
from anyquant.errors import file_access
from anyquant.models.recipe import Recipe
from anyquant.scheme import Scheme
from anyquant.storage.descriptions import describe

_WEIGHT_SUFFIXES = (files.WEIGHTS, files.INDEX, ".bin", ".pt", ".pth", ".npy", ".npz", ".gguf")


@dataclass(frozen=True)
class Job:
    format: str
    as_file: bool
    scheme: Recipe | None
    method: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    activations: Scheme | None = None
    calibration: CalibrationRequest | Samples | None = None
    ignore: tuple[str, ...] = ()
    include: tuple[str, ...] = ()
    shard_size: int = SHARD_BYTES
    backend: str | None = None
    device: Any = None

    def description(self) -> dict[str, Any]:
        return {each.name: _described(getattr(self, each.name)) for each in fields(self)}


def _described(value: Any) -> Any:
    match value:
        case None | bool() | int() | float():
            return value
        case Scheme():
            return f"{value} {digest(repr(describe(value)).encode())[:8]}"
        case Recipe():
            return _described([value.scheme, *value.rules.items()])
        case CalibrationRequest():
            text = value.corpus and digest(value.corpus.fingerprint().encode())
            return [text, value.samples, value.seq_len, value.observer, value.bits]
        case dict():
            return {str(key): _described(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_described, value))
    if hasattr(value, "shape"):
        return digest(host().to_buffer(host().adopt(value)))
    return str(value)


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def source_state(root: Path) -> dict[str, list[int]]:
    """The length and times of each file that decides the weights. Hashing would take too long."""
    with file_access("read", root):
        if not root.is_dir():
            return {root.name: _state(root)}
        names = [path.name for path in root.iterdir() if _is_of_the_model(path.name.lower())]
        index = files.index_among(names)
        names += files.read_index(root / index).values() if index else ()
        return {name: _state(root / name) for name in sorted(names) if (root / name).exists()}


def _is_of_the_model(name: str) -> bool:
    return name.endswith(_WEIGHT_SUFFIXES) or files.is_model_file(Path(name))


def _state(path: Path) -> list[int]:
    found = path.stat()
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]
