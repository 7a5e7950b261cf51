"""What anyquant needs from a number format."""

from typing import Protocol, runtime_checkable

from anyquant.common.arrays import Array
from anyquant.formats.rounding import Rounding


@runtime_checkable
class Format(Protocol):
    """A hashable set of at most 2**16 values, each with a code in ``range(2**bits)``."""

    @property
    def name(self) -> str: ...

    @property
    def bits(self) -> int: ...

    @property
    def min(self) -> float:
        """The lowest finite value."""

    @property
    def max(self) -> float:
        """The highest finite value."""

    def __hash__(self) -> int: ...

    def encode(self, values: Array, rounding: Rounding) -> Array:
        """float32 values, out of range or infinite at times, to int32 codes of the same shape."""

    def decode(self, codes: Array) -> Array:
        """int32 codes to float32 values of the same shape."""
