"""A calibrated run's results, kept on disk for writing the output and for resuming."""

import json
from collections.abc import Mapping
from pathlib import Path

from anyquant.common.arrays import Array
from anyquant.storage.atomic_files import staged
from anyquant.storage.saving import save
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.plan.job import digest
from anyquant_plugins.models.checkpoint.sources.native import read_native
from anyquant_plugins.models.checkpoint.sources.source import Source

Values = Mapping[str, Array | QuantizedTensor]


class ResultStore:
    """Stores each key's tensors in a file of their own, which is written atomically.

    The attempts at a loss goal share a folder, and each has its own ``attempt`` text.
    """

    def __init__(self, folder: Path, attempt: str = "") -> None:
        self._folder, self._prefix = folder, attempt and f"{digest(ascii(attempt).encode())}-"
        self._notices = folder / f"{self._prefix}notices.json"

    def has(self, key: str) -> bool:
        return self._path(key).exists()

    def write(self, key: str, values: Values) -> None:
        save(self._path(key), values)

    def read(self, key: str) -> Values:
        path = self._path(key)
        checkpoint = read_native(Source(str(path), path))
        assert checkpoint is not None
        return {name: checkpoint.read(name) for name in checkpoint.tensors}

    def keep_notices(self, notices: list[str]) -> list[str]:
        """Add these notices to those that earlier runs stored, and return them all."""
        earlier = json.loads(self._notices.read_bytes()) if self._notices.exists() else []
        merged = list(dict.fromkeys([*earlier, *notices]))
        if merged != earlier:
            with staged(self._notices) as new:
                new.write_text(json.dumps(merged))
        return merged

    def _path(self, key: str) -> Path:
        return self._folder / f"{self._prefix}{digest(ascii(key).encode())}.done"
