"""Formats given as a list of values."""

import math
from array import array
from dataclasses import dataclass, field
from itertools import pairwise

from anyquant.common.arrays import Array, flatten, floats, lookup, namespace
from anyquant.errors import OptionError, SchemeError
from anyquant.formats.rounding import Rounding


@dataclass(frozen=True)
class Codebook:
    """A format given as a table of values, such as NF4. A code is an index into the table.

    Encoding takes the nearest value, and the lower one in a tie.

    Args:
        values: 2 to 65536 finite numbers, ascending and distinct in float32.
        name: the name that schemes and messages show.
    """

    values: tuple[float, ...]
    name: str = field(default="codebook", compare=False)

    def __post_init__(self) -> None:
        try:
            values = tuple(array("f", map(float, self.values)))
        except (TypeError, ValueError, OverflowError) as error:
            raise SchemeError(f"a codebook is a sequence of numbers: {error}") from None
        if not 2 <= len(values) <= 2**16 or not all(map(math.isfinite, values)):
            raise SchemeError("a codebook needs 2 to 65536 finite values")
        if any(low >= high for low, high in pairwise(values)):
            raise SchemeError("a codebook's values must be distinct in float32, and ascending")
        object.__setattr__(self, "values", values)

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def min(self) -> float:
        return self.values[0]

    @property
    def max(self) -> float:
        return self.values[-1]

    def __repr__(self) -> str:
        return f"<Codebook {self.name}: {len(self.values)} values, {self.min:g} to {self.max:g}>"

    def encode(self, values: Array, rounding: Rounding) -> Array:
        if rounding.mode != "nearest_even":
            raise OptionError(
                f"a codebook takes the nearest value; drop rounding={rounding.mode!r}"
            )
        xp = namespace(values)
        midpoints = floats(tuple((a + b) / 2 for a, b in pairwise(self.values)), values)
        codes = xp.searchsorted(midpoints, flatten(values))
        return xp.reshape(xp.astype(codes, xp.int32), values.shape)

    def decode(self, codes: Array) -> Array:
        unused = [math.nan] * (2**self.bits - len(self.values))
        return lookup(floats((*self.values, *unused), codes), codes)
