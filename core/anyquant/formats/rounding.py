"""Rounding modes, and the counter-based noise behind stochastic rounding."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import NamedTuple

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, device_of, flatten, is_traced, namespace, size_of
from anyquant.common.options import check_choice, is_integer
from anyquant.errors import OptionError

MODES = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "stochastic")
OVERFLOWS = ("saturate", "nonsaturating")

HASH_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)
"""The multipliers of MurmurHash3's finalizer as int32. Stochastic rounding uses that hash."""


class NoiseKeys(NamedTuple):
    """The two keys of the noise hash: signed 32-bit integers, or traced int32 scalars."""

    first: Array
    second: Array


def keys_of(seed: int) -> NoiseKeys:
    digest = hashlib.sha256(str(seed).encode()).digest()
    return NoiseKeys(*(int.from_bytes(digest[i : i + 4], "little", signed=True) for i in (0, 4)))


@dataclass(frozen=True)
class Rounding:
    """How to encode a value that lies between two levels, or beyond the last one.

    Attributes:
        mode: the ``rounding`` argument of ``aq.quantize``.
        overflow: ``"saturate"`` or ``"nonsaturating"``, as in ``aq.quantize``.
        seed: the seed of stochastic rounding, or its ``keys``. Without one, a seed is drawn.
        keep_infinity: whether infinities stay non-finite even when overflow saturates.
        position: the index of the first value within its whole tensor, so that a piece of a
            tensor gets the same stochastic noise as it would in the whole.
        drawn: whether the seed was drawn at random.
    """

    mode: str = "nearest_even"
    overflow: str = "saturate"
    seed: int | tuple[Array, Array] | None = None
    keep_infinity: bool = False
    position: int = 0
    drawn: bool = field(default=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_choice("rounding", self.mode, MODES)
        check_choice("overflow", self.overflow, OVERFLOWS)
        if self.seed is None:
            if self.mode == "stochastic":
                object.__setattr__(self, "seed", int.from_bytes(os.urandom(8)))
                object.__setattr__(self, "drawn", True)
        elif not is_integer(self.seed) and not isinstance(self.seed, NoiseKeys):
            raise OptionError(f"seed must be an integer, not {self.seed!r}")
        elif self.mode != "stochastic":
            raise OptionError("a seed only applies to rounding='stochastic'")

    @property
    def keys(self) -> tuple[int, int]:
        """The two signed 32-bit keys of the noise hash, derived from the seed."""
        return self.seed if isinstance(self.seed, tuple) else keys_of(self.seed or 0)

    def keys_for(self, x: SupportsArrayAPI) -> tuple[Array, Array]:
        """Return ``keys``. Raise if a drawn seed would become a constant of a traced function."""
        if self.drawn and is_traced(x):
            raise OptionError(
                "stochastic rounding of a traced array needs a seed, or every call would use the "
                "same noise; pass seed= a JAX key or an integer that is an argument of the function"
            )
        return self.keys

    def to_integer(self, steps: SupportsArrayAPI) -> Array:
        """Round finite float32 values to whole numbers, still in float32."""
        xp = namespace(steps)
        match self.mode:
            case "nearest_even":
                return xp.round(steps)
            case "toward_zero":
                return xp.trunc(steps)
            case "up":
                return xp.ceil(steps)
            case "down":
                return xp.floor(steps)
            case "nearest_away":
                whole = xp.trunc(steps)
                return xp.where(xp.abs(steps - whole) >= 0.5, whole + xp.sign(steps), whole)
        below = xp.floor(steps)
        return below + xp.astype(self._noise(steps) < steps - below, xp.float32)

    def _noise(self, like: SupportsArrayAPI) -> Array:
        """Return uniform noise in [0, 1), hashed from the keys and each position mod 2**32."""
        xp, count = namespace(like), size_of(like)
        width = min(max(count, 1), 2**16)
        rows = xp.arange(-(-count // width), dtype=xp.int32, device=device_of(like))
        columns = xp.arange(width, dtype=xp.int32, device=device_of(like))
        position = flatten(rows[:, None] * width + columns[None, :])[:count]
        position = position + ((self.position + 2**31) % 2**32 - 2**31)
        first, second = self.keys_for(like)
        bits = _shift_right(_mix(_mix(position ^ first) + second), 8)
        return xp.reshape(xp.astype(bits, xp.float32) * 2.0**-24, like.shape)


NEAREST = Rounding()


def _shift_right(bits: Array, count: int) -> Array:
    return (bits >> count) & (2 ** (32 - count) - 1)


def _mix(bits: Array) -> Array:
    bits = (bits ^ _shift_right(bits, 16)) * HASH_MULTIPLIERS[0]
    bits = (bits ^ _shift_right(bits, 13)) * HASH_MULTIPLIERS[1]
    return bits ^ _shift_right(bits, 16)
