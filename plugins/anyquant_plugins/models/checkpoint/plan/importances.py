"""Estimates without data how much the error of each of a layer's inputs matters."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from anyquant.common.arrays import Array, namespace
from anyquant_plugins.models.checkpoint.sources.decoding import floats_of
from anyquant_plugins.models.checkpoint.sources.pieces import read_pieces
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

_ORDINARY_PEAK = 4  # The largest of a column's normal values is about this many deviations.


class Inputs(NamedTuple):
    """What is known of a layer's inputs.

    Attributes:
        gain: the tensor of the norm that produces them, if there is one.
        bias: that norm's bias.
        shift: what the norm adds to its stored gain.
        axis: the axis of the layer's weight that they lie along.
    """

    gain: str | None = None
    bias: str | None = None
    shift: int = 0
    axis: int = -1


class EstimatedImportances(Mapping[str, Array]):
    """A weight for each input of each layer, which is computed only when it is needed.

    It is the input's mean square if every normalized value had a mean square of 1. An input that
    meets an outlying weight counts for much more, as those make huge activations.
    """

    def __init__(self, source: Checkpoint, layers: Mapping[str, Inputs]) -> None:
        self._source, self._layers = source, layers

    def __getitem__(self, name: str) -> Array:
        inputs, importance = self._layers[name], self._of_peaks(name)
        if inputs.gain is not None:
            squares = (floats_of(self._source.read(inputs.gain)) + inputs.shift) ** 2
            if inputs.bias is not None:
                squares = squares + floats_of(self._source.read(inputs.bias)) ** 2
            # A small gain often belongs to a channel with huge values, which must still count.
            importance = importance * (squares + (namespace(squares).median(squares) / 4 or 1))
        return namespace(importance).nan_to_num(importance)

    def _of_peaks(self, name: str) -> Array:
        axis, peaks, energy = self._layers[name].axis, 0, 0.0
        for piece in read_pieces(self._source, name, 1 if axis == -1 else None):
            xp = namespace(values := floats_of(piece))
            rows = xp.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])
            with xp.errstate(all="ignore"):  # Quantizing will name a value that is not finite.
                energy += float(xp.einsum("ij,ij->", rows, rows)) / self._source.tensors[name].size
            peaks = xp.maximum(peaks, xp.maximum(rows.max(axis=0), -rows.min(axis=0)))
        with xp.errstate(all="ignore"):
            return 1 + xp.minimum(peaks / (_ORDINARY_PEAK * energy**0.5 or 1), 100) ** 4

    def __contains__(self, name: object) -> bool:
        return name in self._layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)
