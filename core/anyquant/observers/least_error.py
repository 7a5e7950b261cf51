"""The ``mse`` observer, which runs the ``mse`` scale search on a histogram."""

from dataclasses import dataclass

from anyquant.methods.blocks import Blocks
from anyquant.methods.mse import mse
from anyquant.observers.calibrator import Statistics
from anyquant.observers.histogram import Histogram, HistogramCalibrator
from anyquant.observers.sample import Sample
from anyquant.scheme import Params, Scheme


@dataclass(frozen=True)
class LeastError(HistogramCalibrator):
    """Chooses the positive scale with the least squared error."""

    def choose(self, statistics: Statistics, scheme: Scheme) -> Params:
        return Sample.choose(Histogram(**statistics), scheme, Sample.least_error)

    def choose_once(self, blocks: Blocks) -> Params:
        return mse(blocks, negative_scales=False)
