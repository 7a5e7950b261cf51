"""Checks every stored tensor against the source's and the record, without running a model."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from anyquant.common.arrays import LARGEST_VALUE, Array, namespace, widen
from anyquant.errors import NonFiniteError, ScaleError
from anyquant.ops.metrics import ErrorReport, error
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.record import RecordEntry
from anyquant_plugins.models.checkpoint.sources.runtime import Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.checkpoint.sources.static_scales import runtime_scales
from anyquant_plugins.models.evaluation.tensor_pairs import errors_of, pairs_of

_SAME_ERROR = 1e-4  # Formats that store the reciprocal of a scale decode a little differently.
_CONVERTED_DB = 40  # Converting a quantized tensor at most rounds its scales to bfloat16.


@dataclass
class TensorFindings:
    """The fields of ``Verification`` that the comparison of the tensors fills."""

    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]
    damaged: dict[str, str]
    tensors: dict[str, int]


class _DamageError(Exception):
    """A tensor is not what it should be. The message follows its name."""


def check_tensors(
    source: Checkpoint,
    output: Checkpoint,
    record: Mapping[str, RecordEntry] | None,
    verifier: Verifier | None,
    progress: Progress,
) -> TensorFindings:
    """Compare the output with the source, in the names and layout that the verifier expects."""
    source = source if verifier is None else verifier.expected()
    wanted, stored, scales = source.tensors, output.tensors, runtime_scales(output)
    added = {name: entry for name, entry in (record or {}).items() if entry.treatment == "added"}
    shapes = {name: info.original_shape for name, info in wanted.items() if name in stored}
    names = [name for name, shape in shapes.items() if stored[name].original_shape == shape]
    misshapen, damaged, passed = sorted(shapes.keys() - names), {}, Counter[str]()
    names += sorted((scales | added.keys()) & stored.keys() - wanted.keys())
    done, total = 0, sum(stored[name].size for name in names)
    for name in names:
        progress(name, done, total)
        done += stored[name].size
        try:
            if name not in wanted:
                treatment = _check_scale(name, output.read(name), added.get(name))
            elif record is None or (verifier is not None and verifier.is_rounded(name)):
                treatment = _check_unrecorded(source, output, name)
            else:
                members = [name] if verifier is None else verifier.members(name)
                entries = [record[member] for member in members if member in record]
                treatment = _check_recorded(source, output, name, entries)
            passed[treatment] += 1
        except _DamageError as damage:
            damaged[name] = str(damage)
        except (NonFiniteError, ScaleError) as failure:
            damaged[name] = f"does not decode to finite values: {failure}"
    missing = [name for name in (*wanted, *added) if name not in stored]
    may_add = verifier is not None and verifier.adds_tensors
    unexpected = [name for name in stored if not (may_add or name in wanted or name in scales)]
    return TensorFindings(missing, unexpected, misshapen, damaged, dict(sorted(passed.items())))


def _check_recorded(
    source: Checkpoint, output: Checkpoint, name: str, entries: list[RecordEntry]
) -> str:
    if entries:
        _check_error(_error_of(source, output, name), entries)
        return entries[0].treatment
    if _is_copy(source, output, name):
        return "copied"
    if source.tensors[name].scheme and _error_of(source, output, name).sqnr_db >= _CONVERTED_DB:
        return "converted"
    raise _DamageError("differs from the source's, but the record says that it was copied")


def _check_unrecorded(source: Checkpoint, output: Checkpoint, name: str) -> str:
    if _is_copy(source, output, name):
        return "copied"
    if not {source.tensors[name].dtype, output.tensors[name].dtype} <= LARGEST_VALUE.keys():
        raise _DamageError("is not a float, but differs from the source's")
    _error_of(source, output, name)  # This refuses NaN and infinity.
    return "unchecked"


def _check_scale(name: str, values: Array, entry: RecordEntry | None) -> str:
    xp = namespace(values)
    values = xp.astype(values, xp.float32)
    if name.endswith("scale") and not xp.all(xp.isfinite(values) & (values > 0)):
        raise _DamageError("is not a positive, finite scale")
    if entry is None:
        return "unchecked"
    _check_error(error(xp.zeros_like(values), values), [entry])
    return entry.treatment


def _check_error(measured: ErrorReport, entries: list[RecordEntry]) -> None:
    """Raise unless the error is as recorded. That of a stack lies between those of its members."""
    if any(entry.treatment == "adjusted" for entry in entries):
        return
    largest = max(entry.max_error for entry in entries)
    if not math.isclose(measured.max_error, largest, rel_tol=_SAME_ERROR):
        raise _DamageError(
            f"is up to {measured.max_error:.5g} away from the source's, "
            f"but the record says {largest:.5g}"
        )
    mse_db = RecordEntry.of("", measured.mse, measured.max_error).mse_db
    low = min(entry.mse_db - entry.precision_db for entry in entries)
    high = max(entry.mse_db + entry.precision_db for entry in entries)
    if not low <= mse_db <= high:
        raise _DamageError(
            f"has a mean squared error of {mse_db:.4f} dB against the source's, "
            f"but the record says {entries[0].mse_db:g} dB"
        )


def _error_of(source: Checkpoint, output: Checkpoint, name: str) -> ErrorReport:
    return errors_of(pairs_of(source, output, name)).report()


def _is_copy(source: Checkpoint, output: Checkpoint, name: str) -> bool:
    """Return whether the output holds the source's values, at most cast to its own dtype."""
    original, dtype = source.tensors[name], output.tensors[name].dtype
    for expected, stored in pairs_of(source, output, name) if original.size else ():
        if isinstance(stored, QuantizedTensor):
            return False
        xp = namespace(stored)
        if {original.dtype, dtype} <= LARGEST_VALUE.keys():
            expected, stored = widen(xp.astype(expected, stored.dtype)), widen(stored)
        if not xp.all((expected == stored) | ((expected != expected) & (stored != stored))):
            return False
    return True
