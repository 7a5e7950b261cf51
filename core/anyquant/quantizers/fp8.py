"""``FP8Quantizer``: FP8 casts with delayed scaling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import (
    FLOAT32_MAX,
    Array,
    DType,
    flatten,
    float_dtype_name,
    is_traced,
    long_axes,
    namespace,
    size_of,
)
from anyquant.common.options import check_choice, is_integer
from anyquant.definition.counting import Tally
from anyquant.definition.scales import divisors
from anyquant.dispatch.lookup import beside, host, kernels_for, place, run_on_host, working_on
from anyquant.errors import CalibrationError, FileFormatError, OptionError, ShapeError
from anyquant.formats.rounding import keys_of
from anyquant.methods.blocks import Blocks, raise_nonfinite
from anyquant.methods.lookup import get_method
from anyquant.methods.minmax import convention_of
from anyquant.observers.delayed import DelayedScaling, DelayedState, Join
from anyquant.observers.traced_state import (
    check_state,
    no_counts,
    refuse_tracing,
    saturating_count,
    settled,
    state_template,
)
from anyquant.ops.encoding import keys_from, rounding_for
from anyquant.ops.nonfinite import check_stores_nan, with_nan_for
from anyquant.ops.quantization import dequantize, quantize
from anyquant.quantizers.choices import FP8Format, ScalingStrategy
from anyquant.quantizers.engine import (
    Precision,
    check_axis,
    check_config,
    check_flags,
    is_whole_scheme,
    scheme_for,
)
from anyquant.scheme import Params, Scheme
from anyquant.storage.descriptions import describe, scheme_from
from anyquant.storage.state import check_arrays, check_range, pack_state, unpack_state
from anyquant.tensor import QuantizedTensor, assemble

_USES = {"weight": FP8Format.E4M3, "activation": FP8Format.E4M3, "gradient": FP8Format.E5M2}


def select_fp8_format(use_case: str) -> FP8Format:
    """Return E4M3 for ``"weights"`` and ``"activations"``, and E5M2 for ``"gradients"``."""
    chosen = _USES.get(str(use_case).strip().lower().removesuffix("s"))
    if chosen is None:
        raise OptionError(f"{use_case!r} is none of weights, activations and gradients")
    return chosen


@dataclass(frozen=True)
class FP8Config:
    """The settings of an ``FP8Quantizer``.

    Current scaling takes the scales from the tensor being cast; delayed scaling takes them from
    earlier tensors.

    Args:
        format: an ``FP8Format``, or any other format. A preset sets its own blocks, and always uses
            current scaling.
        scaling: a ``ScalingStrategy``, which says which values share a scale.
        channel_dim: the axis for ``"per_channel"``.
        block_size: for ``"block"``, a length along the last axis, or a tile of the last two.
        delayed_scaling: None selects current scaling, which ``"per_token"`` always uses.
        stochastic_rounding: round stochastically, with new noise for each call.
        seed: makes that noise repeatable.
        clip_to_max: saturate on overflow, rather than give infinity or NaN.
        nonfinite: as in ``aq.quantize``. Use ``"propagate"`` for training.
        calibration_method: the method that chooses the scales under current scaling.
        scale_rule: how ``minmax`` rounds scales that are powers of two, as in ``aq.quantize``.
    """

    format: Precision = "e4m3"
    scaling: str = "per_tensor"
    channel_dim: int = 0
    block_size: int | tuple[int, int] | None = None
    delayed_scaling: DelayedScaling | None = field(default_factory=DelayedScaling)
    stochastic_rounding: bool = False
    seed: int | None = None
    clip_to_max: bool = True
    nonfinite: str = "raise"
    calibration_method: str = "minmax"
    scale_rule: str | None = None

    def __post_init__(self) -> None:
        check_flags(self, "stochastic_rounding", "clip_to_max")
        check_axis(self.channel_dim)
        check_choice("scaling", self.scaling, list(ScalingStrategy))
        if (self.block_size is None) == (self.scaling == ScalingStrategy.BLOCK):
            raise OptionError("scaling='block' needs a block_size, and no other scaling takes one")
        if self.delayed_scaling is not None:
            check_config(self.delayed_scaling, DelayedScaling)
        if self.seed is not None and not (is_integer(self.seed) and self.stochastic_rounding):
            raise OptionError("seed must be an integer, and needs stochastic_rounding=True")
        rounding_for(self._scheme().element, *self._rounding(0).values())
        if self.nonfinite == "propagate":
            check_stores_nan(self._scheme())
        get_method(self.calibration_method, self._method_options, self._scheme())
        if self.scale_rule is not None:
            divisors(self._scheme(), convention_of(scale_rule=self.scale_rule))
        if self.calibration_method != "minmax" and self._delay is not None:
            raise OptionError("a calibration_method needs delayed_scaling=None")

    @property
    def _delay(self) -> DelayedScaling | None:
        current = self.scaling == ScalingStrategy.PER_TOKEN or is_whole_scheme(self.format)
        return None if current else self.delayed_scaling

    @property
    def _method_options(self) -> dict[str, Any]:
        return {} if self.scale_rule is None else {"scale_rule": self.scale_rule}

    def _scheme(self) -> Scheme:
        blocks: dict[str, dict[str, Any]] = {
            ScalingStrategy.PER_CHANNEL: {"axis": self.channel_dim},
            ScalingStrategy.PER_TOKEN: {"block": (None,)},
            ScalingStrategy.BLOCK: {"block": self.block_size},
        }
        scheme = scheme_for(self.format, **blocks.get(self.scaling, {}))
        if not scheme.scaled or scheme.zero_point is not None:
            raise OptionError(f"FP8Quantizer needs a signed format with scales, not {self.format}")
        return scheme

    def _seed(self, calls: int | Array) -> Any:
        """Return the seed of the cast after ``calls`` others, or its keys if that is traced."""
        if self.seed is None:
            return None
        if isinstance(calls, int):
            return int(self.seed) + (calls << 64)
        return keys_from(calls, lambda count: keys_of(self._seed(count)))

    def _rounding(self, calls: int | Array, seed: Any = None) -> dict[str, Any]:
        return {
            "rounding": "stochastic" if self.stochastic_rounding else "nearest_even",
            "overflow": "saturate" if self.clip_to_max else "nonsaturating",
            "seed": self._seed(calls) if seed is None else seed,
            "nonfinite": self.nonfinite,
        }


class FP8Quantizer:
    """Casts a stream of tensors to FP8, by default with delayed scaling.

    Delayed scaling computes the codes, the amax and the overflow and underflow counts in one pass
    over the data. The history belongs to one stream, so use a quantizer for each, or pass each
    stream's state by hand, with ``init`` and ``step``.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> quantizer = aq.FP8Quantizer(aq.FP8Config("e4m3"))
        >>> quantizer.quantize(np.float32([1, 448])).dequantize().tolist()
        [1.0, 448.0]
        >>> quantizer.quantize(np.float32([1, 896])).dequantize().tolist()  # The scale lags.
        [1.0, 448.0]
        >>> quantizer.get_stats()  # One value overflowed, and none underflowed.
        [(1, 0)]
    """

    def __init__(self, config: FP8Config | None = None) -> None:
        self._config = FP8Config() if config is None else config
        check_config(self._config, FP8Config)
        self._scheme, self._delay = self._config._scheme(), self._config._delay
        self._state: DelayedState | None = None
        self._calls: int | Array = 0  # A Torch layer may count on its GPU.

    @property
    def config(self) -> FP8Config:
        """The quantizer's settings, which cannot be replaced."""
        return self._config

    def __repr__(self) -> str:
        scaling = "current" if self._delay is None else "delayed"
        return (
            f"<FP8Quantizer {self._scheme}, {scaling} scaling, {int(self._calls):,} tensors cast>"
        )

    def quantize(self, tensor: SupportsArrayAPI) -> QuantizedTensor:
        """Cast a tensor. Under delayed scaling, its amax then enters the history."""
        x = place(tensor)
        refuse_tracing(x, "FP8Quantizer.quantize", "q, state = quantizer.step(x, state)")
        result, self._state = self._cast(x, self._state, self._calls)
        self._calls += size_of(x) > 0
        return result

    def init(self, like: SupportsArrayAPI) -> dict[str, Array]:
        """Return the first state for ``step``: a dict of arrays whose shapes never change.

        Only the shape, library and device of ``like`` are used. The state counts the ``calls``.
        Under delayed scaling it also has ``scale``, ``history``, ``overflows`` and ``underflows``.
        """
        with working_on(state_template(like)) as template:
            state = {"calls": no_counts((), template)}
            if self._delay is not None:
                grid = self._scheme.scale_shape(tuple(like.shape))
                state |= vars(DelayedState.blank(grid, self._delay.history_window, template))
        return state

    def step(
        self,
        tensor: SupportsArrayAPI,
        state: Mapping[str, Array],
        *,
        seed: int | SupportsArrayAPI | None = None,
    ) -> tuple[QuantizedTensor, dict[str, Array]]:
        """Cast a tensor as ``quantize`` does, and return it with the next state.

        Neither the quantizer nor ``state`` changes, so this works under ``jax.jit``. ``seed``
        replaces the config's seed for this call, and may be a JAX key.

        Examples:
            >>> import numpy as np
            >>> import anyquant as aq
            >>> fp8, x = aq.FP8Quantizer(), np.float32([1, 896])
            >>> state = fp8.init(x)
            >>> q, state = fp8.step(x, state)
            >>> q.scale.item(), state["calls"].item()
            (2.0, 1)
        """
        x, history = place(tensor), None
        if self._delay is None:
            check_state(state, ["calls"])
        else:
            history = DelayedState.given(state, self._delay)
        calls = state["calls"]
        count = calls if is_traced(calls) else int(calls)
        result, history = self._cast(x, history, count, seed, first=count == 0)
        with working_on(calls if history is None else beside(calls, history.scale)) as calls:
            calls = saturating_count(calls, int(size_of(x) > 0))
        return result, {"calls": calls, **({} if history is None else vars(history))}

    def _cast(
        self,
        x: Array,
        state: DelayedState | None,
        calls: int | Array,
        seed: Any = None,
        join: Join | None = None,
        first: bool | Array = False,
    ) -> tuple[QuantizedTensor, DelayedState | None]:
        """Return the cast that follows ``calls`` others, and the state after it."""
        rule, options = self._delay, self._config._rounding(calls, seed)
        if rule is None or size_of(x) == 0:
            options |= {"method": self._config.calibration_method, **self._config._method_options}
            return quantize(x, self._scheme, **options), state
        cast = partial(self._delayed, rule=rule, options=options, join=join)
        # Functions from outside get the user's own arrays.
        is_ours = join is None and seed is None and not callable(rule.amax)
        result: tuple[QuantizedTensor, DelayedState] = (
            run_on_host(cast, x, state, calls, first) if is_ours else cast(x, state, calls, first)
        )
        return result

    def _delayed(
        self,
        x: Array,
        state: DelayedState | None,
        calls: int | Array,
        first: bool | Array,
        rule: DelayedScaling,
        options: dict[str, Any],
        join: Join | None,
    ) -> tuple[QuantizedTensor, DelayedState]:
        scheme = self._scheme
        xp, dtype, shape = namespace(x), float_dtype_name(x.dtype), tuple(x.shape)
        grid, nonfinite = scheme.scale_shape(shape), self._config.nonfinite
        if nonfinite == "raise" and is_traced(x):
            nonfinite = options["nonfinite"] = "propagate"
        if state is not None and long_axes(grid) != tuple(state.scale.shape):
            raise ShapeError(
                f"a tensor of shape {shape} has {math.prod(grid)} scale groups, but the "
                f"history has {size_of(state.scale)} {tuple(state.scale.shape)}; use a quantizer "
                "per tensor, or reset() this one"
            )
        with working_on(x):
            first = state is None or first
            state = state or DelayedState.blank(grid, 0, state_template(x))
            if first is not False:
                state = state.started(Blocks(x, scheme, nonfinite), rule, first, join)
            scale = xp.astype(beside(state.scale, x), xp.float32, copy=True)
            params = Params(xp.reshape(scale, grid))
            rounding = rounding_for(scheme.element, *options.values())
            data, tally = kernels_for(x, scheme).encode_tallied(x, scheme, params, rounding)
            tally = Tally(*map(settled, tally if join is None else join(tally)))
            strict = nonfinite == "raise" and not is_traced(tally.amax)
            if strict and bool(namespace(tally.amax).any(tally.amax == math.inf)):
                raise_nonfinite(x, "fix the data, or set nonfinite='propagate'")
            state = state.beside(tally.amax).after(tally, rule, scheme, calls + 1)
            q = assemble(data, shape, scheme, params, dtype)
            if nonfinite == "propagate" and not rounding.keep_infinity:
                q = with_nan_for(x, q)
            return q, state

    def dequantize(self, fp8_tensor: QuantizedTensor, dtype: str | DType | None = None) -> Array:
        """Decode a tensor with its own format and scales, as ``aq.dequantize`` does."""
        return dequantize(fp8_tensor, dtype)

    def get_stats(self) -> list[tuple[int, int]] | None:
        """Return (overflows, underflows) so far per scale group, or None without a history."""
        if self._state is None:
            return None
        counts = (self._state.overflows, self._state.underflows)
        return list(zip(*(flatten(host().adopt(count)).tolist() for count in counts), strict=True))

    def reset_stats(self) -> None:
        """Clear the counts, keeping the scales and their history."""
        self._state = self._state and self._state.without_counts()

    def reset(self) -> None:
        """Forget the scales, their history and the counts."""
        self._state, self._calls = None, 0

    def state_dict(self) -> dict[str, Array]:
        """Return a header and copies of the state, as arrays that ``aq.save`` can write."""
        fields = {"scheme": describe(self._scheme), "calls": int(self._calls)}
        return pack_state("FP8", fields, vars(self._state) if self._state else {})

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        """Resume from the ``state_dict`` of a quantizer with the same format and scaling."""
        fields, arrays = unpack_state("FP8", state)
        calls, scheme = fields.get("calls"), scheme_from(fields.get("scheme"))
        if not is_integer(calls) or calls < 0:
            raise FileFormatError("the FP8 state's header is incomplete")
        if scheme != self._scheme:
            raise CalibrationError(f"the state is for {scheme}, not for {self._scheme}")
        if arrays and self._delay is None:
            raise CalibrationError(
                "the state has a history, but this quantizer uses current scaling"
            )
        self._state, self._calls = _checked(arrays) if arrays else None, calls


def _checked(arrays: dict[str, Array]) -> DelayedState:
    history = tuple(arrays["history"].shape) if "history" in arrays else ()
    groups = history[1:]
    expected = {"scale": ("float32", groups), "history": ("float32", history or (1,))}
    check_arrays(arrays, expected | dict.fromkeys(("overflows", "underflows"), ("int", groups)))
    xp, scale = namespace(arrays["scale"]), arrays["scale"]
    if not bool(xp.all(xp.isfinite(scale) & (scale > 0))):
        raise FileFormatError("the FP8 state has a scale that is not a positive number")
    check_range("history", arrays["history"], 0, FLOAT32_MAX)
    for name in ("overflows", "underflows"):
        check_range(name, arrays[name], 0, math.inf)
    return DelayedState(**arrays)
