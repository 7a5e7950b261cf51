"""The ``percentile`` observer, which clips at a nearest-rank percentile."""

from dataclasses import dataclass
from decimal import Decimal

from anyquant.common.arrays import Array, clamp, device_of, flatten, namespace
from anyquant.common.options import check_number
from anyquant.definition.counting import OCTAVES, Binning
from anyquant.definition.scales import params_from_range
from anyquant.methods.blocks import Blocks
from anyquant.observers.calibrator import Statistics
from anyquant.observers.histogram import Histogram, HistogramCalibrator
from anyquant.scheme import Params, Scheme


def check_percentile(option: str, value: object) -> float:
    return check_number(option, value, lambda percentile: 0 <= percentile <= 100, "in [0, 100]")


@dataclass(frozen=True)
class Percentile(HistogramCalibrator):
    """Clips at a percentile of the magnitudes or, for an asymmetric scheme, of each tail.

    If that percentile is 0, as it can be in sparse data, it is taken among the nonzero values.
    """

    percentile: float = 99.9

    def __post_init__(self) -> None:
        object.__setattr__(self, "percentile", check_percentile("percentile", self.percentile))

    def choose(self, statistics: Statistics, scheme: Scheme) -> Params:
        histogram = Histogram(**statistics)
        skipped = self._skipped(histogram.signs, histogram.zeros, scheme.two_sided)
        low, high = histogram.trimmed(skipped[:, None], scheme.two_sided)
        return params_from_range(low[:, 0], high[:, 0], scheme)

    def choose_once(self, blocks: Blocks) -> Params:
        xp, scheme = namespace(blocks.values), blocks.scheme
        octaves = xp.arange(OCTAVES, dtype=xp.int32, device=device_of(blocks.values))
        zero_or_not = Binning(0, clamp(octaves, high=1)[None, :], 2)
        counts = blocks.count_bins(zero_or_not)
        skipped = self._skipped(counts[:, :, 1, 0], counts[:, 0, 0, 0], scheme.two_sided)
        ends = blocks.kernels.trimmed_range(blocks.rows, skipped, scheme.two_sided)
        bounds = [flatten(bound) for bound in blocks.range]
        low, high = (xp.reshape(clamp(end, *bounds), blocks.scale_shape) for end in ends)
        return params_from_range(low, high, scheme)

    def _skipped(self, signs: Array, zeros: Array, two_sided: bool) -> Array:
        """Return how many of each block's outermost values lie beyond the percentile."""
        xp, nonzero = namespace(zeros), signs[:, 0] + signs[:, 1]

        def beyond(count: Array) -> Array:
            # With two tails, each may clip at most half of the values.
            most = clamp(count - 1, low=0) // (2 if two_sided else 1)
            return xp.minimum(_share(count, 1 - Decimal(repr(self.percentile)) / 100), most)

        skipped = beyond(nonzero + zeros)
        on_zero = skipped >= (xp.max(signs, axis=1) if two_sided else nonzero)
        return xp.where(on_zero, beyond(nonzero), skipped)


def _share(count: Array, share: Decimal) -> Array:
    """Return ``floor(count * share)`` by long multiplication, exactly and without overflow."""
    whole, _, digits = f"{share:.12f}".partition(".")
    tens, units, carry = count // 10, count % 10, namespace(count).zeros_like(count)
    for digit in map(int, reversed(digits.rstrip("0"))):
        carry = tens * digit + (units * digit + carry) // 10
    return count * int(whole) + carry
