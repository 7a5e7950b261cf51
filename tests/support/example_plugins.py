"""Transforms, codecs and formats that a third party might write."""

import math
from dataclasses import dataclass

import anyquant as aq
from anyquant import extend as ax


@dataclass(frozen=True)
class Shear:
    """It is not orthogonal, so that a product or a gradient that assumes so goes wrong."""

    size: int
    name, orthogonal = "shear", False

    def forward(self, runs):
        first = runs[:, :1]
        return ax.namespace(runs).concat([first * 0.5, runs[:, 1:] + first], axis=1)

    def inverse(self, runs):
        first = runs[:, :1] * 2
        return ax.namespace(runs).concat([first, runs[:, 1:] - first], axis=1)


@dataclass(frozen=True)
class Trits:
    """Five values of three levels in a byte, which is not a whole number of bits for each."""

    name, size, nbytes = "trits", 5, 1

    def encode(self, blocks):
        xp = ax.namespace(blocks)
        digits = xp.astype(blocks > 0.6, xp.int32) + xp.astype(blocks > -0.6, xp.int32)
        return xp.astype(sum(digits[:, i : i + 1] * 3**i for i in range(5)), xp.uint8)

    def decode(self, codes):
        xp = ax.namespace(codes)
        digits = xp.concat([xp.astype(codes, xp.int32) // 3**i % 3 for i in range(5)], axis=1)
        return xp.astype(digits - 1, xp.float32) * 1.25


def posit8_value(code):
    """The value of a positive 8-bit posit with two exponent bits (Posit Standard, 2022)."""
    bits = f"{code:07b}"
    run = len(bits) - len(bits.lstrip(bits[0]))
    rest = bits[run + 1 :].ljust(2, "0")
    regime = run - 1 if bits[0] == "1" else -run
    return math.ldexp(
        1 + int(rest[2:] or "0", 2) / 2 ** len(rest[2:]), 4 * regime + int(rest[:2], 2)
    )


_POSITIVE = [posit8_value(code) for code in range(1, 128)]
_POSITS = aq.Codebook((*(-value for value in reversed(_POSITIVE)), 0, *_POSITIVE))


@dataclass(frozen=True)
class Posit8:
    working_max: float | None = 8.0
    name, bits, min, max = "posit8", 8, _POSITS.min, _POSITS.max

    def encode(self, values, rounding):
        return _POSITS.encode(values, rounding)

    def decode(self, codes):
        return _POSITS.decode(codes)
