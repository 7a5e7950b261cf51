"""Checks that statistics read from a file are within the ranges that real data gives."""

from anyquant.common.arrays import FLOAT32_MAX
from anyquant.definition.counting import OCTAVES
from anyquant.observers.calibrator import Calibrator, Statistics
from anyquant.observers.extremes import MinMax, MovingAverage
from anyquant.observers.histogram import HistogramCalibrator
from anyquant.storage.state import check_range


def check_statistics(calibrator: Calibrator, statistics: Statistics, samples: int) -> None:
    """Raise if a statistic is out of range. Only the core's own statistics are checked."""
    if not isinstance(calibrator, MinMax | MovingAverage | HistogramCalibrator):
        return
    ranges: dict[str, tuple[float, float]] = {
        **dict.fromkeys(("low", "high"), (-FLOAT32_MAX, FLOAT32_MAX)),
        **dict.fromkeys(("counts", "faint", "zeros"), (0, samples)),
        "octaves": (0, OCTAVES - 2),  # The last exponent is that of infinity and NaN.
        "batches": (1, FLOAT32_MAX),
    }
    for name in sorted(ranges.keys() & statistics.keys()):
        check_range(name, statistics[name], *ranges[name])
