"""Reads values from a JSON config, and checks the type of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from anyquant import CheckpointError, FileFormatError


@dataclass(frozen=True)
class JsonValues:
    """The values of a JSON object in the file at ``path``. A null counts as absent."""

    path: Path
    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value < 2**32 or value % 1:
            self._reject(key, "a positive integer" + " or zero" * (not least))
        return int(value)

    def counts(self, key: str, default: list[int]) -> list[int]:
        """Return as many integers as the default has."""
        values = self.items(key) or default
        if len(values) != len(default) or not all(
            type(x) is int and 0 <= x < 2**31 for x in values
        ):
            self._reject(key, f"a list of {len(default)} integers")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**127:
            self._reject(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self._reject(key, "true or false")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key, []), list):
            self._reject(key, "a list")
        return value

    def section(self, key: str) -> "JsonValues":
        if not isinstance(value := self.get(key, {}), dict):
            self._reject(key, "an object")
        return JsonValues(self.path, value)

    def require(self, key: str, *allowed: Any) -> None:
        """Raise unless the key is absent or has a value that llama.cpp implements."""
        if self.get(key, allowed[0]) not in allowed:
            self.refuse(f"{key} = {self.get(key)!r}")

    def refuse(self, what: str) -> NoReturn:
        raise CheckpointError(f"{self.path} has {what}, which llama.cpp does not implement")

    def _reject(self, key: str, wanted: str) -> NoReturn:
        if self.get(key) is None:
            raise FileFormatError(f"{self.path} lacks {key}")
        raise FileFormatError(f"{self.path}: {key} must be {wanted}, not {self.get(key)!r:.80}")
