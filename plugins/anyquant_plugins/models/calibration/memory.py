"""The results of an interrupted calibration, from which the next one goes on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from anyquant.common.arrays import Array
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.calibration.ranks import Ranks
from anyquant_plugins.models.calibration.runner import Group


class Memory:
    """The results of an interrupted run on the same model and data. This base class has none."""

    def factors(self, group: Group, choose: Callable[[], Array | None]) -> Array | None:
        """Return the group's stored equalization factors, or else those that ``choose`` finds."""
        return choose()

    def weight(self, name: str) -> QuantizedTensor | None:
        """Return a layer's stored result, or None. ``calibrate`` yields it without input params."""
        return None

    def bias(self, name: str, tuned: Array | None) -> Array | None:
        """Store a layer's ``tuned`` bias and return it. Given None, return any stored one."""
        return tuned


@dataclass
class SharedMemory(Memory):
    """Gives every rank the answers of the first rank's memory."""

    own: Memory
    ranks: Ranks

    def factors(self, group: Group, choose: Callable[[], Array | None]) -> Array | None:
        return self.ranks.first(partial(self.own.factors, group, choose))

    def weight(self, name: str) -> QuantizedTensor | None:
        return self.ranks.first(partial(self.own.weight, name))

    def bias(self, name: str, tuned: Array | None) -> Array | None:
        return self.ranks.first(partial(self.own.bias, name, tuned))
