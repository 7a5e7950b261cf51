"""A module that applies an ``FP8Quantizer`` in the forward or the backward pass."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import anyquant as aq


class FP8Cast(nn.Module):
    """Casts the values that pass through it or, if ``backward``, their gradients."""

    def __init__(self, config: aq.FP8Config, backward: bool = False) -> None:
        super().__init__()
        self.quantizer, self.backward = aq.FP8Quantizer(config), backward

    def extra_repr(self) -> str:
        return str(self.quantizer.config.format)

    def forward(self, x: Tensor) -> Tensor:
        return _Cast.apply(x, self) if x.requires_grad or not self.backward else x

    def cast(self, x: Tensor) -> Tensor:
        quantizer = self.quantizer
        if not self.training:  # Evaluation must not change the amax history.
            quantizer = aq.FP8Quantizer(replace(quantizer.config, delayed_scaling=None))
        with aq.use_backend("torch"):
            values: Tensor = quantizer.quantize(x).dequantize()
        return values

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        for name, array in self.quantizer.state_dict().items():
            state[prefix + name] = torch.as_tensor(array)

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


class _Cast(torch.autograd.Function):
    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(context: Any, x: Tensor, step: FP8Cast) -> Tensor:
        context.step = step
        # The input is copied, because a later operation may modify the result in place.
        return x.clone() if step.backward else step.cast(x)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return context.step.cast(upstream) if context.step.backward else upstream, None
