"""The kernels that exist, and the source of each.

Only the dtype and the format's family are compiled in. Everything else is an argument.
"""

import re
from functools import cache
from importlib.resources import files
from itertools import product
from typing import NamedTuple

from anyquant_backends.kernels.cuda.records import DTYPES, FAMILIES, SCALED_FAMILIES, declarations

_INCLUDE = re.compile(r'^#include "(.+)"$|^#pragma once$', re.MULTILINE)


class Variant(NamedTuple):
    kernel: str
    dtype: str | None = None
    family: str | None = None

    def __str__(self) -> str:
        return "-".join(filter(None, self))


VARIANTS = tuple(
    Variant(*choice)
    for choices in (
        product(("encode", "decode"), DTYPES, FAMILIES),
        product(("minmax", "tally", "squared_errors"), DTYPES, SCALED_FAMILIES),
        product(("block_range", "count_bins"), DTYPES),
        product(("fit_params",), (None,), SCALED_FAMILIES),
        product(("pack", "unpack", "from_float64", "to_float64")),
    )
    for choice in choices
)


@cache
def source_of(variant: Variant) -> str:
    """One translation unit that includes nothing, so that its text can be a cache key."""
    choices = {"DTYPE": variant.dtype, "FAMILY": variant.family}
    defines = [f"#define {name} {value.upper()}" for name, value in choices.items() if value]
    return "\n".join([declarations(), *defines, _expanded(f"{variant.kernel}.cu", set())])


def _expanded(name: str | None, seen: set[str]) -> str:
    if name is None or name in seen:
        return ""
    seen.add(name)
    text = (files(__package__) / "source" / name).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda found: _expanded(found[1], seen), text)
