"""Pairs the tensors of an output with those of its source."""

import math
from dataclasses import replace

from anyquant.common.arrays import Array, namespace, widen
from anyquant.ops.metrics import ErrorTotals
from anyquant.registry.entries import registry
from anyquant_plugins.models.checkpoint.exporters.abilities import RenamesTensors
from anyquant_plugins.models.checkpoint.sources.decoding import decoded
from anyquant_plugins.models.checkpoint.sources.opening import as_model_if_known
from anyquant_plugins.models.checkpoint.sources.pieces import cut, read_piece, row_multiple
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, roles_of
from anyquant_plugins.models.evaluation.results import Pairs

_SHORTEST_FITTED = 16  # With fewer rows or columns, fitted factors would absorb the error itself.
_FITTING_ROUNDS = 30


def comparable(source: Checkpoint, output: Checkpoint) -> Checkpoint:
    """Return the source under a model library's names, if the output is a model folder."""
    return source if output.config is None else as_model_if_known(source)


def renaming_exporter(format: str) -> RenamesTensors | None:
    """Return the format's exporter, if it stores tensors under names of its own."""
    entry = registry().find("exporters", format)
    return entry.value if entry and isinstance(entry.value, RenamesTensors) else None


def in_names_of(source: Checkpoint, output: Checkpoint) -> Checkpoint:
    """Return the output under the source's tensor names, if its format has others."""
    if (exporter := renaming_exporter(output.format)) is None:
        return output
    return exporter.as_source(output, replace(source, roles=roles_of(source))) or output


def pairs_of(source: Checkpoint, output: Checkpoint, name: str) -> Pairs:
    """Yield a tensor's pieces as the source's decoded values and the output's stored ones."""
    multiple = row_multiple(source.tensors[name]) if source.read_rows else None
    shape = output.tensors[name].shape
    is_flattened = shape != source.tensors[name].shape
    for rows in cut(output, name, None if is_flattened else multiple and math.lcm(multiple, 32)):
        original = decoded(read_piece(source, name, rows))
        if is_flattened:
            original = namespace(original).reshape(original, shape)
        yield original, read_piece(output, name, rows)


def equalized_pairs_of(source: Checkpoint, output: Checkpoint, name: str) -> Pairs:
    """Yield a whole layer, with the source's values as equalization scaled them before rounding.

    Equalization multiplies each row and each column by a factor that no file holds, so the
    factors are fitted by alternating least squares.
    """
    stored, original = output.read(name), widen(decoded(source.read(name)))
    xp, matrix = namespace(original), (stored.shape[0], -1)
    before, after = xp.reshape(original, matrix), xp.reshape(widen(decoded(stored)), matrix)
    if min(before.shape) >= _SHORTEST_FITTED:
        products, squares, columns = before * after, before * before, xp.ones_like(before[0, :])
        for _ in range(_FITTING_ROUNDS):
            rows = _factors(products @ columns, squares @ columns**2)
            columns = _factors(rows @ products, rows**2 @ squares)
        before = before * rows[:, None] * columns
    yield xp.reshape(before, stored.shape), stored


def _factors(products: Array, squares: Array) -> Array:
    """Divide the sums. Values that were all rounded to zero are an error, not a factor of zero."""
    xp = namespace(products)
    is_known, ones = (products > 0) & (squares > 0), xp.ones_like(products)
    return xp.where(is_known, products, ones) / xp.where(is_known, squares, ones)


def errors_of(pairs: Pairs) -> ErrorTotals:
    totals = ErrorTotals()
    for original, stored in pairs:
        totals.add(original, stored)
    return totals
