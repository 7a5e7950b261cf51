"""The protocol of a codec, and the element that stands for one in a scheme."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NoReturn, Protocol, cast, runtime_checkable

from anyquant.common.arrays import Array
from anyquant.common.options import is_integer
from anyquant.errors import SchemeError
from anyquant.formats.rounding import Rounding

LARGEST_LEVEL = 16.0


@runtime_checkable
class Codec(Protocol):
    """A code for whole blocks of values, such as a lattice or a trellis. It must be hashable.

    The default scales give its input a root mean square of 1. Its input is finite, and neither its
    input nor its output is above 16 in magnitude.
    """

    @property
    def name(self) -> str:
        """The name that schemes, messages and files use."""

    @property
    def size(self) -> int:
        """The number of values in a block."""

    @property
    def nbytes(self) -> int:
        """The number of bytes that a block is stored in."""

    def __hash__(self) -> int: ...

    def encode(self, blocks: Array) -> Array:
        """Convert a float32 matrix of shape (blocks, size) to uint8 of shape (blocks, nbytes)."""

    def decode(self, codes: Array) -> Array:
        """Convert a uint8 matrix of shape (blocks, nbytes) to float32 of shape (blocks, size)."""


@dataclass(frozen=True)
class Coded:
    """The element of a scheme that has a codec. Code that rounds single values gets an error."""

    codec: Codec
    # A method that works from ranges maps them to three times the root mean square.
    min, max = -3.0, 3.0

    def __post_init__(self) -> None:
        sizes = self.codec.size, self.codec.nbytes
        if not all(is_integer(size) and size > 0 for size in sizes):
            raise SchemeError(f"a codec's size and nbytes are positive integers, not {sizes}")

    @property
    def name(self) -> str:
        return self.codec.name

    @property
    def bits(self) -> int:
        """The bits per value. This is a fraction for some codecs, but whole blocks fill bytes."""
        bits = Fraction(8 * self.codec.nbytes, self.codec.size)
        return int(bits) if bits.denominator == 1 else cast(int, bits)

    def encode(self, values: Array, rounding: Rounding) -> Array:
        self._refuse()

    def decode(self, codes: Array) -> Array:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise SchemeError(
            f"{self.name} is a codec for blocks of {self.codec.size} values, and this method or "
            "call works on single values"
        )
