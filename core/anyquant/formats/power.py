"""Formats that have only an exponent, which are often used for scales."""

import math
from dataclasses import dataclass

from anyquant.common.arrays import FLOAT32_MAX, Array, clamp, floats, lookup, namespace, replace
from anyquant.common.options import is_integer
from anyquant.errors import SchemeError
from anyquant.formats.floating import binade_of
from anyquant.formats.rounding import Rounding


@dataclass(frozen=True)
class PowerOfTwo:
    """A format whose codes stand for ``2 ** (code - bias)``. The default is E8M0.

    The code of all ones is NaN. There is no zero and no sign, so zero and negative values are
    encoded as the smallest value.
    """

    bits: int = 8
    bias: int = 127

    def __post_init__(self) -> None:
        if whole := is_integer(self.bits) and is_integer(self.bias):
            object.__setattr__(self, "bits", int(self.bits))
            object.__setattr__(self, "bias", int(self.bias))
        fits = whole and 2 <= self.bits <= 8 and self.bias <= 149
        if not (fits and -126 <= self.max_exponent <= 127):
            raise SchemeError(
                f"PowerOfTwo(bits={self.bits!r}, bias={self.bias!r}) needs 2 to 8 bits, "
                "and values that float32 holds"
            )

    @property
    def name(self) -> str:
        usual = self.bias == (1 << (self.bits - 1)) - 1
        return f"e{self.bits}m0{'' if usual else f'b{self.bias}'}"

    @property
    def nan_code(self) -> int:
        """The code of NaN."""
        return (1 << self.bits) - 1

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest value."""
        return self.nan_code - 1 - self.bias

    @property
    def min(self) -> float:
        return math.ldexp(1, -self.bias)

    @property
    def max(self) -> float:
        return math.ldexp(1, self.max_exponent)

    def __repr__(self) -> str:
        return f"<PowerOfTwo {self.name}: 2^{-self.bias} to 2^{self.max_exponent}>"

    def encode(self, values: Array, rounding: Rounding) -> Array:
        xp, nan = namespace(values), namespace(values).isnan(values)
        held = clamp(replace(values, nan, 0), self.min, min(2 * self.max, FLOAT32_MAX))
        binade, power = binade_of(held, -self.bias, self.max_exponent)
        power = replace(power, power == 0, math.inf)  # Some libraries flush subnormals to 0.
        # The quotient lies between 1 and 2, so rounding to even sends a tie up.
        steps = rounding.to_integer(clamp(held / power, low=1))
        codes = binade + xp.astype(steps, xp.int32) - 1
        if rounding.overflow == "saturate":
            nan = nan | xp.isinf(values) if rounding.keep_infinity else nan
            codes = clamp(codes, high=self.nan_code - 1)
        return replace(codes, nan, self.nan_code)

    def decode(self, codes: Array) -> Array:
        powers = [math.ldexp(1, code - self.bias) for code in range(self.nan_code)]
        return lookup(floats((*powers, math.nan), codes), codes)
