"""Floating-point formats, rounded exactly without bit casts or half-precision dtypes."""

import math
from dataclasses import dataclass, field

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import FLOAT32_MAX, Array, clamp, floats, lookup, namespace, replace
from anyquant.common.options import is_integer
from anyquant.errors import SchemeError
from anyquant.formats.rounding import Rounding

SPECIALS = ("ieee", "fn", "fnuz", "finite")


@dataclass(frozen=True)
class Float:
    """A floating-point format with a sign bit and subnormals. A code is the bit pattern.

    Args:
        exponent_bits: the width of the exponent field.
        mantissa_bits: the width of the mantissa field. The format has at most 16 bits in all.
        bias: the exponent bias.
        specials: which bit patterns are not finite. With ``"ieee"``, the top exponent holds
            infinity and NaN. With ``"fn"``, an exponent and mantissa of all ones is NaN. With
            ``"fnuz"``, negative zero is NaN. With ``"finite"``, every pattern is a number.
        name: the name that schemes and messages show. By default it describes the layout.
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str = "finite"
    name: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        layout = (self.exponent_bits, self.mantissa_bits, self.bias)
        if self.specials not in SPECIALS:
            raise SchemeError(f"specials cannot be {self.specials!r}; use {', '.join(SPECIALS)}")
        if not all(map(is_integer, layout)) or min(layout[:2]) < 1:
            raise SchemeError(f"a float format needs whole, positive bit counts, not {layout}")
        for name in ("exponent_bits", "mantissa_bits", "bias"):
            object.__setattr__(self, name, int(getattr(self, name)))
        if self.bits > 16 and (*layout, self.specials) != (8, 23, 127, "ieee"):
            raise SchemeError(f"a float format has at most 16 bits, not {self.bits}")
        if not -126 <= self.min_exponent <= self.max_exponent <= 127:
            raise SchemeError(f"the normal values of float format {layout} must fit in float32")
        if not self.name:
            name = f"fp{self.bits}_e{self.exponent_bits}m{self.mantissa_bits}b{self.bias}"
            object.__setattr__(self, "name", f"{name}{self.specials}")

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def sign_bit(self) -> int:
        """The mask of the sign bit in a code."""
        return 1 << (self.bits - 1)

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"ieee": 1 << self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        return self.sign_bit - 1 - reserved

    @property
    def overflow_code(self) -> int | None:
        """The code of infinity, or of NaN if there is no infinity; None if there is neither."""
        return None if self.specials == "finite" else self.max_code + 1

    @property
    def nan_code(self) -> int | None:
        """The code of NaN; None if the format has no NaN."""
        if self.specials == "ieee":
            return self.max_code + 1 + (1 << (self.mantissa_bits - 1))
        return self.overflow_code

    @property
    def min_exponent(self) -> int:
        """The unbiased exponent of the smallest normal value."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        """The unbiased exponent of the largest finite value."""
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        one = 1 << self.mantissa_bits
        return math.ldexp(one + self.max_code % one, self.max_exponent - self.mantissa_bits)

    @property
    def min(self) -> float:
        return -self.max

    @property
    def smallest(self) -> float:
        """The smallest positive value, a subnormal."""
        return math.ldexp(1, self.min_exponent - self.mantissa_bits)

    def __repr__(self) -> str:
        layout = f"{self.exponent_bits} exponent and {self.mantissa_bits} mantissa bits"
        return f"<Float {self.name}: {layout}, up to {self.max:g}>"

    def encode(self, values: Array, rounding: Rounding) -> Array:
        xp = namespace(values)
        negative, nan = xp.signbit(values), xp.isnan(values)
        codes = self._unbounded_codes(values, rounding)
        unsaturated = self._unsaturated(values, codes > self.max_code, rounding)
        codes = clamp(codes, high=self.max_code)
        if self.overflow_code is not None and self.nan_code is not None:
            codes = replace(replace(codes, unsaturated, self.overflow_code), nan, self.nan_code)
        if self.specials == "fnuz":
            negative = negative & (codes != 0)
        return xp.where(negative, codes | self.sign_bit, codes)

    def overflows(self, values: SupportsArrayAPI, rounding: Rounding) -> Array:
        """Return a mask of the values that round to beyond the largest finite magnitude."""
        return self._unbounded_codes(values, rounding) > self.max_code

    def _unbounded_codes(self, values: SupportsArrayAPI, rounding: Rounding) -> Array:
        xp = namespace(values)
        ceiling = min(math.ldexp(2, self.max_exponent), FLOAT32_MAX)
        magnitude = clamp(replace(xp.abs(values), xp.isnan(values), 0), high=ceiling)
        binade, power = binade_of(magnitude, self.min_exponent, self.max_exponent)
        steps = magnitude / power * 2.0**self.mantissa_bits
        steps = xp.abs(rounding.to_integer(xp.where(xp.signbit(values), -steps, steps)))
        # This sum also gives the right code for subnormals, and for a mantissa that carries.
        return (binade << self.mantissa_bits) + xp.astype(steps, xp.int32)

    def _unsaturated(
        self, values: SupportsArrayAPI, too_large: SupportsArrayAPI, rounding: Rounding
    ) -> Array:
        """Return a mask of the values that take the overflow code instead of saturating."""
        xp = namespace(values)
        nowhere = xp.zeros_like(too_large)
        if rounding.overflow == "saturate":
            return xp.isinf(values) if rounding.keep_infinity else nowhere
        # As in IEEE 754, rounding toward zero never leaves the finite values.
        outward = {"toward_zero": nowhere, "up": values > 0, "down": values < 0}
        return (too_large & outward.get(rounding.mode, too_large)) | xp.isinf(values)

    def decode(self, codes: Array) -> Array:
        xp = namespace(codes)
        magnitude = codes & (self.sign_bit - 1)
        number = clamp(magnitude, high=self.max_code)
        binade = clamp((number >> self.mantissa_bits) - 1, low=0)
        steps = xp.astype(number - (binade << self.mantissa_bits), xp.float32)
        power = lookup(_powers(self.min_exponent, self.max_exponent, codes), binade)
        values = replace(
            steps * 2.0**-self.mantissa_bits * power, magnitude > self.max_code, math.nan
        )
        if self.specials == "ieee":
            values = replace(values, magnitude == self.overflow_code, math.inf)
        values = xp.where(codes >= self.sign_bit, -values, values)
        if self.specials == "fnuz":
            values = replace(values, codes == self.nan_code, math.nan)
        return values


def binade_of(magnitude: SupportsArrayAPI, lowest: int, highest: int) -> tuple[Array, Array]:
    """Return ``e - lowest`` and ``2**e`` for the exponent e of each finite magnitude.

    The exponent is first clamped between ``lowest`` and ``highest``.
    """
    xp = namespace(magnitude)
    powers = _powers(lowest, highest, magnitude)
    magnitude = clamp(magnitude, low=2.0**lowest)
    guess = xp.astype(xp.floor(xp.log2(magnitude)), xp.int32) - lowest
    guess = clamp(guess, 0, highest - lowest)
    # log2 can be off by one next to a power of two; the quotient is exact.
    ratio = magnitude / lookup(powers, guess)
    binade = guess + xp.astype(ratio >= 2, xp.int32) - xp.astype(ratio < 1, xp.int32)
    binade = clamp(binade, high=highest - lowest)
    return binade, lookup(powers, binade)


def _powers(lowest: int, highest: int, like: SupportsArrayAPI) -> Array:
    return floats(tuple(2.0**exponent for exponent in range(lowest, highest + 1)), like)


FP32 = Float(8, 23, 127, "ieee", "fp32")
"""The float32 format, in which scales are stored by default."""
FP16 = Float(5, 10, 15, "ieee", "fp16")
BF16 = Float(8, 7, 127, "ieee", "bf16")
