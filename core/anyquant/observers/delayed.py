"""Delayed scaling: each cast uses a scale from the maxima of earlier ones."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

from anyquant.common.arrays import (
    FLOAT32_MAX,
    Array,
    clamp,
    count_dtype,
    device_of,
    flatten,
    floats,
    is_lazy,
    long_axes,
    namespace,
    replace,
    size_of,
    widen,
)
from anyquant.common.options import check_choice, check_count, check_number
from anyquant.definition.counting import Tally
from anyquant.definition.scales import params_from_range
from anyquant.dispatch.selection import beside, computed
from anyquant.errors import OptionError
from anyquant.methods.blocks import Blocks
from anyquant.scheme import Scheme


@dataclass(frozen=True)
class DelayedScaling:
    """Every ``interval`` calls, scale = ``margin`` * amax(history) / the format's maximum.

    ``amax`` is ``"max"``, ``"most_recent"``, or a function from the history, oldest first along
    axis 0, to one number per scale group.
    """

    history_window: int = 100
    interval: int = 1
    margin: float = 1.0
    amax: str | Callable[[Array], Array | float] = "max"

    def __post_init__(self) -> None:
        check_count("history_window", self.history_window)
        check_count("interval", self.interval)
        margin = check_number("margin", self.margin, lambda m: 0 < m < 2**100, "a positive number")
        object.__setattr__(self, "margin", margin)
        if not callable(self.amax):
            check_choice("amax", self.amax, ("max", "most_recent"))


@dataclass(frozen=True)
class DelayedState:
    """Arrays with one entry per scale group; the history has a first axis of calls besides."""

    scale: Array
    history: Array
    overflows: Array
    underflows: Array

    @classmethod
    def start(cls, blocks: Blocks, rule: DelayedScaling) -> "DelayedState":
        """With no history yet, the scale comes from the first tensor; 1 where that is all zero."""
        xp, shape = namespace(blocks.values), long_axes(blocks.scale_shape)
        amax = computed(xp.reshape(xp.maximum(-blocks.range.low, blocks.range.high), shape))
        xp = namespace(amax)
        counts = xp.zeros(shape, dtype=count_dtype(amax), device=device_of(amax))
        scale = _scale(amax, xp.ones_like(amax), rule, blocks.scheme)
        return cls(scale, amax[None, ...][:0, ...], counts, counts)

    def after(
        self, tally: Tally, rule: DelayedScaling, scheme: Scheme, calls: int
    ) -> "DelayedState":
        """The state once call number ``calls`` has given ``tally``."""
        xp, scale = namespace(self.scale), self.scale
        amax, overflows, underflows = (xp.reshape(part, scale.shape) for part in tally)
        # An overflowed step says nothing about the range, and must not linger in the history.
        spoilt = xp.isinf(amax)
        history = xp.concat([self.history, replace(amax, spoilt, 0)[None, ...]])
        history = history[max(history.shape[0] - rule.history_window, 0) :, ...]
        if calls % rule.interval == 0:
            scale = _scale(replace(_reduce(history, rule), spoilt, 0), scale, rule, scheme)
        return DelayedState(
            scale, history, self.overflows + overflows, self.underflows + underflows
        )

    def without_counts(self) -> "DelayedState":
        zeros = namespace(self.scale).zeros_like(self.overflows)
        return dataclasses.replace(self, overflows=zeros, underflows=zeros)

    def beside(self, like: Array) -> "DelayedState":
        return DelayedState(*(beside(part, like) for part in vars(self).values()))


def _reduce(history: Array, rule: DelayedScaling) -> Array:
    xp, shape = namespace(history), tuple(history.shape[1:])
    if not callable(rule.amax):
        return xp.max(history, axis=0) if rule.amax == "max" else history[-1, ...]
    found = rule.amax(xp.astype(history, xp.float32, copy=True))
    found = widen(beside(found, history)) if hasattr(found, "dtype") else floats(found, history)
    if size_of(found) not in (1, math.prod(shape)):
        raise OptionError(f"amax gave shape {tuple(found.shape)} for scale groups of shape {shape}")
    if not is_lazy(found) and bool(xp.any(found < 0)):
        raise OptionError("amax gave a negative number")
    return xp.reshape(xp.broadcast_to(flatten(found), (math.prod(shape),)), shape)


def _scale(amax: Array, previous: Array, rule: DelayedScaling, scheme: Scheme) -> Array:
    xp = namespace(previous)
    usable = xp.isfinite(amax) & (amax > 0)
    reach = replace(amax, ~usable, 0)
    if rule.margin != 1:
        reach = clamp(reach, high=FLOAT32_MAX / max(2 * rule.margin, 1)) * rule.margin
    return xp.where(usable, params_from_range(-reach, reach, scheme).scale, previous)
