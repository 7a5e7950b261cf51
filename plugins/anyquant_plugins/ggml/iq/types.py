"""What each IQ type stores, and in which order. A record holds 256 values and one fp16 scale."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anyquant.errors import PluginError
from anyquant_plugins.ggml.bit_moves import Stream

RECORD, RUN = 256, 8


class IqType(NamedTuple):
    """A value is the record's scale, times its group's multiplier, a word's entry and a sign.

    Attributes:
        fields: the bits of a record. A word's number is split into ``low`` and ``high``, and
            ``choice`` picks a group's multiplier. In IQ1_S its top bit also picks the table.
        group: how many values share a multiplier.
        multipliers: how many there are. They are the odd numbers times ``step``.
        unit: the codec's levels are GGUF's over 2 to this power, which keeps them near 1.
    """

    fields: Stream
    group: int
    multipliers: int
    step: float
    unit: int

    def width(self, field: str) -> int:
        """Return the bits of each of a field's elements, or 0 if the type lacks it."""
        return dict(self.fields).get(field, 0)


def _bits(count: int, **widths: int) -> Stream:
    return tuple(widths.items()) * count


def _fours(count: int, fields: Sequence[Stream], **last: int) -> Stream:
    """Return ``count`` times: four of each of the fields, and then the last one."""
    return (*(piece for field in fields for piece in field * 4), *last.items()) * count


_SCALE, _LOW, _PARITY = _bits(2, scale=8), _bits(1, low=8), _bits(1, signs=7)
_FREE_SIGNS = _bits(32, signs=8)
_FIELDS = {
    "iq1_s": _SCALE + _LOW * 32 + _fours(8, [_bits(1, high=3)], choice=4),
    "iq1_m": _LOW * 32 + _bits(32, high=4) + _fours(4, [_bits(1, choice=3)], scale=4),
    "iq2_xxs": _SCALE + _fours(8, [_LOW, _PARITY], choice=4),
    "iq2_xs": _SCALE + _bits(32, low=8, high=1, signs=7) + _bits(16, choice=4),
    "iq2_s": _SCALE + _LOW * 32 + _FREE_SIGNS + _bits(32, high=2) + _bits(16, choice=4),
    "iq3_xxs": _SCALE + _LOW * 64 + _fours(8, [_PARITY], choice=4),
    "iq3_s": _SCALE + _LOW * 64 + _bits(64, high=1) + _FREE_SIGNS + _bits(8, choice=4),
}
TYPES = {
    name: IqType(_FIELDS[name], *rest)
    for name, rest in {
        "iq1_s": (32, 8, 1.0, 2),
        "iq1_m": (16, 8, 1.0, 2),
        "iq2_xxs": (32, 16, 0.125, 5),
        "iq2_xs": (16, 16, 0.125, 5),
        "iq2_s": (16, 16, 0.125, 5),
        "iq3_xxs": (32, 16, 0.25, 7),
        "iq3_s": (32, 16, 1.0, 7),
    }.items()
}


@cache
def tables_of(name: str) -> NDArray[np.float32]:
    """Return a type's words, with shape (tables, words, values of a word)."""
    try:
        from gguf import quants
    except ModuleNotFoundError as error:
        raise PluginError(
            f"{name} takes its table from the gguf package; run pip install 'anyquant[gguf]'"
        ) from error
    kind: Any = getattr(quants, name.upper())
    kind.init_grid()
    words = kind.grid.reshape(1, *kind.grid_shape)
    if name.startswith("iq1"):  # Each word comes shifted up, and shifted down.
        words = np.concatenate([words + kind.delta, words - kind.delta], axis=int(name == "iq1_m"))
    return np.asarray(words, np.float32)


@cache
def sign_table(bits: int) -> NDArray[np.float32]:
    """Return the signs of a run for each code. With 7 bits, the eighth makes their product 1."""
    signs = 1 - 2 * (np.arange(2**bits)[:, None] >> np.arange(RUN) & 1)
    signs[:, -1] = signs.prod(axis=1) if bits == RUN - 1 else signs[:, -1]
    return signs.astype(np.float32)
