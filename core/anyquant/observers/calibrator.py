"""What the author of an observer writes."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from anyquant.common.arrays import Array, Shape, namespace
from anyquant.methods.blocks import Blocks
from anyquant.scheme import Params, Scheme

Statistics = dict[str, Array]
"""What a calibrator keeps: named arrays, with the blocks along their first axis."""


class Calibrator(ABC):
    """A rule for measuring batches and choosing params. Its constructor takes the options.

    It keeps no state and modifies no argument: an ``Observer`` holds the statistics, checks the
    input and saves them. Each statistic is an array whose first axis is the blocks, and whose
    other axes never grow. Statistics may depend on the scheme's blocks, but not on its element.
    """

    # Declares that the params depend on the order of the batches, and on how the data is split.
    order_matters: ClassVar[bool] = False

    @abstractmethod
    def measure(self, blocks: Blocks) -> Statistics:
        """The statistics of one batch."""

    @abstractmethod
    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        """The statistics of two parts of the data together."""

    @abstractmethod
    def choose(self, statistics: Statistics, scheme: Scheme) -> Params:
        """Flat params, one per block."""

    def update(self, statistics: Statistics, batch: Statistics) -> Statistics:
        """Add a batch that came later. Only a rule that cares about order overrides this."""
        return self.merge(statistics, batch)

    def join(self, first: Statistics, second: Statistics) -> Statistics:
        """The same for two chunks of one batch. Only a rule that counts batches overrides this."""
        return self.merge(first, second)

    def choose_once(self, blocks: Blocks) -> Params:
        """Params for a tensor that is all there, as ``aq.quantize(method=...)`` asks for."""
        flat = self.choose(self.measure(blocks), blocks.scheme)
        return unflatten(flat, blocks.scheme, blocks.scale_shape)


def unflatten(flat: Params, scheme: Scheme, shape: Shape) -> Params:
    """Flat params in the shape of the blocks. Nested blocks follow that shape, so are refitted."""
    stale: dict[str, Any] = {
        f"{part}_params": None
        for part, storage in scheme.parts.items()
        if storage is not None and not storage.per_tensor
    }
    shaped = flat.map(lambda part: namespace(part).reshape(part, shape))
    return dataclasses.replace(shaped, **stale)
