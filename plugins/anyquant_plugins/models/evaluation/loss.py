"""The loss: the one measure of how far a quantized model's outputs are from its source's."""

import heapq
import math
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyquant.common.arrays import Array, device_of, namespace, replace, widen
from anyquant.errors import CheckpointError, NonFiniteError, OptionError
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel

MASKED = 1e30  # Models mark impossible tokens with infinity or the most negative float.
_ROWS_AT_ONCE = 128  # The logits of a whole window can take gigabytes.
_VALUES_AT_ONCE = 1 << 19
# These outputs are judged only if the model has no others. CLIP's logits are a single similarity.
_INNER_OUTPUT = re.compile(r"hidden_state|present|past|attentions|logits_per_")

# These are some rows of a model's outputs, by name, and the true class of each row.
_Part = tuple[Mapping[str, Array], Sequence[int] | None]


class Measure(NamedTuple):
    """A kind of loss. A good model stays within ``good``, and a ruined one exceeds ``ruined``."""

    name: str
    good: float
    ruined: float


KL = Measure("KL divergence", 0.03, 0.3)
COSINE = Measure("1 - cosine", 0.01, 0.1)
# Between vectors of equal norm, the relative squared error is twice 1 - cosine.
SQUARED = Measure("relative squared error", 0.02, 0.2)


class Outputs(NamedTuple):
    """What the source and the quantized model gave for one input, by the outputs' names.

    ``targets`` has the true class of each row of logits, from which the perplexity follows.
    """

    expected: Mapping[str, Array]
    actual: Mapping[str, Array]
    targets: Sequence[int] | None = None


@dataclass(frozen=True)
class MeasuredLoss:
    """The loss of one output over ``count`` rows, such as tokens, labels or embeddings.

    ``figures`` has the task's own figures: ``kl``, ``top1``, ``perplexity``,
    ``source_perplexity``, ``cosine``, ``worst_cosine`` and ``box_iou``, where they apply.
    """

    output: str
    measure: Measure
    mean: float
    p99: float
    count: int
    figures: Mapping[str, float]


def measure_loss(
    source: LanguageModel,
    quantized: LanguageModel,
    samples: Sequence[Any],
    progress: Callable[[str, int, int], object] | None = None,
) -> MeasuredLoss:
    """Run both models on one sample at a time, and return the loss."""
    return measure_losses(source, [quantized], samples, progress)[0]


def measure_losses(
    source: LanguageModel,
    models: Sequence[LanguageModel],
    samples: Sequence[Any],
    progress: Callable[[str, int, int], object] | None = None,
) -> list[MeasuredLoss]:
    """Return the loss of each quantized model. The source runs only once on each sample."""
    tallies = [dict[str, _Tally]() for _ in models]
    with ExitStack() as stack:
        for model in (source, *models):
            stack.enter_context(model.keeping_weights())
        for done, sample in enumerate(samples):
            if progress is not None:
                progress(f"sample {done + 1}", done, len(samples))
            is_window = source.measure == "next token" and isinstance(sample, list)
            expected: Iterable[_Part] = _parts(source, sample, is_window)
            expected = list(expected) if len(models) > 1 else expected
            for model, own in zip(models, tallies, strict=True):
                for (a, targets), (b, _) in zip(
                    expected, _parts(model, sample, is_window), strict=True
                ):
                    _add(own, Outputs(a, b, targets))
    return [_worst([tally.result() for tally in own.values()]) for own in tallies]


def loss_of(outputs: Iterable[Outputs]) -> MeasuredLoss:
    """Return the loss of the output that loses the most, with the figures of all the outputs."""
    return _worst(losses_of(outputs))


def _worst(losses: list[MeasuredLoss]) -> MeasuredLoss:
    losses = sorted(losses, key=lambda loss: loss.mean)
    worst, figures = losses[-1], {k: v for loss in losses for k, v in loss.figures.items()}
    return MeasuredLoss(worst.output, worst.measure, worst.mean, worst.p99, worst.count, figures)


def losses_of(outputs: Iterable[Outputs]) -> list[MeasuredLoss]:
    """Return each output's loss. Only one number for each row is kept between the inputs."""
    tallies: dict[str, _Tally] = {}
    for pair in outputs:
        _add(tallies, pair)
    return [tally.result() for tally in tallies.values()]


