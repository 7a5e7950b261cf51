"""The variants of a kernel, and the source of each."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from anyquant_backends.kernels.cuda.records import declarations

_INCLUDE = re.compile(r'^#include "(.+)"$|^#pragma once$', re.MULTILINE)


class Variant(NamedTuple):
    """A kernel, and the choices that are compiled into it."""

    kernel: str
    dtype: str | None = None
    family: str | None = None
    bits: int = 0  # the width of a code; 0 leaves it an argument
    decoded: bool = False  # whether an encoder writes values instead of codes
    grid: bool = False  # whether a codebook is searched through a grid
    packs: int = 0  # how many packs of values a thread of ``minmax`` or ``multiply`` holds
    run: int = 0  # how many adjacent packs of codes a thread of ``multiply`` takes
    shifted: bool = False  # whether there is an offset or, in ``multiply``, a zero point

    def __str__(self) -> str:
        numbers = [f"{name.lower()}{value}" for name, value in self._numbers().items() if value]
        return "-".join([*filter(None, self[:3]), *numbers])

    def _numbers(self) -> dict[str, int]:
        return {name.upper(): int(getattr(self, name)) for name in self._fields[3:]}


@cache
def source_of(variant: Variant) -> str:
    """Return one translation unit without includes, so that its text can be a cache key."""
    names = {"DTYPE": variant.dtype, "FAMILY": variant.family}
    choices = {name: value.upper() for name, value in names.items() if value} | variant._numbers()
    defines = [f"#define {name} {value}" for name, value in choices.items()]
    return "\n".join([declarations(), *defines, _expanded(f"{variant.kernel}.cu", set())])


def _expanded(name: str | None, seen: set[str]) -> str:
    if name is None or name in seen:
        return ""
    seen.add(name)
    text = (files(__package__) / "source" / name).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda match: _expanded(match[1], seen), text)
