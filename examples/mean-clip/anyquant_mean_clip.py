"""The ``mean_clip`` observer: clip each block at a multiple of its mean magnitude."""

from dataclasses import dataclass

import anyquant as aq
from anyquant import extend as ax


@dataclass(frozen=True)
class MeanClip(ax.Calibrator):
    multiple: float = 8.0

    def __post_init__(self) -> None:
        if not isinstance(self.multiple, int | float) or not 1 <= self.multiple <= 1000:
            raise aq.OptionError(f"multiple must be from 1 to 1000, not {self.multiple!r}")

    def measure(self, blocks: ax.Blocks) -> ax.Statistics:
        xp = ax.namespace(blocks.rows)
        sizes = ax.replace(xp.abs(blocks.rows), xp.isnan(blocks.rows), 0)
        count = xp.sum(xp.astype(~xp.isnan(blocks.rows), xp.float32), axis=1)
        mean = xp.sum(sizes / ax.clamp(count, low=1)[:, None], axis=1)  # a plain sum overflows
        return {"count": count, "mean": mean, "peak": xp.max(sizes, axis=1)}

    def merge(self, first: ax.Statistics, second: ax.Statistics) -> ax.Statistics:
        count = first["count"] + second["count"]
        mean = sum(part["mean"] * (part["count"] / ax.clamp(count, 1)) for part in (first, second))
        return {"count": count, "mean": mean, "peak": ax.clamp(first["peak"], low=second["peak"])}

    def choose(self, statistics: ax.Statistics, scheme: aq.Scheme) -> aq.Params:
        mean = ax.clamp(statistics["mean"], high=3e38 / self.multiple)  # within float32
        limit = ax.clamp(mean * self.multiple, high=statistics["peak"])
        return ax.params_from_range(-limit, limit, scheme)


@aq.hookimpl
def anyquant_observers(register: ax.Register) -> None:
    register("mean_clip", lambda: MeanClip)
