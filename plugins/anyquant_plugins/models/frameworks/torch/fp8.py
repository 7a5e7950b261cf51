"""A module that applies an ``FP8Quantizer`` in the forward or the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.common.waits import without_waits
from anyquant.dispatch.lookup import place
from anyquant.observers.delayed import DelayedState
from anyquant.ops.transposition import transposed_with_parts
from anyquant.storage.tensor_header import write_header
from anyquant_backends.torch.recording import SAME_NOISE, is_exporting, is_recording, refuse_capture
from anyquant_plugins.models.data_parallel import cast_jointly
from anyquant_plugins.models.frameworks.fp8_recipes import Operand
from anyquant_plugins.models.frameworks.torch import operators
from anyquant_plugins.models.frameworks.torch.fp8_state import (
    keep,
    quantizer_state,
    saved_state,
    state_of,
)
from anyquant_plugins.models.frameworks.torch.recomputation import (
    Decisions,
    fingerprint_of,
    in_backward,
)
from anyquant_plugins.models.frameworks.torch.stateful import Stateful, kept, module_of, new_site


class _Start(NamedTuple):
    """What a cast took from the state, which lets a recomputation repeat it."""

    scale: Any  # This is None under current scaling.
    calls: Any
    fingerprint: Any = None


def _state_entry(name: str) -> property:
    return property(lambda cast: cast._saved_state().get(name))


class FP8Cast(Stateful):
    """Casts the values that pass through it or, if ``backward``, their gradients."""

    is_weight = False  # Every rank holds the same weight, so its amax needs no communication.
    across: aq.FP8Quantizer | None = None  # This casts the transpose, if that has its own blocks.
    is_called = False  # The layer sets this, so that only reading its weight advances no state.
    _has_range = False  # Whether a tensor has been cast whose amax is finite and above zero.
    _shape: Shape = (1, 1)  # Only a weight's history can be per block, and so needs its shape.
    # torch.distributed.checkpoint looks up each key of the state dict as an attribute.
    header, calls, scale, history, overflows, underflows = map(
        _state_entry, ("header", "calls", "scale", "history", "overflows", "underflows")
    )

    def __init__(self, operand: Operand, name: str, slot: str, weight_shape: Shape) -> None:
        super().__init__()
        self.quantizer = aq.FP8Quantizer(operand.rows)
        self.backward, self.is_weight = slot == "gradient", slot == "weight"
        if self.is_weight:
            self._shape = weight_shape
        self._register(f"the {slot} of {name or 'the model'}")
        if operand.columns is not None:
            config = _for_training(operand.columns, has_history=False)
            self.across = aq.FP8Quantizer(config)
            self._describe()

    def _register(self, name: str) -> None:
        super()._register(name)
        given = self.quantizer.config
        # The blocks of one batch are not those of the next, so they can have no history.
        config = _for_training(given, self.is_weight or given.scaling == "per_tensor")
        if config is not given:
            state, self.quantizer = state_of(self.quantizer), aq.FP8Quantizer(config)
            self._restore(state)
        self._last: _Start | None = None
        self._describe()

    def _describe(self) -> None:
        """Prepare what a graph must know of the schemes, which Dynamo cannot compute."""
        self.has_axis = self.quantizer._scheme.axis is not None
        self.has_blocks = self.quantizer._scheme.block is not None
        own = transposed_with_parts(self.quantizer._scheme)
        scheme = own if self.across is None else self.across._scheme
        self.transposed_header = write_header(scheme, ()).decode()
        self.run_length = scheme.transform.size or 1 if scheme.transform else 1

    def extra_repr(self) -> str:
        return str(self.quantizer.config.format)

    def forward(self, x: Tensor) -> Tensor:
        if is_recording():
            if is_exporting():
                raise aq.CalibrationError(
                    "cannot export or trace a model that is prepared for FP8 training; "
                    "call aq.convert_model first"
                )
            values: Tensor = _cast_operator(x, self._handle, new_site(), self.backward, False)
            return values
        if self.backward and not x.requires_grad:
            self.find_replicas()
            return x
        is_call, self.is_called = self.is_called, False
        return _CastFunction.apply(x, self, self.values_of(x.detach(), is_call))

    def values_of(self, x: Tensor, is_call: bool = True) -> Tensor:
        self.find_replicas()
        # A later operation may modify the result in place.
        return x.clone() if self.backward else operators.decode(self.cast(x, is_call)[0])

    def gradient_of(self, upstream: Tensor) -> Tensor:
        return operators.decode(self.cast(upstream)[0]) if self.backward else upstream

    def find_replicas(self) -> None:
        if self.training and not in_backward() and self.replicas.find():
            state = {name: array.cpu() for name, array in state_of(self.quantizer).items()}
            self._restore(self.replicas.gather(state)[0])

    def cast(
        self, x: Tensor, is_call: bool = True
    ) -> tuple[aq.QuantizedTensor, Callable[[], aq.QuantizedTensor]]:
        """Return the codes of ``x``, and a function that gives those of its transpose."""
        x = x.detach()
        with aq.use_backend("torch"):
            q, calls = self._cast_once(x, is_call)

        def transposed() -> aq.QuantizedTensor:
            if self.across is None:
                return q.T
            with aq.use_backend("torch"):
                return _cast_by(self.across, x.T, None, calls)[0]

        return q, transposed

    def _cast_once(self, x: Tensor, is_call: bool) -> tuple[aq.QuantizedTensor, Any]:
        """Return the codes and the call's number. A recomputation does not advance the state."""
        quantizer, advances = self.quantizer, not self.replicas.bypassed
        if not self.training:  # Evaluation must not change the amax history.
            quantizer = aq.FP8Quantizer(replace(quantizer.config, delayed_scaling=None))
        if not self.training or (quantizer._delay is None and not self._is_stochastic):
            return _cast_by(quantizer, x, None, 0)[0], 0
        if isinstance(quantizer._calls, Tensor) and quantizer._calls.device != x.device:
            quantizer._calls = int(quantizer._calls)
        if self.is_weight:
            return self._cast_weight(x, advances and is_call)
        casts = []

        def advance() -> _Start:
            calls = quantizer._calls + 0
            casts.append(self._cast(x, None, calls, advances))
            return _Start(None if quantizer._delay is None else casts[0].scale, calls)

        start = advance() if self.backward else self.decisions.once_per_call(x, advance)
        return (casts or [self._cast(x, start.scale, start.calls, False)])[0], start.calls

    def _cast_weight(self, x: Tensor, advances: bool) -> tuple[aq.QuantizedTensor, Any]:
        """Advance the state only when the weight has changed, however often it is cast."""
        quantizer, last, mark = self.quantizer, self._last, fingerprint_of(x)
        scale, calls, is_new = None, quantizer._calls + 0, True
        if last is not None and last.fingerprint.device == x.device:
            is_new = not in_backward() and (mark != last.fingerprint).any()
            if isinstance(is_new, Tensor) and isinstance(calls, Tensor) and quantizer._state:
                scale = quantizer._state.scale.reshape(last.scale.shape).where(is_new, last.scale)
                calls = calls.where(is_new, last.calls)
            elif not (is_new := bool(is_new)):
                scale, calls = last.scale, last.calls
        q = self._cast(x, scale, calls, advances and is_new)
        if advances and is_new is not False:
            if isinstance(quantizer._calls, Tensor) and isinstance(calls, int):
                calls = torch.full_like(quantizer._calls, calls)
            now = _Start(None if quantizer._delay is None else q.scale, calls, mark)
            parts = zip(last or [None] * 3, now, strict=True)
            self._last = _Start(*(kept(a, b) if isinstance(b, Tensor) else b for a, b in parts))
        return q, calls

    @property
    def _is_stochastic(self) -> bool:
        return any(own and own.config.stochastic_rounding for own in (self.quantizer, self.across))

    def _cast(
        self, x: Tensor, scale: Tensor | None, calls: Any, advances: bool | Tensor
    ) -> aq.QuantizedTensor:
        """Cast with an earlier ``scale``, or else the state's. Keep the state if it advances."""
        quantizer, state = self.quantizer, self.quantizer._state
        if scale is not None:
            state = state or DelayedState.blank(tuple(scale.shape), 0, x)
            state = replace(state, scale=scale.reshape(state.scale.shape))
        if self._is_stochastic:
            refuse_capture(x, SAME_NOISE)
        is_shared = quantizer._delay is not None and not self.is_weight and advances is True
        if is_joint := is_shared and bool(self.replicas.groups):
            q, state = cast_jointly(quantizer, x, state, calls, self.replicas.gather)
        else:
            q, state = _cast_by(quantizer, x, state, calls)
        if advances is False or not (is_joint or x.numel()):
            return q
        if state is not None and not self._has_range:
            self._has_range = bool(state.history.any())
        if state is None or self._has_range:
            keep(quantizer, state, advances, counts_on_host=self._is_stochastic)
        else:  # A first tensor that overflowed must not set the next scale.
            quantizer.reset()
        return q

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        is_delayed = self.quantizer.config.delayed_scaling is not None
        state = {name: array.clone() for name, array in state.items()}  # It may change in place.
        self.quantizer.load_state_dict(state if is_delayed else {"header": state["header"]})
        self.decisions, self._has_range, self._last = Decisions(), False, None

    def _saved_state(self) -> dict[str, Tensor]:
        return saved_state(self.quantizer, self._shape)

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        state.update({prefix + name: array for name, array in self._saved_state().items()})

    def _load_from_state_dict(
        self,
        state: Mapping[str, Tensor],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        if "header" not in own:
            missing.extend(prefix + name for name in self._saved_state())
        else:
            self._restore(quantizer_state(own) if "calls" in own else own)


def _for_training(config: aq.FP8Config, has_history: bool) -> aq.FP8Config:
    if config.nonfinite == "raise":  # A loss scaler must see an overflow, to lower its scale.
        config = replace(config, nonfinite="propagate")
    if config.delayed_scaling is not None and not has_history:
        config = replace(config, delayed_scaling=None)
    if config.stochastic_rounding and config.seed is None:
        # With a seed, the noise depends only on the state, so a recomputation repeats it.
        config = replace(config, seed=int(torch.randint(2**31, (), device="cpu")))
    return config


def _cast_by(
    quantizer: aq.FP8Quantizer, x: Tensor, state: DelayedState | None, calls: Any
) -> tuple[aq.QuantizedTensor, DelayedState | None]:
    with without_waits(x):
        return quantizer._cast(place(x), state, calls)


class _CastFunction(torch.autograd.Function):
    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(context: Any, x: Tensor, step: FP8Cast, values: Tensor) -> Tensor:
        context.step = step
        return values.detach()  # Autograd forbids in-place changes to an input that is returned.

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.step.gradient_of(upstream), None, None


@torch.library.custom_op("anyquant::fp8_cast", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _cast_operator(
    x: Tensor, handle: Tensor, site: int, casts_gradient: bool, is_gradient: bool
) -> Tensor:
    step: FP8Cast = module_of(handle)
    return (step.gradient_of(x) if is_gradient else step.values_of(x)).contiguous()


@_cast_operator.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, handle, ctx.site, ctx.casts_gradient, _ = inputs
    ctx.save_for_backward(handle)


def _differentiate(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    if context.casts_gradient:
        upstream = _cast_operator(upstream, *context.saved_tensors, context.site, True, True)
    return upstream, None, None, None, None


_cast_operator.register_autograd(_differentiate, setup_context=_save)
