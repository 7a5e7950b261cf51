"""The Hessian and other statistics of a group's inputs, accumulated over the batches."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from anyquant.common.arrays import Array, clamp, device_of, namespace
from anyquant.dispatch.lookup import beside
from anyquant_plugins.models.calibration.layer_method import Inputs
from anyquant_plugins.models.calibration.methods.grid import slices
from anyquant_plugins.models.calibration.ranks import Ranks
from anyquant_plugins.models.calibration.runner import Capture

_PANEL = 256
_TINY = 2.0**-60


class Gram:
    """Sums ``x.T @ x`` in place. Only the panels on and above the diagonal are computed."""

    def __init__(self) -> None:
        self._panels: list[Array] = []
        self.count = 0

    def add(self, x: Array) -> None:
        self.count += x.shape[0]
        for index, part in enumerate(slices(x.shape[1], _PANEL)):
            product = x[:, part].T @ x[:, part.start :]
            if index < len(self._panels):
                self._panels[index] += product
            else:
                self._panels.append(product)

    def join(self, ranks: Ranks) -> None:
        self.count = sum(ranks.gather(self.count))
        for panel in self._panels:
            ranks.add_up(panel)

    def mean(self) -> Array:
        """Return the mean over the rows, and free the sums."""
        xp, width = namespace(self._panels[0]), self._panels[0].shape[1]
        whole = xp.empty((width, width), dtype=xp.float32, device=device_of(self._panels[0]))
        for part in slices(width, _PANEL):
            panel = self._panels.pop(0) / self.count
            whole[part.start :, part], whole[part, part.start :] = panel.T, panel
        return whole


def summarize(
    captures: Sequence[Capture], weight: Array, most_rows: int, ranks: Ranks
) -> Inputs | None:
    """Return input statistics: ``amax`` of all rows, the rest of about ``most_rows`` of them."""
    batches = [own.rows for own in captures if own.rows is not None and own.rows.shape[0]]
    if not (count := sum(ranks.gather(sum(rows.shape[0] for rows in batches)))):
        return None
    xp, step = namespace(weight), -(-count // most_rows)
    peaks = xp.stack([xp.zeros_like(weight[0, :]), *(xp.max(xp.abs(x), axis=0) for x in batches)])
    amax = xp.max(xp.concat([beside(own, weight) for own in ranks.gather(peaks)]), axis=0)
    # The step is odd, so that it does not keep landing on the first token of a window.
    sample = xp.concat([weight[:0, :], *(rows[:: step | 1, :] for rows in batches)])
    ranks.add_up(magnitudes := xp.sum(xp.abs(sample), axis=0))
    (gram := Gram()).add(sample)
    gram.join(ranks)
    return Inputs(amax, magnitudes / gram.count, gram.mean())


class Mean:
    """The mean of the batches' means, each weighted by its batch's size."""

    value: Array | None = None
    _size = 0

    def add(self, mean: Array | None, size: int) -> None:
        if mean is not None:
            self._size += size
            before = mean if self.value is None else self.value
            self.value = before + (mean - before) * (size / self._size)

    def join(self, ranks: Ranks) -> None:
        parts, like = ranks.gather((self.value, self._size)), self.value
        self.value, self._size = None, 0
        for mean, size in parts:
            self.add(mean if mean is None or like is None else beside(mean, like), size)


class Regression:
    """Accumulates the Hessian and the drift, which fit a group to the original model's outputs."""

    def __init__(self, weights: Sequence[Array]) -> None:
        self._weights, self._gram = weights, Gram()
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
        self._gram.add(x)
        if error is not None and self._cross is None:
            self._cross = error.T @ x
        elif error is not None:
            self._cross += error.T @ x

    def join(self, ranks: Ranks) -> None:
        """Add the other ranks' sums. An expert may have had no token on some of them."""
        weight = self._weights[0]
        if any(ranks.gather(self.count)):
            self._gram.add(weight[:0, :])
            self._gram.join(ranks)
        if any(ranks.gather(self._cross is not None)):
            if self._cross is None:
                none = weight[:0, :]
                self._cross = (
                    namespace(weight).zeros_like(weight) if self._by_output else none.T @ none
                )
            ranks.add_up(self._cross)

    @property
    def count(self) -> int:
        return self._gram.count

    @property
    def _by_output(self) -> bool:
        return len(self._weights) == 1

    @cached_property
    def hessian(self) -> Array:
        return self._gram.mean()

    def drifts(self) -> Iterable[Array | None]:
        if self._cross is None:
            return [None] * len(self._weights)
        cross, self._cross = self._cross / self.count, None
        return [cross] if self._by_output else [weight @ cross for weight in self._weights]
