"""The results of ``anyquant compare``."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from anyquant.common.arrays import Array, Shape
from anyquant.ops.metrics import ErrorReport, ErrorTotals
from anyquant.storage.layout import TensorInfo
from anyquant.tensor import QuantizedTensor

# Yields a layer's rows a few at a time, as pairs of original and stored values.
Pairs = Iterator[tuple[Array, Array | QuantizedTensor]]


@dataclass(frozen=True)
class MeasuredLayer:
    name: str
    shape: Shape
    scheme: str
    bytes: int
    bits_per_weight: float
    error: ErrorReport


@dataclass(frozen=True)
class Result:
    """The measurements of one quantized checkpoint, or of one scheme that was tried.

    ``error`` covers the weights of all layers. ``pairs(name)`` reads or quantizes a layer again.
    """

    name: str
    bytes: int
    bits_per_weight: float
    overall_bits_per_weight: float
    error: ErrorReport
    layers: list[MeasuredLayer]
    skipped: dict[str, str]  # Maps a tensor's name to the reason.
    pairs: Callable[[str], Pairs]

    @classmethod
    def of(
        cls,
        name: str,
        nbytes: int,
        tensors: Iterable[TensorInfo],
        errors: dict[str, ErrorTotals],
        skipped: dict[str, str],
        pairs: Callable[[str], Pairs],
    ) -> "Result":
        """Build a result from all stored tensors. Those named in ``errors`` are the layers."""
        layers, total, values = [], ErrorTotals(), 0
        for info in tensors:
            values += info.size
            if own := errors.get(info.name):
                stored, bits = str(info.scheme or info.dtype), 8 * info.nbytes / info.size
                layers.append(
                    MeasuredLayer(info.name, info.shape, stored, info.nbytes, bits, own.report())
                )
                total.merge(own)
        bits = 8 * sum(layer.bytes for layer in layers) / total.count
        return cls(name, nbytes, bits, 8 * nbytes / values, total.report(), layers, skipped, pairs)

    @property
    def worst_first(self) -> list[MeasuredLayer]:
        return sorted(self.layers, key=lambda layer: layer.error.sqnr_db)

    @property
    def median_sqnr_db(self) -> float:
        return statistics.median_low(layer.error.sqnr_db for layer in self.layers)


@dataclass(frozen=True)
class Comparison:
    source: str
    source_bytes: int
    written: bool  # True if the only result is a checkpoint, False if schemes were tried.
    results: list[Result]
    notices: list[str]

    @property
    def skipped(self) -> dict[str, list[str]]:
        """The skipped tensors of all results, grouped by reason."""
        return by_reason(result.skipped for result in self.results)

    def as_json(self) -> dict[str, Any]:
        results = [
            {
                "name": result.name,
                "bytes": result.bytes,
                "bits_per_weight": result.bits_per_weight,
                "overall_bits_per_weight": result.overall_bits_per_weight,
                "error": asdict(result.error),
                "layers": [asdict(layer) for layer in result.layers],
                "skipped": result.skipped,
            }
            for result in self.results
        ]
        sizes = {"source": self.source, "source_bytes": self.source_bytes}
        return {**sizes, "results": results, "notices": self.notices}


def by_reason(skips: Iterable[dict[str, str]]) -> dict[str, list[str]]:
    """Turn mappings from tensor name to reason into one from reason to tensor names."""
    groups: dict[str, dict[str, None]] = defaultdict(dict)
    for skipped in skips:
        for name, reason in skipped.items():
            groups[reason][name] = None
    return {reason: list(names) for reason, names in groups.items()}
