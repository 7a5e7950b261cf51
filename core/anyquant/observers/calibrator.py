"""``Calibrator``, the base class that a new observer implements."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from anyquant.common.arrays import Array, Shape, namespace
from anyquant.methods.blocks import Blocks
from anyquant.scheme import Params, Scheme

Statistics = dict[str, Array]
"""A calibrator's statistics: named arrays, each with one row per block."""


class Calibrator(ABC):
    """Measures batches and chooses params. Subclass it to add an observer.

    The constructor takes the observer's options. A calibrator keeps no state and modifies no
    argument: an ``Observer`` holds the statistics, checks the input and saves them. Each statistic
    is an array with one row per block, and its other axes never grow. Statistics may depend on the
    scheme's blocks, but not on its element format.

    Attributes:
        order_matters: set it to True if the params depend on the order of the batches, or on how
            the data is split into batches.
    """

    order_matters: ClassVar[bool] = False

    @abstractmethod
    def measure(self, blocks: Blocks) -> Statistics:
        """Return the statistics of one batch."""

    @abstractmethod
    def merge(self, first: Statistics, second: Statistics) -> Statistics:
        """Return the combined statistics of two parts of the data."""

    @abstractmethod
    def choose(self, statistics: Statistics, scheme: Scheme) -> Params:
        """Return params for ``scheme``, as one-dimensional arrays with an entry per block."""

    def update(self, statistics: Statistics, batch: Statistics) -> Statistics:
        """Return the statistics with a later batch's added. Override it only if order matters."""
        return self.merge(statistics, batch)

    def join(self, first: Statistics, second: Statistics) -> Statistics:
        """Combine two chunks of one batch. Override it only if the statistics count batches."""
        return self.merge(first, second)

    def choose_once(self, blocks: Blocks) -> Params:
        """Return params for one whole tensor. ``aq.quantize(method=...)`` calls this."""
        flat = self.choose(self.measure(blocks), blocks.scheme)
        return unflatten(flat, blocks.scheme, blocks.scale_shape)


def unflatten(flat: Params, scheme: Scheme, shape: Shape) -> Params:
    """Reshape flat params to the grid of blocks.

    The params of block-quantized scales depend on that shape, so they are dropped, to be refitted.
    """
    stale: dict[str, Any] = {
        f"{part}_params": None
        for part, storage in scheme.parts.items()
        if storage is not None and not storage.per_tensor
    }
    shaped = flat.map(lambda part: namespace(part).reshape(part, shape))
    return dataclasses.replace(shaped, **stale)
