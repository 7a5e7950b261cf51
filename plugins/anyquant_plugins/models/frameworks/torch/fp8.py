"""A module that applies an ``FP8Quantizer`` in the forward or the backward pass."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant_backends.torch.recording import is_exporting, is_recording
from anyquant_plugins.models.data_parallel import cast_jointly
from anyquant_plugins.models.frameworks.torch.quantizers import header_bytes
from anyquant_plugins.models.frameworks.torch.recomputation import Decisions, in_backward
from anyquant_plugins.models.frameworks.torch.stateful import Stateful, module_of, new_site


def _state_entry(name: str) -> property:
    return property(lambda cast: cast._saved_state().get(name))


class FP8Cast(Stateful):
    """Casts the values that pass through it or, if ``backward``, their gradients."""

    is_weight = False  # Every rank holds the same weight, so its amax needs no communication.
    is_called = False  # The layer sets this, since a mere read of its weight advances nothing.
    _has_range = False  # Whether a tensor has been cast whose amax is finite and above zero.
    _shape: Shape = (1, 1)  # This is a weight's shape. Other tensors have a history per tensor.
    # torch.distributed.checkpoint looks up each key of the state dict as an attribute.
    header, calls, scale, history, overflows, underflows = map(
        _state_entry, ("header", "calls", "scale", "history", "overflows", "underflows")
    )

    def __init__(self, config: aq.FP8Config, name: str, slot: str, weight_shape: Shape) -> None:
        super().__init__()
        self.quantizer = aq.FP8Quantizer(config)
        self.backward, self.is_weight = slot == "gradient", slot == "weight"
        if self.is_weight:
            self._shape = weight_shape
        self._register(f"the {slot} of {name or 'the model'}")

    def _register(self, name: str) -> None:
        super()._register(name)
        given = config = self.quantizer.config
        if config.nonfinite == "raise":  # A loss scaler must see an overflow, to lower its scale.
            config = replace(config, nonfinite="propagate")
        if config.scaling != "per_tensor" and not self.is_weight:
            # The blocks of one batch are not those of the next, so they can have no history.
            config = replace(config, delayed_scaling=None)
        if config.stochastic_rounding and config.seed is None:
            # With a seed, the noise depends only on the state, so a recomputation repeats it.
            config = replace(config, seed=int(torch.randint(2**31, (), device="cpu")))
        if config is not given:
            state, self.quantizer = self._state(), aq.FP8Quantizer(config)
            self._restore(state)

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
            self._find_replicas()
            return x
        is_call, self.is_called = self.is_called, False
        return _CastFunction.apply(x, self, self.cast_values(x.detach(), is_call))

    def cast_values(self, x: Tensor, is_call: bool = True) -> Tensor:
        self._find_replicas()
        if self.backward:
            return x.clone()  # A later operation may modify the result in place.
        if not self.training:
            return self._cast(x, [])
        is_read = self.is_weight and (self.replicas.bypassed or not is_call)
        if is_read and not self.decisions.has_seen(x):
            return _round_trip(copy.copy(self.quantizer), x)
        values = None

        def advance() -> tuple[aq.FP8Quantizer, list[Any]]:
            nonlocal values
            before, received = copy.copy(self.quantizer), list[Any]()
            values = self._cast(x, received)
            return before, received

        decide = self.decisions.once_per_value if self.is_weight else self.decisions.once_per_call
        before, received = decide(x, advance)
        if values is not None:
            return values
        # A recomputation starts from the earlier state, and reuses what the ranks sent then.
        answers = iter(received)
        return _round_trip(copy.copy(before), x, (lambda _: next(answers)) if received else None)

    def cast_gradient(self, upstream: Tensor) -> Tensor:
        return self._cast(upstream, []) if self.backward else upstream

    def _find_replicas(self) -> None:
        if self.training and not in_backward() and self.replicas.find():
            state = {name: array.cpu() for name, array in self._state().items()}
            self._restore(self.replicas.gather(state)[0])

    def _cast(self, x: Tensor, received: list[Any]) -> Tensor:
        """Cast ``x``, and append to ``received`` each answer from the other ranks."""
        quantizer, replicas = self.quantizer, self.replicas
        if not self.training:  # Evaluation must not change the amax history.
            return _round_trip(aq.FP8Quantizer(replace(quantizer.config, delayed_scaling=None)), x)
        if replicas.bypassed:
            return _round_trip(copy.copy(quantizer), x)

        def gather(own: Any) -> Any:
            received.append(replicas.gather(own))
            return received[-1]

        values = _round_trip(
            quantizer, x, gather if replicas.groups and not self.is_weight else None
        )
        if not self._has_range:
            history = self._state().get("history")  # Current scaling has no history.
            self._has_range = bool(x.numel() if history is None else history.any())
            if history is not None and not self._has_range:
                quantizer.reset()  # A first tensor that overflowed must not set the next scale.
        return values

    def _state(self) -> dict[str, Tensor]:
        return {name: torch.as_tensor(array) for name, array in self.quantizer.state_dict().items()}

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        is_delayed = self.quantizer.config.delayed_scaling is not None
        self.quantizer.load_state_dict(state if is_delayed else {"header": state["header"]})
        self.decisions, self._has_range = Decisions(), False

    def _saved_state(self) -> dict[str, Tensor]:
        """Return the state in a form that can be averaged, or filled in place.

        Its shapes and its header never change, and the history's unused rows hold -1.
        """
        state = self._state()
        fields = json.loads(header_bytes(state.pop("header")))
        blank = self.quantizer.init(torch.zeros((), dtype=torch.float32).expand(self._shape))
        saved = {**blank, **state, "calls": torch.tensor(fields["calls"])}
        if "history" in blank:
            used = state.get("history", blank["history"][:0])
            unused = max(len(blank["history"]) - len(used), 0)
            saved["history"] = torch.cat([used.new_full((unused, *used.shape[1:]), -1), used])
        return {"header": _header_for({**fields, "calls": 0}).float(), **saved}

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
            self._restore(_quantizer_state(own) if "calls" in own else own)


def _header_for(fields: Mapping[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def _quantizer_state(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Turn the result of ``_saved_state`` back into an ``FP8Quantizer``'s state dict."""
    state = dict(saved)
    try:
        fields = {**json.loads(header_bytes(state.pop("header"))), "calls": int(state.pop("calls"))}
    except (ValueError, TypeError) as error:
        raise aq.FileFormatError(f"the FP8 state's header is damaged: {error}") from None
    if "history" in state:
        history = state["history"]
        state["history"] = history[~(history < 0).reshape(len(history), -1).any(dim=1)]
        state |= {name: state[name].long() for name in state.keys() & {"overflows", "underflows"}}
    return {"header": _header_for(fields), **(state if len(state.get("history", ())) else {})}


def _round_trip(quantizer: aq.FP8Quantizer, x: Tensor, gather: Any = None) -> Tensor:
    with aq.use_backend("torch"):
        q = quantizer.quantize(x) if gather is None else cast_jointly(quantizer, x, gather)
        values: Tensor = q.dequantize()
    return values


class _CastFunction(torch.autograd.Function):
    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(context: Any, x: Tensor, step: FP8Cast, values: Tensor) -> Tensor:
        context.step = step
        return values.detach()  # Autograd forbids in-place changes to an input that is returned.

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.step.cast_gradient(upstream), None, None


@torch.library.custom_op("anyquant::fp8_cast", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _cast_operator(
    x: Tensor, handle: Tensor, site: int, casts_gradient: bool, is_gradient: bool
) -> Tensor:
    step: FP8Cast = module_of(handle)
    return (step.cast_gradient(x) if is_gradient else step.cast_values(x)).contiguous()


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
