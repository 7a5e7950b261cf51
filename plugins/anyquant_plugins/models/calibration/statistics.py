"""The Hessian and other statistics of a group's inputs, accumulated over the batches."""

from collections.abc import Iterable, Sequence

from anyquant.common.arrays import Array, clamp, namespace
from anyquant_plugins.models.calibration.layer_method import Inputs
from anyquant_plugins.models.calibration.runner import Capture

_GRAM_BLOCK = 512
_TINY = 2.0**-60


def gram(x: Array) -> Array:
    """Return ``x.T @ x``. The blocks below the diagonal are mirrored rather than computed."""
    xp, half = namespace(x), x.shape[1] // 2
    if x.shape[1] <= _GRAM_BLOCK:
        return x.T @ x
    left, right = x[:, :half], x[:, half:]
    corner = left.T @ right
    top, bottom = (
        xp.concat([gram(left), corner], axis=1),
        xp.concat([corner.T, gram(right)], axis=1),
    )
    return xp.concat([top, bottom])


def summarize(captures: Sequence[Capture], most_rows: int) -> Inputs | None:
    """Return input statistics: ``amax`` of all rows, the rest of about ``most_rows`` of them."""
    batches = [capture.rows for capture in captures if capture.rows is not None]
    if not (count := sum(rows.shape[0] for rows in batches)):
        return None
    xp, step = namespace(batches[0]), -(-count // most_rows)
    amax = xp.max(xp.stack([xp.max(xp.abs(x), axis=0) for x in batches if x.shape[0]]), axis=0)
    # The step is odd, so that it does not keep landing on the first token of a window.
    sample = xp.concat([rows[:: step | 1, :] for rows in batches])
    return Inputs(amax, xp.mean(xp.abs(sample), axis=0), gram(sample) / sample.shape[0])


class Mean:
    """The mean of the batches' means, each weighted by its batch's size."""

    value: Array | None = None
    _size = 0

    def add(self, mean: Array | None, size: int) -> None:
        if mean is not None:
            self._size += size
            before = mean if self.value is None else self.value
            self.value = before + (mean - before) * (size / self._size)


class Regression:
    """Accumulates the Hessian and the drift, which fit a group to the original model's outputs."""

    def __init__(self, weights: Sequence[Array]) -> None:
        self._weights, self.count = weights, 0
        self._hessian: Array = 0
        # This sums error^T x. The error is the output's for a single layer, and else the input's.
        self._cross: Array = None

    def add(self, now: Capture, original: Capture | None, importance: Array | None) -> None:
        assert now.rows is not None
        xp, x, error = namespace(now.rows), now.rows, None
        if original is not None:
            error = original.rows - x
            if self._by_output:
                error = error @ self._weights[0].T
            if original.residual is not None and now.residual is not None:
                error = error + (original.residual - now.residual)
            if importance is None and original.energy is not None:
                # The residual is normalized next, so each token is weighted by 1 / its mean square.
                importance = 1 / clamp(original.energy, low=_TINY)
        if importance is not None:
            root = xp.sqrt(importance)[:, None]
            x, error = x * root, None if error is None else error * root
        self._hessian, self.count = self._hessian + gram(x), self.count + x.shape[0]
        if error is not None:
            self._cross = error.T @ x if self._cross is None else self._cross + error.T @ x

    @property
    def _by_output(self) -> bool:
        return len(self._weights) == 1

    @property
    def hessian(self) -> Array:
        return self._hessian / self.count

    def drifts(self) -> Iterable[Array | None]:
        if self._cross is None:
            return [None] * len(self._weights)
        cross = self._cross / self.count
        return [cross] if self._by_output else [weight @ cross for weight in self._weights]
