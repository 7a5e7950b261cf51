"""How much the model's output depends on each layer, from gradients.

The gradient is that of the log-likelihood of labels drawn from the model's own logits, so that its
square estimates the curvature of the KL divergence. Other outputs take a random direction.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anyquant import CalibrationError
from anyquant.extend import Sensitivity
from anyquant_backends.torch.kinds import kind_of, rows_of
from anyquant_backends.torch.tracing import Call, replacing, tensors_in

Modules = Mapping[str, nn.Module]

_ENOUGH_ROWS = 4096  # for a layer's sensitivity, which is an average
_EVEN_SHARE = 0.25


def of_weights(
    model: nn.Module, calls: list[Call], layers: Modules, blocks: Modules
) -> dict[str, Sensitivity]:
    """The rank-one fit of the sum, over tokens, of gradient[i]**2 * input[j]**2."""
    sums: dict[str, tuple[Tensor, Tensor]] = {}
    counts = dict.fromkeys(layers, 0)

    def note(name: str, x: Tensor, gradient: Tensor) -> None:
        if (rows := rows_of(x, layers[name])) is not None:
            inputs, outputs = rows.float().square(), gradient.float().square()
            before = sums.get(name, (0, 0))
            sums[name] = before[0] + inputs.sum(1) @ outputs, before[1] + outputs.sum(1) @ inputs
            counts[name] += len(inputs)

    for number, call in enumerate(calls):
        _backward(model, call, number, layers, blocks, note)
        if max(counts.values(), default=0) >= _ENOUGH_ROWS:
            break
    return {
        name: Sensitivity(rows / rows.sum(), columns)
        for name, (rows, columns) in sums.items()
        if 0 < rows.sum() < torch.inf
    }


def of_tokens(
    model: nn.Module, calls: list[Call], layers: Modules, blocks: Modules
) -> dict[str, list[Tensor]]:
    found: dict[str, list[Tensor]] = {name: [] for name in layers}
    for number, call in enumerate(calls):
        _backward(
            model,
            call,
            number,
            layers,
            blocks,
            lambda name, _, gradient: found[name].append(gradient.float().square().sum(1)),
        )
    # One draw of labels is noisy, so a share of every token's importance is the mean.
    means = {
        name: torch.cat(each).mean() for name, each in found.items() if len(each) == len(calls)
    }
    return {
        name: [each + _EVEN_SHARE * mean for each in found[name]]
        for name, mean in means.items()
        if 0 < mean < torch.inf
    }


def _backward(
    model: nn.Module,
    call: Call,
    seed: int,
    layers: Modules,
    blocks: Modules,
    note: Callable[[str, Tensor, Tensor], None],
) -> None:
    """Calls ``note(name, input, the output's gradient as rows)`` for each layer it reaches."""
    anchor = torch.zeros((), requires_grad=True)

    def tapped(name: str, forward: Any) -> Any:
        def noted(x: Tensor, gradient: Tensor) -> None:
            channels = -len(layers[name].kernel_size) - 1 if kind_of(layers[name]) == "conv" else -1
            note(name, x, gradient.movedim(channels, -1).reshape(-1, gradient.shape[channels]))

        return lambda x, *rest: _Tap.apply(forward(x, *rest), x.detach(), anchor, noted)

    # Blocks are run again on the way back, so that only one's weights and activations are held.
    again = replacing(blocks, lambda _, forward: partial(checkpoint, forward, use_reentrant=False))
    with ExitStack() as stack, torch.enable_grad(), again, replacing(layers, tapped):
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        output, direction = _direction(call.on(model), seed)
        torch.autograd.grad(output, anchor, direction, allow_unused=True)


def _direction(result: Any, seed: int) -> tuple[Tensor, Tensor]:
    logits = getattr(result, "logits", None)
    outputs = [
        each for each in tensors_in(result if logits is None else logits) if each.requires_grad
    ]
    if not outputs:
        raise CalibrationError("no output of the model has a gradient to measure sensitivity by")
    output, noise = outputs[0], torch.Generator(outputs[0].device).manual_seed(seed)
    if logits is None:
        return output, torch.empty_like(output).normal_(generator=noise)
    chances = output.detach().float().softmax(-1)
    draws = torch.rand((*chances.shape[:-1], 1), generator=noise, device=chances.device)
    labels = torch.searchsorted(chances.cumsum(-1), draws).clamp(max=chances.shape[-1] - 1)
    return output, chances.scatter_add_(-1, labels, -torch.ones_like(draws)).to(output.dtype)


class _Tap(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, output: Tensor, x: Tensor, anchor: Tensor, note: Any) -> Tensor:
        context.save_for_backward(x)
        context.note = note
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        context.note(*context.saved_tensors, gradient)
        return gradient, None, torch.zeros(()), None
