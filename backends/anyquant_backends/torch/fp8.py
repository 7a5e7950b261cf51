"""A module that applies an ``FP8Quantizer`` in the forward or the backward pass."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

import anyquant as aq
from anyquant.extend import cast_jointly
from anyquant_backends.torch.recomputation import decide_once, in_backward
from anyquant_backends.torch.recording import is_exporting, is_recording
from anyquant_backends.torch.stateful import Stateful, module_of, new_site


def _state_entry(name: str) -> property:
    return property(lambda cast: cast._state().get(name))


class FP8Cast(Stateful):
    """Casts the values that pass through it or, if ``backward``, their gradients."""

    is_weight = False  # Every rank holds the same weight, so its amax needs no communication.
    # torch.distributed.checkpoint looks up each key of the state dict as an attribute.
    header, scale, history, overflows, underflows = map(
        _state_entry, ("header", "scale", "history", "overflows", "underflows")
    )

    def __init__(self, config: aq.FP8Config, name: str, slot: str) -> None:
        super().__init__()
        self.quantizer = aq.FP8Quantizer(config)
        self.backward, self.is_weight = slot == "gradient", slot == "weight"
        self._register(f"the {slot} of {name or 'the model'}")

    def _register(self, name: str) -> None:
        super()._register(name)
        config = self.quantizer.config
        if config.stochastic_rounding and config.seed is None:
            # With a seed, the noise depends only on the state, so a recomputation repeats it.
            state, seed = self.quantizer.state_dict(), int(torch.randint(2**31, (), device="cpu"))
            self.quantizer = aq.FP8Quantizer(replace(config, seed=seed))
            self.quantizer.load_state_dict(state)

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
        return _Cast.apply(x, self)

    def cast_values(self, x: Tensor, site: int = 0) -> Tensor:
        if self.backward:
            self._find_replicas()
            return x.clone()  # A later operation may modify the result in place.
        if not self.training:
            return self._cast(x, [])
        values = None

        def advance() -> tuple[aq.FP8Quantizer, list[Any]]:
            nonlocal values
            self._find_replicas()
            before, received = copy.copy(self.quantizer), list[Any]()
            values = self._cast(x, received)
            return before, received

        before, received = decide_once(self, site, advance)
        if values is not None:
            return values
        # A recomputation starts from the earlier state, and hears again what the ranks said then.
        answers = iter(received)
        return _round_trip(copy.copy(before), x, (lambda _: next(answers)) if received else None)

    def cast_gradient(self, upstream: Tensor) -> Tensor:
        return self._cast(upstream, []) if self.backward else upstream

    def _find_replicas(self) -> None:
        if self.training and not in_backward() and self.replicas.find():
            state = {name: array.cpu() for name, array in self._state().items()}
            self.quantizer.load_state_dict(self.replicas.gather(state)[0])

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

        return _round_trip(quantizer, x, gather if replicas.groups and not self.is_weight else None)

    def _state(self) -> dict[str, Tensor]:
        return {name: torch.as_tensor(array) for name, array in self.quantizer.state_dict().items()}

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        state.update({prefix + name: array for name, array in self._state().items()})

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
        if own:
            self.quantizer.load_state_dict(own)
        else:
            missing.extend(prefix + name for name in self.quantizer.state_dict())


def _round_trip(quantizer: aq.FP8Quantizer, x: Tensor, gather: Any = None) -> Tensor:
    with aq.use_backend("torch"):
        q = quantizer.quantize(x) if gather is None else cast_jointly(quantizer, x, gather)
        values: Tensor = q.dequantize()
    return values


class _Cast(torch.autograd.Function):
    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(context: Any, x: Tensor, step: FP8Cast) -> Tensor:
        context.step = step
        return step.cast_values(x)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return context.step.cast_gradient(upstream), None


@torch.library.custom_op("anyquant::fp8_cast", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _cast_operator(
    x: Tensor, handle: Tensor, site: int, casts_gradient: bool, is_gradient: bool
) -> Tensor:
    step: FP8Cast = module_of(handle)
    return (step.cast_gradient(x) if is_gradient else step.cast_values(x, site)).contiguous()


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
