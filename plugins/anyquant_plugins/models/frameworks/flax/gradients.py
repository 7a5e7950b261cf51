"""Backpropagates the loss that ``torch/sensitivity.py`` describes through a Flax model."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from anyquant.common.arrays import Array
from anyquant_plugins.models.frameworks.calls import Call
from anyquant_plugins.models.frameworks.flax.kinds import as_rows, axes_of
from anyquant_plugins.models.frameworks.flax.runs import Part, logits_of, prediction

Seen = list[tuple[str, Array, Array]]
"""The name, the input and the output's gradient as rows, for each call of a layer."""


def backpropagate(
    model: Part, calls: list[Call], names: Collection[str], enough: float
) -> Iterator[tuple[Seen, float]]:
    """Yield each batch's gradients and its loss's divisor, until a layer has ``enough`` rows."""
    seen: Seen = []

    def note(name: str, x: Array, gradient: Array) -> None:
        seen.append((name, x, as_rows(gradient, axes_of(model.modules[name]).outputs)))

    def tap(anchor: Array, name: str, forward: Callable[..., Any], given: Call) -> Array:
        def backward(x: Array, gradient: Array) -> tuple[Array, None, None]:
            jax.debug.callback(partial(note, name), x, gradient)
            return gradient, None, None

        # Every output is made to depend on the anchor, so no weight needs a gradient.
        passing = jax.custom_vjp(lambda y, x, anchor: y)
        passing.defvjp(lambda y, x, anchor: (y, x), backward)
        return passing(given.on(forward), given.first, anchor)

    def loss(anchor: Array, part: Part, call: Call, key: Array) -> tuple[Array, Array]:
        result = part.run(call, names, partial(tap, anchor))
        output = prediction(result).astype(jnp.float32)
        if logits_of(result) is None:
            return jnp.sum(output * jax.random.normal(key, output.shape)), jnp.sum(output**2)
        labels = jax.random.categorical(key, jax.lax.stop_gradient(output))
        likelihoods = jnp.take_along_axis(jax.nn.log_softmax(output), labels[..., None], -1)
        return -likelihoods.sum(), jnp.float32(2 * labels.size)

    run, counts = model.compiled(partial(jax.grad(loss, has_aux=True), 0.0)), Counter[str]()
    for seed, call in enumerate(calls):
        divisor = float(run(call, jax.random.key(seed))[1])
        jax.effects_barrier()  # type: ignore[no-untyped-call]
        for name, _, rows in seen:
            counts[name] += len(rows)
        yield seen, divisor
        seen.clear()
        if max(counts.values(), default=0) >= enough:
            return
