"""Second moments of a group's inputs, summed over the batches."""

from collections.abc import Iterable, Sequence

from anyquant.common.arrays import Array, clamp, namespace
from anyquant.models.calibration.layer_method import Inputs
from anyquant.models.calibration.runner import Capture

_GRAM_BLOCK = 512
_TINY = 2.0**-60


def gram(x: Array) -> Array:
    """``x.T @ x``, with the blocks below the diagonal mirrored rather than computed."""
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
    """Extremes over all rows; moments over ``most_rows`` of them, spread over the batches."""
    batches = [capture.rows for capture in captures if capture.rows is not None]
    if not (count := sum(rows.shape[0] for rows in batches)):
        return None
    xp, step = namespace(batches[0]), -(-count // most_rows)
    amax = xp.max(xp.stack([xp.max(xp.abs(x), axis=0) for x in batches if x.shape[0]]), axis=0)
    # An odd step, so that it does not keep landing on the first token of a window.
    sample = xp.concat([rows[:: step | 1, :] for rows in batches])
    return Inputs(amax, xp.mean(xp.abs(sample), axis=0), gram(sample) / sample.shape[0])


class Regression:
    """Sums for fitting a group's weights, on its present inputs, to the original outputs."""

    def __init__(self, weights: Sequence[Array]) -> None:
        self._weights, self.count = weights, 0
        self._hessian: Array = 0
        self._cross: Array = None  # of the error in the inputs, or in a lone layer's output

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
                # A norm follows the sum, so a token's errors count against its size.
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
