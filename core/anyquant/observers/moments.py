"""Running count, minimum, maximum, mean and standard deviation across batches."""

import math
from dataclasses import dataclass

from anyquant.common.arrays import Array, namespace, size_of
from anyquant.methods.blocks import raise_nonfinite
from anyquant.ops.metrics import pieces, unit_for


@dataclass(frozen=True)
class Moments:
    count: int = 0
    low: float = math.inf
    high: float = -math.inf
    mean: float = 0.0
    squares: float = 0.0  # The sum of the squared deviations from the mean.

    @classmethod
    def of(cls, x: Array) -> "Moments":
        moments = cls()
        for chunk in pieces(x):
            xp = namespace(chunk)
            count, low, high = size_of(chunk), float(xp.min(chunk)), float(xp.max(chunk))
            if not math.isfinite(high - low):
                raise_nonfinite(x, "fix the data")
            unit = unit_for(max(-low, high))
            chunk = chunk * (1 / unit)
            # Summing deviations from an estimated mean avoids cancellation in float32.
            guess = xp.mean(chunk)
            deviations = chunk - guess
            drift, squares = float(xp.sum(deviations)), float(xp.sum(deviations * deviations))
            mean, squares = float(guess) + drift / count, max(squares - drift**2 / count, 0)
            moments += cls(count, low, high, mean * unit, squares * unit**2)
        return moments

    def __add__(self, other: "Moments") -> "Moments":
        if not other.count:
            return self
        count, gap = self.count + other.count, other.mean - self.mean
        return Moments(
            count,
            min(self.low, other.low),
            max(self.high, other.high),
            self.mean + gap * other.count / count,
            self.squares + other.squares + gap**2 * self.count * other.count / count,
        )

    @property
    def std(self) -> float:
        return math.sqrt(self.squares / self.count)
