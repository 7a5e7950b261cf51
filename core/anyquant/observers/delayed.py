"""Delayed scaling: each cast takes its scale from the amax history of earlier casts."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from anyquant.common.arrays import (
    FLOAT32_MAX,
    Array,
    Shape,
    clamp,
    filled,
    flatten,
    floats,
    long_axes,
    namespace,
    replace,
    size_of,
    widen,
)
from anyquant.common.options import check_choice, check_count, check_number
from anyquant.common.waits import is_unreadable
from anyquant.definition.counting import Tally
from anyquant.definition.scales import params_from_range
from anyquant.dispatch.lookup import beside
from anyquant.errors import OptionError, ShapeError
from anyquant.methods.blocks import Blocks
from anyquant.observers.traced_state import (
    check_state,
    either,
    no_counts,
    saturating_count,
    settled,
)
from anyquant.scheme import Scheme

Join = Callable[[Tally], Tally]
"""Turns the tally of one process's part of a tensor into that of the whole tensor."""


@dataclass(frozen=True)
class DelayedScaling:
    """The settings of delayed scaling, for ``FP8Config``.

    Every ``interval`` calls, the scale becomes ``margin * amax(history)`` divided by the format's
    maximum. The history holds the largest magnitude of each recent tensor.

    Args:
        history_window: how many calls the history keeps.
        interval: the number of calls between updates of the scale.
        margin: a factor on the scale. Above 1, it leaves room for values to grow.
        amax: ``"max"``, ``"most_recent"``, or a function that reduces the history (oldest first
            along axis 0) to one number per scale group.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> rule = aq.DelayedScaling(history_window=16, margin=2.0)
        >>> quantizer = aq.FP8Quantizer(aq.FP8Config(delayed_scaling=rule))
        >>> peaks = np.float32([[448], [896], [1]])  # E4M3's maximum is 448.
        >>> [quantizer.quantize(x).scale.item() for x in peaks]
        [2.0, 2.0, 4.0]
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
    """Arrays with one entry per scale group. ``history`` has an extra first axis of calls.

    A quantizer's own history grows up to the window. One that is passed by hand starts at its
    full length, so that its shape never changes.
    """

    scale: Array
    history: Array
    overflows: Array
    underflows: Array

    @classmethod
    def blank(cls, grid: Shape, length: int, like: Array) -> "DelayedState":
        """Return the state before the first call, with room for ``length`` calls."""
        shape = long_axes(grid)
        scale, history = filled(shape, 1, like), filled((length, *shape), 0, like)
        return cls(scale, history, no_counts(shape, like), no_counts(shape, like))

    @classmethod
    def given(cls, state: Mapping[str, Array], rule: DelayedScaling) -> "DelayedState":
        """Check the arrays of a state that was passed by hand, and wrap them."""
        names = [field.name for field in dataclasses.fields(cls)]
        check_state(state, [*names, "calls"])
        expected = (rule.history_window, *state["scale"].shape)
        if tuple(state["history"].shape) != expected:
            raise ShapeError(
                f"the state's history has shape {tuple(state['history'].shape)}, but this "
                f"quantizer's has {expected}; use the state from its own init()"
            )
        return cls(*(state[name] for name in names))

    def started(
        self, blocks: Blocks, rule: DelayedScaling, first: bool | Array, join: Join | None = None
    ) -> "DelayedState":
        """If this is the ``first`` call, take the scale from its tensor, where that is not zero."""
        xp, (low, high) = namespace(blocks.values), blocks.range
        amax = settled(xp.reshape(xp.maximum(-low, high), tuple(self.scale.shape)))
        state = self.beside(amax)
        if join is not None:
            amax = join(Tally(amax, state.overflows, state.underflows)).amax
        scale = _scale(amax, state.scale, rule, blocks.scheme)
        return dataclasses.replace(state, scale=either(first, scale, state.scale))

    def after(
        self, tally: Tally, rule: DelayedScaling, scheme: Scheme, calls: int | Array
    ) -> "DelayedState":
        """Return the state after call number ``calls``, whose amax and counts are ``tally``."""
        xp, scale = namespace(self.scale), self.scale
        amax, overflows, underflows = (xp.reshape(part, scale.shape) for part in tally)
        # An infinite amax says nothing about the range, so the history records 0 instead.
        infinite = xp.isinf(amax)
        latest = replace(amax, infinite, 0)[None, ...]
        # The first amax fills a history of full length, so that no row is without meaning.
        earlier = self.history
        if (is_first := calls == 1) is not False:
            earlier = either(is_first, xp.broadcast_to(latest, earlier.shape), earlier)
        history = xp.concat([earlier, latest])
        history = history[max(history.shape[0] - rule.history_window, 0) :, ...]
        if (due := calls % rule.interval == 0) is not False:
            fitted = _scale(replace(_reduce(history, rule), infinite, 0), scale, rule, scheme)
            scale = either(due, fitted, scale)
        return DelayedState(
            scale,
            history,
            saturating_count(self.overflows, overflows),
            saturating_count(self.underflows, underflows),
        )

    def without_counts(self) -> "DelayedState":
        zeros = namespace(self.scale).zeros_like(self.overflows)
        return dataclasses.replace(self, overflows=zeros, underflows=zeros)

    def beside(self, like: Array) -> "DelayedState":
        """Return the state in the library, and on the device, of ``like``."""
        return self._map(lambda part: beside(part, like))

    def _map(self, convert: Callable[[Array], Array]) -> "DelayedState":
        return DelayedState(*map(convert, vars(self).values()))


def _reduce(history: Array, rule: DelayedScaling) -> Array:
    xp, shape = namespace(history), tuple(history.shape[1:])
    if not callable(rule.amax):
        return xp.max(history, axis=0) if rule.amax == "max" else history[-1, ...]
    amax = rule.amax(xp.astype(history, xp.float32, copy=True))
    amax = widen(beside(amax, history)) if hasattr(amax, "dtype") else floats(amax, history)
    if size_of(amax) not in (1, math.prod(shape)):
        raise OptionError(
            f"the amax function returned shape {tuple(amax.shape)} for scale groups of "
            f"shape {shape}"
        )
    if not is_unreadable(amax) and bool(xp.any(amax < 0)):
        raise OptionError("the amax function returned a negative number")
    return xp.reshape(xp.broadcast_to(flatten(amax), (math.prod(shape),)), shape)


def _scale(amax: Array, previous: Array, rule: DelayedScaling, scheme: Scheme) -> Array:
    xp = namespace(previous)
    usable = xp.isfinite(amax) & (amax > 0)
    reach = replace(amax, ~usable, 0)
    if rule.margin != 1:
        reach = clamp(reach, high=FLOAT32_MAX / max(2 * rule.margin, 1)) * rule.margin
    return xp.where(usable, params_from_range(-reach, reach, scheme).scale, previous)