def _add(tallies: dict[str, "_Tally"], outputs: Outputs) -> None:
    expected, actual, targets = outputs
    names = [name for name, values in expected.items() if has_values(values)]
    if not names:
        raise NonFiniteError("the source model gives no finite output; check its weights")
    for name in [name for name in names if not _INNER_OUTPUT.search(name)] or names:
        if name not in actual or actual[name].shape != expected[name].shape:
            theirs = tuple(actual[name].shape) if name in actual else "none"
            raise CheckpointError(
                f"the source's {name} has the shape {tuple(expected[name].shape)}, and the "
                f"output's {theirs}; check that they are the same model"
            )
        tally = tallies.setdefault(name, _Tally(name, _measure_for(name, expected[name])))
        tally.add(expected[name], actual[name], targets)
        if "boxes" in name and tally.measure is SQUARED and "logits" in expected:
            tally.add_boxes(expected[name], actual[name], expected["logits"])


def in_words(loss: float, measure: Measure = KL) -> str:
    """Say in a few plain words what a loss of this size means."""
    words = {
        measure.good / 10: "hard to tell from the source",
        measure.good: "a small loss, good for most uses",
        measure.ruined / 3: "a noticeable loss",
        measure.ruined: "a large loss, clearly worse than the source",
    }
    return next((text for most, text in words.items() if loss <= most), "the model is ruined")


def check_limit(max_loss: float | None) -> None:
    if max_loss is not None and not max_loss >= 0:
        raise OptionError(f"--max-loss is a number of at least 0, not {max_loss}")


def has_values(values: Array) -> bool:
    return bool(namespace(values).any(abs(widen(values)) < MASKED))


def _parts(model: LanguageModel, sample: Any, is_window: bool) -> Iterator[_Part]:
    if not is_window:
        yield model.named_outputs(sample), None
        return
    runs = model.log_probability_runs(sample, _ROWS_AT_ONCE)
    for start in range(1, len(sample), _ROWS_AT_ONCE):
        following = sample[start : start + _ROWS_AT_ONCE]
        yield {"logits": next(runs)[: len(following)]}, following


def _measure_for(name: str, values: Array) -> Measure:
    """Return the measure that suits a model's output, whose last axis holds classes or features."""
    return measure_named(name) if values.ndim and values.shape[-1] > 1 else SQUARED


def measure_named(name: str) -> Measure:
    """Return the measure for an output's name, or for a ``LanguageModel.measure``."""
    if "logits" in name or name == "next token":
        return KL
    is_embedding = any(word in name for word in ("embed", "hidden_state", "pooler"))
    return COSINE if is_embedding else SQUARED


