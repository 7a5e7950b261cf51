"""The processes that share one calibration, each of which has some of the batches."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from anyquant.common.arrays import Array

Result = TypeVar("Result")


class Ranks:
    """This base class is a process on its own. Every rank makes the same calls, in one order.

    Each rank also runs the first batch, so that all find the same structure in the model. Only the
    first rank counts it.
    """

    rank, count = 0, 1

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value. Arrays may come back on the host."""
        return [value]

    def add_up(self, array: Array) -> None:
        """Replace a contiguous array by the sum of every rank's, in place."""

    def first(self, compute: Callable[[], Result]) -> Result:
        """Return what the first rank computes."""
        result: Result = self.gather(None if self.rank else compute())[0]
        return result

    @property
    def skipped(self) -> int:
        """The number of leading batches that another rank counts."""
        return min(self.rank, 1)


ALONE = Ranks()
RANKS = ContextVar("anyquant_ranks", default=ALONE)
