"""What every framework makes of the gradients at its layers' outputs, which it gives as rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from anyquant.common.arrays import Array, namespace
from anyquant_plugins.models.calibration.runner import Capture, Group, Stage

ENOUGH_ROWS = 4096  # A sensitivity is an average, so more rows than this add little.
_EVEN_SHARE = 0.25
_OUTPUT_BLOCK = 1024  # Whole matrices could take several times the memory of the weights.


class OutputHessians:
    """Sums the diagonal blocks of ``rows.T @ rows`` for each layer."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Array]] = {}

    def add(self, name: str, rows: Array) -> None:
        parts = [rows[:, at : at + _OUTPUT_BLOCK] for at in range(0, rows.shape[1], _OUTPUT_BLOCK)]
        earlier = self._sums.get(name) or [0] * len(parts)
        self._sums[name] = [x.T @ x + total for x, total in zip(parts, earlier, strict=True)]

    def finite(self) -> dict[str, list[Array]]:
        return {
            name: own
            for name, own in self._sums.items()
            if all(namespace(x).isfinite(x).all() for x in own)
        }


class TokenImportances:
    """Keeps the squared norm of each token's gradient, by layer and batch."""

    def __init__(self) -> None:
        self._norms = defaultdict[str, list[Array]](list)

    def add(self, name: str, rows: Array) -> None:
        self._norms[name].append((rows**2).sum(1))

    def of_every_batch(self, batches: int) -> dict[str, list[Array]]:
        # One sample of labels is noisy, so a fraction of the mean is added to every token.
        return {
            name: [norm + _EVEN_SHARE * mean for norm in own]
            for name, own in self._norms.items()
            if len(own) == batches and 0 < (mean := namespace(own[0]).concat(own).mean()) < math.inf
        }


class EmbeddingStage(Stage):
    """Calibrates embeddings. ``tied`` gives, for each name, the modules that share its weight.

    An error in a row reaches the loss through the embedding's output. The ``gradients`` there take
    the place of the inputs, since their mean outer product is the Hessian across the row's columns.
    """

    chained = foldable = has_inputs = False

    def __init__(
        self, tied: Mapping[str, Sequence[str]], gradients: Callable[[], Mapping[str, list[Array]]]
    ) -> None:
        self._tied, self._gradients = tied, gradients
        self.groups = [(name,) for name in tied]

    def record(self) -> dict[Group, list[Capture]]:
        return {group: list(self.capture(group)) for group in self.groups}

    def capture(self, group: Group) -> Iterator[Capture]:
        for name in self._tied[group[0]]:
            yield from (Capture(rows, rows, aligned=False) for rows in self._rows.get(name, ()))

    def fold(self, group: Group, factors: Array) -> None:
        return None

    @cached_property
    def _rows(self) -> Mapping[str, list[Array]]:
        return self._gradients()
