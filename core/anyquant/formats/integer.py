"""Integer formats."""

from dataclasses import dataclass

from anyquant.common.arrays import Array, clamp, namespace
from anyquant.common.options import is_integer
from anyquant.errors import SchemeError
from anyquant.formats.rounding import Rounding


@dataclass(frozen=True)
class Int:
    """An integer format, whose codes are its values.

    Args:
        bits: the width, from 2 to 16.
        signed: whether the format has negative values.
        narrow: whether to drop the most negative value, so that int8 runs from -127 to 127.
    """

    bits: int
    signed: bool = True
    narrow: bool = False

    def __post_init__(self) -> None:
        if not is_integer(self.bits) or not 2 <= self.bits <= 16:
            raise SchemeError(f"an integer format has 2 to 16 bits, not {self.bits!r}")
        for name in ("signed", "narrow"):
            if (flag := getattr(self, name)) not in (False, True):
                raise SchemeError(f"{name} must be True or False, not {flag!r}")
            object.__setattr__(self, name, bool(flag))
        if self.narrow and not self.signed:
            raise SchemeError("only a signed integer format can be narrow")
        object.__setattr__(self, "bits", int(self.bits))

    @property
    def name(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}{'_narrow' if self.narrow else ''}"

    @property
    def min(self) -> int:
        return int(self.narrow) - (1 << (self.bits - 1)) if self.signed else 0

    @property
    def max(self) -> int:
        return (1 << (self.bits - int(self.signed))) - 1

    def __repr__(self) -> str:
        return f"<Int {self.name}: {self.min} to {self.max}>"

    def encode(self, values: Array, rounding: Rounding) -> Array:
        xp = namespace(values)
        return xp.astype(rounding.to_integer(clamp(values, self.min, self.max)), xp.int32)

    def decode(self, codes: Array) -> Array:
        xp = namespace(codes)
        return xp.astype(codes, xp.float32)
