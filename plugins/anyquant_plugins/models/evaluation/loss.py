"""The loss: the one measure of how far a quantized model's outputs are from its source's."""

import math
from collections.abc import Callable
from typing import NamedTuple

from anyquant.common.arrays import Array, namespace, replace, widen
from anyquant.ops.metrics import error

MASKED = 1e30  # Models mark impossible tokens with infinity or the most negative float.


class Measure(NamedTuple):
    """A kind of loss. A good model stays within ``good``, and a ruined one exceeds ``ruined``."""

    name: str
    of: Callable[[Array, Array], float]
    good: float
    ruined: float


def log_softmax(logits: Array) -> Array:
    xp = namespace(logits)
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def total_divergence(p: Array, q: Array) -> float:
    """Return the sum of KL(p || q) over rows of log probabilities, in nats."""
    xp = namespace(p)
    return float(xp.sum(xp.sum(xp.exp(p) * (p - q), axis=-1)))


def _mean_divergence(expected: Array, actual: Array) -> float:
    total = total_divergence(*map(log_softmax, _unmasked(expected, actual, -MASKED)))
    return max(total / math.prod(expected.shape[:-1]), 0.0)


def _cosine_loss(expected: Array, actual: Array) -> float:
    xp = namespace(expected)
    rows = (xp.reshape(x, (-1, x.shape[-1])) for x in _unmasked(expected, actual, 0.0))
    cosines = [error(a, b).cosine for a, b in zip(*rows, strict=True)]
    return 1 - sum(cosines) / len(cosines)


def _relative_squared_error(expected: Array, actual: Array) -> float:
    return 10 ** (-error(*_unmasked(expected, actual, 0.0)).sqnr_db / 10)


def _unmasked(expected: Array, actual: Array, filler: float) -> tuple[Array, Array]:
    """Put ``filler`` in both arrays wherever the source itself gives a mask or NaN."""
    is_masked = ~(abs(widen(expected)) < MASKED)
    return replace(widen(expected), is_masked, filler), replace(widen(actual), is_masked, filler)


KL = Measure("KL divergence", _mean_divergence, 0.03, 0.3)
COSINE = Measure("1 - cosine", _cosine_loss, 0.01, 0.1)
# Between vectors of equal norm, the relative squared error is twice 1 - cosine.
SQUARED = Measure("relative squared error", _relative_squared_error, 0.02, 0.2)


def measure_for(name: str, values: Array) -> Measure:
    """Return the measure that suits a model's output, whose last axis holds classes or features."""
    if values.ndim and values.shape[-1] > 1:
        if "logits" in name:
            return KL
        if any(word in name for word in ("embed", "hidden_state", "pooler")):
            return COSINE
    return SQUARED
