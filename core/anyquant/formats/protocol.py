"""The protocol that a number format implements."""

from typing import Protocol, runtime_checkable

from anyquant.common.arrays import Array
from anyquant.formats.rounding import Rounding


@runtime_checkable
class Format(Protocol):
    """A number format: a hashable set of at most 2**16 values, each with its own code.

    ``encode`` and ``decode`` treat each value alone. A format whose precision tapers, such as a
    posit, can also have a ``working_max``: the level that scales map a block's largest magnitude
    to, instead of ``max``.
    """

    @property
    def name(self) -> str:
        """The name that schemes, messages and files use."""

    @property
    def bits(self) -> int:
        """The number of bits in a code."""

    @property
    def min(self) -> float:
        """The lowest finite value."""

    @property
    def max(self) -> float:
        """The highest finite value."""

    def __hash__(self) -> int: ...

    def encode(self, values: Array, rounding: Rounding) -> Array:
        """Convert float32 values to int32 codes of the same shape.

        The values may be infinite or outside the format's range.
        """

    def decode(self, codes: Array) -> Array:
        """Convert int32 codes to float32 values of the same shape."""


def working_max(element: Format) -> float | None:
    return getattr(element, "working_max", None)
