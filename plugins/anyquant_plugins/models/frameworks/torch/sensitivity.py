"""Estimates from gradients how much the model's output depends on each layer.

The loss is the negative log-likelihood of labels sampled from the model's own logits, so the
squared gradient estimates the curvature of the KL divergence (the Fisher information). A model
without logits gets a random Gaussian gradient at its output.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anyquant import CalibrationError
from anyquant_plugins.models.calibration.runner import Sensitivity
from anyquant_plugins.models.frameworks.torch.kinds import channel_axis, kind_of, rows_of, weight_of
from anyquant_plugins.models.frameworks.torch.structure import (
    Call,
    Forward,
    Modules,
    replacing,
    tensors_in,
)

_ENOUGH_ROWS = 4096  # A sensitivity is an average, so more rows than this add little.
_EVEN_SHARE = 0.25
_OUTPUT_BLOCK = 1024  # Whole matrices could take several times the memory of the weights.


def of_weights(
    model: nn.Module, calls: list[Call], layers: Modules, blocks: Modules
) -> dict[str, Sensitivity]:
    """Return each layer's rank-one fit of ``gradient[i]**2 * input[j]**2``, summed over tokens."""
    sums: dict[str, tuple[Tensor, Tensor]] = {}
    counts = dict.fromkeys(layers, 0)

    def note(name: str, x: Tensor, gradient: Tensor) -> None:
        if kind_of(layers[name]) == "embedding":  # Any row may be looked up in other data.
            columns = gradient.float().square().sum(0) + sums.get(name, (0, 0))[1]
            sums[name] = columns.new_ones(weight_of(layers[name]).shape[0]), columns
            counts[name] += len(gradient)
        elif (rows := rows_of(x, layers[name])) is not None:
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


def summed(parts: list[Sensitivity]) -> Sensitivity:
    """Return the rank-one fit of a sum of sensitivities, each of whose rows add up to 1."""
    if len(parts) == 1:
        return parts[0]
    rows = torch.stack([each.rows * each.columns.sum() for each in parts]).sum(0)
    return Sensitivity(rows / rows.sum(), torch.stack([each.columns for each in parts]).sum(0))


def at_outputs(
    model: nn.Module, calls: list[Call], layers: Modules, blocks: Modules
) -> dict[str, list[Tensor]]:
    """Return the gradients at each layer's output as rows, for the first few batches."""
    found: dict[str, list[Tensor]] = {name: [] for name in layers}
    for number, call in enumerate(calls):
        _backward(model, call, number, layers, blocks, lambda name, _, g: found[name].append(g))
        if max(sum(map(len, each)) for each in found.values()) >= _ENOUGH_ROWS:
            break
    return found


def of_outputs(
    model: nn.Module, calls: list[Call], layers: Modules, blocks: Modules
) -> dict[str, list[Tensor]]:
    """Return the diagonal blocks of the sum of ``gradient.T @ gradient`` at each layer's output."""
    sums: dict[str, list[Tensor]] = {}
    counts = dict.fromkeys(layers, 0)

    def note(name: str, x: Tensor, gradient: Tensor) -> None:
        parts = torch.split(gradient.float(), _OUTPUT_BLOCK, dim=1)
        earlier = sums.get(name) or [parts[0].new_zeros(())] * len(parts)
        sums[name] = [part.T @ part + total for part, total in zip(parts, earlier, strict=True)]
        counts[name] += len(gradient)

    for number, call in enumerate(calls):
        _backward(model, call, number, layers, blocks, note)
        if max(counts.values(), default=0) >= 2 * _ENOUGH_ROWS:
            break
    return {name: own for name, own in sums.items() if all(x.isfinite().all() for x in own)}


def of_tokens(
    model: nn.Module, calls: list[Call], layers: Modules, blocks: Modules
) -> dict[str, list[Tensor]]:
    """Return the squared norm of each token's output gradient, by layer and batch."""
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
    # One sample of labels is noisy, so a fraction of the mean is added to every token.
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
    """Backpropagate one batch, calling ``note(name, input, output gradient as rows)`` per layer."""
    # Every layer's output is made to depend on this scalar, so no weight needs a gradient.
    anchor = torch.zeros((), requires_grad=True)

    def tapped(name: str, forward: Forward) -> Forward:
        def noted(x: Tensor, gradient: Tensor) -> None:
            channels = channel_axis(layers[name])
            note(name, x, gradient.movedim(channels, -1).reshape(-1, gradient.shape[channels]))

        def run(*arguments: Any, **keywords: Any) -> Tensor:
            x = Call(arguments, keywords).first
            return _Tap.apply(forward(*arguments, **keywords), x.detach(), anchor, noted)

        return run

    # Gradient checkpointing keeps only one block's weights and activations in memory at a time.
    again = replacing(blocks, lambda _, forward: partial(checkpoint, forward, use_reentrant=False))
    with ExitStack() as stack, torch.enable_grad(), again, replacing(layers, tapped):
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        output, direction = _direction(call.on(model), seed)
        torch.autograd.grad(output, anchor, direction, allow_unused=True)


def _direction(result: Any, seed: int) -> tuple[Tensor, Tensor]:
    """Return the model's output tensor, and the gradient to backpropagate from it."""
    logits = getattr(result, "logits", None)
    outputs = [
        each for each in tensors_in(result if logits is None else logits) if each.requires_grad
    ]
    if not outputs:
        raise CalibrationError(
            "sensitivity cannot be measured, because no output of the model has a gradient"
        )
    output, noise = outputs[0], torch.Generator(outputs[0].device).manual_seed(seed)
    if logits is None:
        return output, torch.empty_like(output).normal_(generator=noise)
    probabilities = output.detach().float().softmax(-1)
    draws = torch.rand((*probabilities.shape[:-1], 1), generator=noise, device=probabilities.device)
    labels = torch.searchsorted(probabilities.cumsum(-1), draws).clamp(
        max=probabilities.shape[-1] - 1
    )
    return output, probabilities.scatter_add_(-1, labels, -torch.ones_like(draws)).to(output.dtype)


class _Tap(torch.autograd.Function):
    """Passes a layer's output on, and calls ``note(x, gradient)`` in the backward pass."""

    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(
        context: Any,
        output: Tensor,
        x: Tensor,
        anchor: Tensor,
        note: Callable[[Tensor, Tensor], None],
    ) -> Tensor:
        context.save_for_backward(x)
        context.note = note
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        context.note(*context.saved_tensors, gradient)
        return gradient, None, torch.zeros(()), None
