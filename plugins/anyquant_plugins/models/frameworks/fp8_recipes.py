"""The recipes of FP8 and FP4 training, which say how each operand of a layer's products is cast.

A layer has three products: its output, and the gradients of its input and of its weight. Its input,
its weight and its output's gradient each enter two of them, once by rows and once by columns.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from anyquant.common.options import check_choice
from anyquant.errors import OptionError
from anyquant.formats.power import PowerOfTwo
from anyquant.quantizers.engine import check_config
from anyquant.quantizers.fp8 import FP8Config
from anyquant.scheme_names import get_scheme

Casts = FP8Config | tuple[FP8Config, FP8Config]


class Operand(NamedTuple):
    """How a matrix is cast, and how its transpose is. Without ``columns``, one cast serves both."""

    rows: FP8Config
    columns: FP8Config | None = None


def _current(format: Any, **options: Any) -> FP8Config:
    return FP8Config(format, delayed_scaling=None, nonfinite="propagate", **options)


def _by_powers(scheme: str) -> FP8Config:
    """Take for each block the least power of two that clips nothing."""
    return _current(get_scheme(scheme, scale_dtype=PowerOfTwo()), scale_rule="rceil")


def _delayed() -> list[Casts]:
    return [FP8Config(name, nonfinite="propagate") for name in ("e4m3", "e4m3", "e5m2")]


def _blockwise() -> list[Casts]:
    runs = (_by_powers("fp8_e4m3-g128"),) * 2
    return [runs, _by_powers("fp8_e4m3-128x128"), runs]


def _nvfp4() -> list[Casts]:
    tiles = _current(get_scheme("fp4_e2m1-16x16", scale_dtype=get_scheme("fp8_e4m3")))
    plain, rotated = _current("nvfp4"), _current("nvfp4-h16")
    noisy = [replace(config, stochastic_rounding=True) for config in (plain, rotated)]
    return [(plain, rotated), tiles, (noisy[0], noisy[1])]


# Each gives the casts of the input, the weight and the gradient.
RECIPES: dict[str, Callable[[], Sequence[Casts]]] = {
    "delayed": _delayed,
    "current": lambda: [_current(name) for name in ("e4m3", "e4m3", "e5m2")],
    "rowwise": lambda: [(_by_powers("fp8_e4m3-row"),) * 2] * 3,
    "blockwise": _blockwise,
    "mxfp8": lambda: [(_by_powers("fp8_e4m3-g32"),) * 2] * 3,
    "nvfp4": _nvfp4,
}


def operands_of(recipe: str, *given: Casts | None) -> dict[str, Operand]:
    """Return the recipe's casts of the input, weight and gradient, but for those that are given."""
    check_choice("recipe", recipe, list(RECIPES))
    operands = {}
    for slot, own, casts in zip(
        ("input", "weight", "gradient"), RECIPES[recipe](), given, strict=True
    ):
        casts = own if casts is None else casts
        configs = casts if isinstance(casts, tuple) else (casts,)
        if len(configs) not in (1, 2):
            raise OptionError(
                f"the {slot} takes an FP8Config, or a pair of them, not {len(configs)}"
            )
        for config in configs:
            check_config(config, FP8Config)
        operands[slot] = Operand(*configs)
    return operands
