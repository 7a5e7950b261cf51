"""Learns each weight's rounding and each scale by gradient descent on a block's output.

This follows SignRound (Cheng et al., 2024). Each weight has a float stand-in, which is rounded for
the forward pass and takes the rounded weight's gradient.
"""

import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace

import anyquant as aq
import anyquant.extend as ax

_SCALE_RATE = 0.25  # A scale changes by this share of what a weight moves, in levels.
_ROUGH_SHARE = 0.05
_TINY = 2.0**-100


class _Learner:
    """A layer's stand-in weights, and the logarithm of a factor for each of its scales."""

    def __init__(self, layer: ax.BlockLayer) -> None:
        q, xp = layer.q, ax.namespace(layer.weight)
        assert q.params is not None
        self._q, self._params, self._xp = q, q.params, xp
        self._tiling = ax.Tiling.of(q.scheme, q.shape)
        # Where codes were not rounded to nearest, the float weights would pull them back to that.
        is_nearest = xp.all(self._rounded(layer.weight) == q.dequantize("float32"))
        self._latent = layer.weight if is_nearest else q.dequantize("float32")
        self._step = xp.abs(self._tiling.per_value(q.params.scale))
        if q.scheme.transform is not None:  # A transform mixes the blocks of a row.
            self._step = xp.mean(self._step, axis=1, keepdims=True)
        # A float format's levels lie unevenly, so the mean distance between them is taken.
        self._step = self._step * q.scheme.element.max / (2 ** (q.scheme.element.bits - 1))
        storage = q.scheme.scale_dtype
        is_fine = isinstance(storage, aq.Float) and storage.mantissa_bits >= 7
        # A single scale may be shared with other layers, which a runtime fuses with this one.
        self._stretches = is_fine and q.scheme.transform is None and not q.scheme.per_tensor
        self._offset = 0.0 if q.params.offset is None else self._tiling.per_value(q.params.offset)
        self._logs = self._scale_energy = xp.zeros_like(q.params.scale)
        self._energy, self._count = xp.zeros_like(layer.weight[:, :1]), 0

    def _rounded(self, weight: ax.Array) -> ax.Array:
        return aq.fake_quantize(weight, self._q.scheme, params=self._params)

    def weight(self) -> ax.Array:
        weight = self._rounded(self._latent)
        if not self._stretches:
            return weight
        return weight + (weight - self._offset) * self._tiling.per_value(self._xp.expm1(self._logs))

    def descend(self, weight: ax.Array, gradient: ax.Array, rate: float) -> None:
        """Take a step of about ``rate`` levels. Momentum would overshoot, so there is none."""
        xp, self._count = self._xp, self._count + 1
        energy = xp.mean(gradient * gradient, axis=1, keepdims=True)
        self._energy = self._energy + (energy - self._energy) / self._count
        self._latent = self._latent - gradient * (rate / xp.sqrt(self._energy + _TINY)) * self._step
        if self._stretches:
            slope = self._tiling.sums(gradient * (weight - self._offset))
            self._scale_energy = self._scale_energy + (slope**2 - self._scale_energy) / self._count
            direction = slope / xp.sqrt(self._scale_energy + _TINY)
            self._logs = self._logs - _SCALE_RATE * rate * direction

    def result(self, keeps_codes: bool) -> aq.QuantizedTensor:
        scheme, params = self._q.scheme, self._params
        q = self._q if keeps_codes else aq.quantize(self._latent, scheme, params=params)
        if not self._stretches:
            return q
        params = replace(params, scale=params.scale * self._xp.exp(self._logs))
        return aq.QuantizedTensor.from_codes(q.codes, scheme, params)


@dataclass(frozen=True)
class Tuned(ax.BlockMethod):
    """Tunes a block's codes and scales, and keeps the result only if its output is then closer.

    Args:
        steps: the number of steps for each block, each on one batch.
        rate: how many levels a weight moves in the first step. It falls to zero by the last.
    """

    steps: int = 100
    rate: float = 0.008

    def __post_init__(self) -> None:
        ax.check_count("steps", self.steps, most=10**6)
        ax.check_number("rate", self.rate, lambda rate: 0 < rate <= 1, "in (0, 1]")

    def tune(self, block: ax.Block) -> Mapping[str, ax.BlockLayer]:
        layers = {name: layer for name, layer in block.layers.items() if layer.q.scheme.scaled}
        if coded := [name for name, layer in layers.items() if layer.q.scheme.codec is not None]:
            block.notices.append("tuned leaves the layers that have a codec as they are.")
        learners = {name: _Learner(layers[name]) for name in layers if name not in coded}
        if not (learners and block.inputs):
            return {}
        batches = random.Random(0).sample(range(len(block.inputs)), len(block.inputs))
        # Some batches are kept to judge the result, if they can be spared.
        aside = -(-len(batches) // 8) if len(batches) >= 4 else 0
        judged, batches = batches[:aside] or batches, batches[aside:]
        rough = _can_be_rough(block, judged[0])
        for step, batch in zip(range(self.steps), itertools.cycle(batches)):
            weights = {name: learner.weight() for name, learner in learners.items()}
            output, backward = block.run(batch, weights, rough=rough)
            gradients = backward(_weighted_error(output, block.outputs[batch])).weights
            xp = ax.namespace(output)
            if not xp.isfinite(sum(xp.sum(gradient) for gradient in gradients.values())):
                continue
            for name, learner in learners.items():
                learner.descend(weights[name], gradients[name], self.rate * (1 - step / self.steps))
        # After a method such as GPTQ, new codes often lose more than they gain.
        candidates = [
            {name: learner.result(keeps_codes) for name, learner in learners.items()}
            for keeps_codes in (True, False)
        ]
        best = min([{}, *candidates], key=lambda tensors: _loss(block, judged, tensors))
        return {name: replace(layers[name], q=q) for name, q in best.items()}


def _weighted_error(output: ax.Array, target: ax.Array) -> ax.Array:
    """A sequence's tokens are normalized next, so each one's error counts relative to its size."""
    xp = ax.namespace(target)
    energy = xp.mean(target * target, axis=-1 if target.ndim == 3 else None, keepdims=True)
    return (output - target) / ax.replace(energy, energy == 0, 1.0)


def _distance(output: ax.Array, target: ax.Array) -> float:
    return float(ax.namespace(output).sum((output - target) * _weighted_error(output, target)))


def _can_be_rough(block: ax.Block, batch: int) -> bool:
    """In some models, the error of 16-bit products is as large as the one to be tuned away."""
    rough, precise = (block.run(batch, {}, rough=flag)[0] for flag in (True, False))
    return _distance(rough, precise) <= _ROUGH_SHARE * _distance(precise, block.outputs[batch])


def _loss(block: ax.Block, batches: list[int], tensors: Mapping[str, aq.QuantizedTensor]) -> float:
    weights = {name: q.dequantize("float32") for name, q in tensors.items()}
    return sum(_distance(block.run(at, weights)[0], block.outputs[at]) for at in batches)
