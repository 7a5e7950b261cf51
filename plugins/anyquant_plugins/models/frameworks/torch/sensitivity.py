"""Estimates from gradients how much the model's output depends on each layer.

The loss is the negative log-likelihood of labels sampled from the model's own logits, so the
squared gradient estimates the curvature of the KL divergence (the Fisher information). A model
without logits gets a random Gaussian gradient at its output.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anyquant import CalibrationError
from anyquant.errors import is_out_of_memory
from anyquant_plugins.models.calibration.gradient_statistics import (
    ENOUGH_ROWS,
    OutputHessians,
    TokenImportances,
)
from anyquant_plugins.models.calibration.runner import Sensitivity
from anyquant_plugins.models.frameworks.torch.kinds import channel_axis, kind_of, rows_of, weight_of
from anyquant_plugins.models.frameworks.torch.shelf import release_freed
from anyquant_plugins.models.frameworks.torch.structure import (
    Call,
    Forward,
    Modules,
    copied,
    replacing,
    tensors_in,
)


@dataclass
class Gradients:
    """Measures ``layers`` on the batches in ``calls``. The ``blocks`` are checkpointed."""

    model: nn.Module
    calls: list[Call]
    layers: Modules
    blocks: Modules

    def of_weights(self) -> dict[str, Sensitivity]:
        """Return each layer's rank-one fit of ``gradient[i]**2 * input[j]**2`` over all tokens."""
        sums: dict[str, tuple[Tensor, Tensor]] = {}

        def note(name: str, x: Tensor, gradient: Tensor) -> None:
            layer, outputs = self.layers[name], gradient.float().square()
            rows, columns = sums.get(name, (0, 0))
            if kind_of(layer) == "embedding":  # Any row may be looked up in other data.
                sums[name] = outputs.new_ones(weight_of(layer).shape[0]), columns + outputs.sum(0)
            elif (inputs := rows_of(x, layer)) is not None:
                inputs = inputs.float().square()
                sums[name] = rows + inputs.sum(1) @ outputs, columns + outputs.sum(1) @ inputs

        def note_weight(name: str, gradient: Tensor) -> None:
            (rows, columns), squares = sums.get(name, (0, 0)), gradient.float().square()
            sums[name] = rows + squares.sum(1), columns + squares.sum(0)

        scale = self._backpropagate(note, ENOUGH_ROWS, sums, note_weight)
        return {
            name: Sensitivity(rows / rows.sum(), columns / scale)
            for name, (rows, columns) in sums.items()
            if 0 < rows.sum() < torch.inf
        }

    def at_outputs(self) -> dict[str, list[Tensor]]:
        """Return the gradients at each layer's output as rows, for the first few batches.

        There are none for a model that cannot be differentiated. The driver then says so.
        """
        rows = defaultdict[str, list[Tensor]](list)
        try:
            self._backpropagate(lambda n, _, g: rows[n].append(g.float()), ENOUGH_ROWS, rows)
        except (CalibrationError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            return {}
        return rows

    def of_outputs(self) -> dict[str, list[Tensor]]:
        sums = OutputHessians()
        self._backpropagate(lambda n, _, g: sums.add(n, g.float()), 2 * ENOUGH_ROWS, self.layers)
        return sums.finite()

    def of_tokens(self) -> dict[str, list[Tensor]]:
        norms = TokenImportances()
        self._backpropagate(lambda name, _, gradient: norms.add(name, gradient.float()))
        return norms.of_every_batch(len(self.calls))

    def _backpropagate(
        self,
        note: Callable[[str, Tensor, Tensor], None],
        enough: float = math.inf,
        counted: Container[str] = (),
        note_weight: Callable[[str, Tensor], None] = lambda *_: None,
    ) -> float:
        """Call ``note(name, input, output gradient as rows)`` for each layer and batch.

        Stop after the batch in which one of the ``counted`` layers has had ``enough`` rows. Return
        what a sum of squared gradients is divided by to give the model's loss. A recurrent module
        hides its layers' outputs, so ``note_weight`` gets the gradients of their weights.
        """
        # Every layer's output is made to depend on this scalar, so no weight needs a gradient.
        anchor, counts = torch.zeros((), requires_grad=True), Counter[str]()

        def tapped(name: str, forward: Forward) -> Forward:
            def noted(x: Tensor, gradient: Tensor) -> None:
                channels = channel_axis(self.layers[name])
                rows = gradient.movedim(channels, -1).reshape(-1, gradient.shape[channels])
                note(name, x, rows)
                counts[name] += len(rows) if name in counted else 0

            def run(*arguments: Any, **keywords: Any) -> Tensor:
                x = Call(arguments, keywords).first
                return _Tap.apply(forward(*arguments, **keywords), x.detach(), anchor, noted)

            return run

        # Gradient checkpointing keeps only one block's weights and activations in memory at a time.
        again = replacing(self.blocks, lambda name, run: _checkpointed(run, self.blocks[name]))
        with ExitStack() as stack, torch.enable_grad(), again, replacing(self.layers, tapped):
            for parameter in self.model.parameters():
                stack.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(False)
            scale, hidden = 0.0, {}
            for name, layer in self.layers.items():
                if getattr(layer, "is_recurrent", False):
                    hidden[name] = weight_of(layer).requires_grad_()
            if hidden:  # cuDNN cannot differentiate a recurrent module in evaluation mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            for seed, call in enumerate(self.calls):
                output, direction, share = _direction(call.on(self.model), seed)
                scale += share
                leaves = [*hidden.values(), anchor]
                gradients = torch.autograd.grad(output, leaves, direction, materialize_grads=True)
                for name, gradient in zip(hidden, gradients, strict=False):
                    note_weight(name, gradient)
                del output, direction  # Two batches' logits must not be in memory at once.
                if max(counts.values(), default=0) >= enough:
                    break
        return scale if 0 < scale < math.inf else 1.0


def _checkpointed(forward: Forward, block: nn.Module) -> Forward:
    """The block gets a copy of its input, which it may change in place, as a ReLU can."""

    def run(*arguments: Any, **keywords: Any) -> Any:
        release_freed(block)
        return forward(*copied(arguments[:1]), *arguments[1:], **keywords)

    return partial(checkpoint, run, use_reentrant=False)


def summed(parts: list[Sensitivity]) -> Sensitivity:
    """Return the rank-one fit of a sum of sensitivities, each of whose rows add up to 1."""
    if len(parts) == 1:
        return parts[0]
    rows = torch.stack([part.rows * part.columns.sum() for part in parts]).sum(0)
    return Sensitivity(rows / rows.sum(), torch.stack([part.columns for part in parts]).sum(0))


def _direction(result: Any, seed: int) -> tuple[Tensor, Tensor, float]:
    """Return the model's output, the gradient to backpropagate from it, and its loss's divisor.

    The KL divergence is half of the Fisher term, per row. A squared error is relative.
    """
    logits = getattr(result, "logits", None)
    outputs = [x for x in tensors_in(result if logits is None else logits) if x.requires_grad]
    if not outputs:
        raise CalibrationError(
            "sensitivity cannot be measured, because no output of the model has a gradient"
        )
    # The host draws the noise, so that every device chooses the same schemes.
    output, noise = outputs[0], torch.Generator().manual_seed(seed)
    if logits is None:
        energy = float(output.detach().float().square().sum())
        direction = torch.empty_like(output, device="cpu").normal_(generator=noise)
        return output, direction.to(output.device), energy
    probabilities = output.detach().float().softmax(-1)
    draws = torch.rand((*output.shape[:-1], 1), generator=noise, device="cpu").to(output.device)
    labels = torch.searchsorted(probabilities.cumsum(-1), draws).clamp(max=output.shape[-1] - 1)
    gradient = probabilities.scatter_add_(-1, labels, -torch.ones_like(draws)).to(output.dtype)
    return output, gradient, 2.0 * draws.numel()


class _Tap(torch.autograd.Function):
    """Passes a layer's output on, and calls ``note(x, gradient)`` in the backward pass."""

    apply: ClassVar[Callable[..., Tensor]]

    @staticmethod
    def forward(context: Any, output: Tensor, x: Tensor, anchor: Tensor, note: Forward) -> Tensor:
        context.save_for_backward(x)
        context.note = note
        return output.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        context.note(*context.saved_tensors, gradient)
        return gradient, None, torch.zeros(()), None
