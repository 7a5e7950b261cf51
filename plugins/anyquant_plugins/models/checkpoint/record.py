"""The record, in an output's metadata, of what was done to each tensor and of its error.

An exporter stores a blank of the record's final size, so that sizes and offsets are known before
any tensor is computed. The writer fills it in last. The manual's page on verifying has the format.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

from anyquant.errors import FileFormatError
from anyquant_plugins.models.checkpoint.plan.plan import Plan

RECORD_KEY = "anyquant.record"
_VERSION, _BLANK = "1", "blank anyquant record"
_ENTRY_BYTES = 35
# The sums of a rounded tensor come from kernels, whose last digits must not reach the file.
_DECIMALS = {
    "rounded": 1,
    "adjusted": 1,
    "calibrated": 4,
    "rescaled": 4,
    "rewritten": 4,
    "added": 4,
}


class RecordEntry(NamedTuple):
    """A tensor's treatment, its mean squared error in decibels, and its largest error."""

    treatment: str
    mse_db: float
    max_error: float

    @classmethod
    def of(cls, treatment: str, mse: float, max_error: float) -> "RecordEntry":
        return cls(treatment, 10 * math.log10(mse) if mse else -math.inf, max_error)

    @property
    def precision_db(self) -> float:
        """The most by which the stored ``mse_db`` can differ from a new measurement."""
        return 0.5 * 10.0 ** -_DECIMALS[self.treatment] + 2e-4

    def __str__(self) -> str:
        decimals = _DECIMALS[self.treatment]
        return f"{self.treatment},{self.mse_db:z.{decimals}f},{self.max_error:.5e}"


def record_metadata(plan: Plan) -> dict[str, str]:
    """Return the metadata that an exporter stores, as ASCII, to reserve room for the record.

    It is empty if the run quantizes nothing itself. In a ``FileLayout`` it belongs in the head of
    the first file.
    """
    stored = plan.checkpoint.tensors
    if all(stored[info.name].scheme for info in plan.quantized):
        return {}
    room = sum(len(_quoted(info.name)) + _ENTRY_BYTES for info in plan.tensors)
    return {RECORD_KEY: _BLANK.ljust(room)}


def record_text(plan: Plan, entries: Mapping[str, str]) -> str:
    """Return the record of the entries that are not empty, in the plan's order."""
    names = (info.name for info in plan.tensors if entries.get(info.name))
    return ";".join([_VERSION, *(f"{_quoted(name)}={entries[name]}" for name in names)])


def parse_record(text: str | None) -> dict[str, RecordEntry] | None:
    """Return the entries by tensor name, or None if there is no record of a known version."""
    version, *items = (text or "").rstrip().split(";")
    if version != _VERSION:
        return None
    entries = {}
    for item in items:
        name, _, fields = item.partition("=")
        try:
            treatment, mse_db, max_error = fields.split(",")
            _DECIMALS[treatment]  # This raises for an unknown treatment.
            entries[unquote(name)] = RecordEntry(treatment, float(mse_db), float(max_error))
        except (KeyError, ValueError):
            raise FileFormatError(f"The output's record is damaged at {item!r:.80}") from None
    return entries


def _quoted(name: str) -> str:
    return quote(name, errors="replace")
