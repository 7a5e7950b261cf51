"""The options and source files that determine a run's output, in a form that can be compared."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from anyquant.dispatch.lookup import host
from anyquant.errors import file_access
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.storage.descriptions import describe
from anyquant.trees.recipe import Recipe
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.plan.calibration_request import CalibrationRequest
from anyquant_plugins.models.checkpoint.plan.plan import SHARD_BYTES, Samples
from anyquant_plugins.models.checkpoint.sources import model_folder, side_files
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.policy.settings import Settings


@dataclass(frozen=True)
class Job:
    """The options of one run. They are sent to cluster workers, and recorded for resuming."""

    format: str
    as_file: bool
    settings: Settings
    calibration: CalibrationRequest | Samples | None = None
    shard_size: int = SHARD_BYTES
    backend: str | None = None
    device: Any = None
    splits_file: bool = False
    mixture: str | None = None
    importance_file: Path | None = None
    requantize: bool = False

    @property
    def exporter(self) -> Exporter:
        return cast(Exporter, registry().get("exporters", self.format))

    @property
    def request(self) -> CalibrationRequest | None:
        """The calibration data, unless it is ``Samples`` that the exporter runs itself."""
        return self.calibration if isinstance(self.calibration, CalibrationRequest) else None

    def description(self) -> dict[str, Any]:
        """Return the options as JSON values, so that a later run can tell if they have changed."""
        values = {**vars(self.settings), **vars(self.settings.budget), **vars(self)}
        del values["settings"], values["budget"]
        return {name: _described(value) for name, value in values.items()}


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
            return [text, value.samples, value.seq_len]
        case Path():
            with file_access("read", value):
                return _state(value)
        case dict():
            return {str(key): _described(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_described, value))
    if hasattr(value, "shape"):
        return digest(host().to_buffer(host().adopt(value)))
    return str(value)


def digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def source_state(source: Source) -> dict[str, list[int]]:
    """Return the size and timestamps of each model file. Hashing the files would take too long."""
    return {
        prefix + name: state
        for prefix, origin in zip(("", "of the adapter, "), source.origins, strict=False)
        for name, state in _states(origin.path).items()
    }


def _states(root: Path) -> dict[str, list[int]]:
    with file_access("read", root):
        if not root.is_dir():
            return {root.name: _state(root)}
        names = [path.name for path in root.iterdir() if _is_of_the_model(path.name.lower())]
        names += model_folder.indexed_files(names, root.joinpath)
        names += side_files.files_in_subfolders(side_files.local_listing(root), root.joinpath)
        return {name: _state(root / name) for name in sorted(names) if (root / name).exists()}


def _is_of_the_model(name: str) -> bool:
    is_named = model_folder.is_model_file(name) or model_folder.is_adapter_file(name)
    return is_named or name.endswith(model_folder.TENSOR_SUFFIXES)


def _state(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
