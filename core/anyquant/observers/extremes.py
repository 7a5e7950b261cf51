"""Observers that keep only each block's lowest and highest value."""

from dataclasses import dataclass

from anyquant.common.arrays import FLOAT32_MAX, Array, clamp, flatten, namespace
from anyquant.common.options import check_number
from anyquant.definition.scales import params_from_range
from anyquant.methods.blocks import Blocks
from anyquant.methods.minmax import convention_of
from anyquant.observers.calibrator import Calibrator, Statistics
from anyquant.scheme import Params, Scheme


def extremes_of(blocks: Blocks) -> Statistics:
    return {"low": flatten(blocks.range.low), "high": flatten(blocks.range.high)}


def merge_extremes(first: Statistics, second: Statistics) -> Statistics:
    xp = namespace(first["low"])
    return {
        "low": xp.minimum(first["low"], second["low"]),
        "high": xp.maximum(first["high"], second["high"]),
    }


@dataclass(frozen=True)
class MinMax(Calibrator):
    """Chooses params that cover the whole range of the values seen."""

    convention: str = "amax"
    scale_rule: str | None = None

    def __post_init__(self) -> None:
        convention_of(self.convention, self.scale_rule)

    def measure(self, blocks: Blocks) -> Statistics:
        return extremes_of(blocks)

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        return merge_extremes(first, second)

    def choose(self, statistics: Statistics, scheme: Scheme) -> Params:
        convention = convention_of(self.convention, self.scale_rule)
        return params_from_range(statistics["low"], statistics["high"], scheme, convention)


@dataclass(frozen=True)
class MovingAverage(Calibrator):
    """Keeps an exponential moving average of each batch's minimum and maximum.

    ``averaging_constant`` is the weight of a new batch. Merged observers are weighted by their
    number of batches.
    """

    order_matters = True
    averaging_constant: float = 0.01

    def __post_init__(self) -> None:
        share = self.averaging_constant
        share = check_number("averaging_constant", share, lambda c: 0 < c <= 1, "in (0, 1]")
        object.__setattr__(self, "averaging_constant", share)

    def measure(self, blocks: Blocks) -> Statistics:
        extremes = extremes_of(blocks)
        return {**extremes, "batches": namespace(blocks.values).ones_like(extremes["low"])}

    def update(self, statistics: Statistics, batch: Statistics) -> Statistics:
        return _blend(statistics, batch, self.averaging_constant)

    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        return _blend(first, second, second["batches"] / (first["batches"] + second["batches"]))

    def join(self, first: Statistics, second: Statistics) -> Statistics:
        return {**first, **merge_extremes(first, second)}

    def choose(self, statistics: Statistics, scheme: Scheme) -> Params:
        return params_from_range(statistics["low"], statistics["high"], scheme)


def _blend(first: Statistics, second: Statistics, share: Array | float) -> Statistics:
    xp, blended = namespace(first["low"]), {"batches": first["batches"] + second["batches"]}
    for end in ("low", "high"):
        # Halving the values and clamping the result between them prevents overflow.
        a, b = first[end] * 0.5, second[end] * 0.5
        # The inner clamp keeps a compiler from fusing the product and the sum into one rounding.
        change = clamp((b - a) * share, high=FLOAT32_MAX)
        blended[end] = clamp(a + change, xp.minimum(a, b), xp.maximum(a, b)) * 2
    return blended