class _Tally:
    """Gathers the loss of each row of one output, and the sums behind the task's figures."""

    def __init__(self, output: str, measure: Measure) -> None:
        self.output, self.measure, self._losses = output, measure, array("d")
        self._agreed = self._energy = self._overlap = self._confidence = 0.0
        self._surprises: dict[str, float] = {}

    def add(self, expected: Array, actual: Array, targets: Sequence[int] | None) -> None:
        xp, width = namespace(expected), expected.shape[-1] if expected.ndim else 1
        expected, actual = (xp.reshape(x, (-1, width)) for x in (expected, actual))
        step, filler = max(_VALUES_AT_ONCE // width, 1), -MASKED if self.measure is KL else 0.0
        for start in range(0, expected.shape[0], step):
            a, b = (widen(x[start : start + step, :]) for x in (expected, actual))
            # What the source itself masks is left out. Any other NaN is an infinite loss.
            is_masked, is_lost = ~(abs(a) < MASKED), ~(abs(b) < MASKED)
            a, b = replace(a, is_masked, filler), replace(b, is_masked | is_lost, filler)
            if self.measure is KL:
                losses = self._divergences(a, b, targets and targets[start : start + step])
            else:
                losses = _cosine_losses(a, b) if self.measure is COSINE else self._squares(a, b)
            broken = xp.any(is_lost & ~is_masked, axis=-1).tolist()
            self._losses.extend(
                math.inf if bad else max(x, 0.0) for x, bad in zip(losses, broken, strict=True)
            )

    def _divergences(self, a: Array, b: Array, targets: Sequence[int] | None) -> list[float]:
        xp, p, q = namespace(a), _log_softmax(a), _log_softmax(b)
        self._agreed += int(xp.count_nonzero(xp.argmax(p, axis=-1) == xp.argmax(q, axis=-1)))
        if targets:
            place = device_of(p)
            chosen = xp.arange(len(targets), device=place), xp.asarray(targets, device=place)
            for name, logs in {"source_perplexity": p, "perplexity": q}.items():
                self._surprises[name] = self._surprises.get(name, 0.0) - float(xp.sum(logs[chosen]))
        return list(xp.sum(xp.exp(p) * (p - q), axis=-1).tolist())

    def _squares(self, a: Array, b: Array) -> list[float]:
        # Scaling keeps the squares within the range of float32.
        xp = namespace(a)
        scale = max(float(xp.max(abs(a))), float(xp.max(abs(b))), 1 / MASKED)
        self._energy += float(xp.sum((a / scale) ** 2)) * scale**2
        return [x * scale**2 for x in xp.sum(((a - b) / scale) ** 2, axis=-1).tolist()]

    def add_boxes(self, expected: Array, actual: Array, logits: Array) -> None:
        """Add the overlaps of (centre, size) boxes, weighted by the source's belief in each."""
        if expected.shape != (*logits.shape[:-1], 4) or logits.shape[-1] < 2:
            return
        xp, a, b = namespace(expected), widen(expected), widen(actual)
        # The last class of most detectors is "no object".
        weights = xp.max(xp.exp(_log_softmax(widen(logits)))[..., :-1], axis=-1)
        reach = (a[..., 2:] + b[..., 2:]) / 2 - abs(a[..., :2] - b[..., :2])
        sides = xp.clip(xp.minimum(reach, xp.minimum(a[..., 2:], b[..., 2:])), 0.0, None)
        shared = xp.prod(sides, axis=-1)
        union = xp.prod(a[..., 2:], axis=-1) + xp.prod(b[..., 2:], axis=-1) - shared
        self._overlap += float(xp.sum(weights * shared / replace(union, union == 0, 1.0)))
        self._confidence += float(xp.sum(weights))

    def result(self) -> MeasuredLoss:
        count = len(self._losses)
        mean, highest = sum(self._losses) / count, heapq.nlargest(count // 100 + 1, self._losses)
        p99, figures = highest[-1], dict[str, float]()
        if self.measure is KL:
            figures = {name: _exp(total / count) for name, total in self._surprises.items()}
            figures |= {"kl": mean, "top1": self._agreed / count}
        elif self.measure is COSINE:
            figures = {"cosine": max(1 - mean, -1.0), "worst_cosine": max(1 - highest[0], -1.0)}
        else:
            energy = self._energy / count
            mean, p99 = (x and (x / energy if energy else math.inf) for x in (mean, p99))
            figures = {"box_iou": self._overlap / self._confidence} if self._confidence else {}
        return MeasuredLoss(self.output, self.measure, mean, p99, count, figures)


def _log_softmax(logits: Array) -> Array:
    xp = namespace(logits)
    shifted = logits - xp.max(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def _cosine_losses(a: Array, b: Array) -> list[float]:
    """Return 1 - cosine as half the squared distance of unit vectors, which keeps its digits."""
    xp, u, v = namespace(a), _unit_rows(a), _unit_rows(b)
    one_is_zero = xp.any(u != 0, axis=-1) != xp.any(v != 0, axis=-1)
    return list(replace(xp.sum((u - v) ** 2, axis=-1) / 2, one_is_zero, 1.0).tolist())


def _unit_rows(x: Array) -> Array:
    xp = namespace(x)
    largest = xp.max(abs(x), axis=-1, keepdims=True)
    x = x / replace(largest, largest == 0, 1.0)
    return x / replace(xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True)), largest == 0, 1.0)


def _exp(value: float) -> float:
    """Return ``exp(value)``, or infinity where a broken model's perplexity would overflow."""
    return math.inf if value > 700 else math.exp(value)
