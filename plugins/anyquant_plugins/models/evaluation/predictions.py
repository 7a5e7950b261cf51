"""Measures how far a quantized model's predictions or embeddings are from its source's."""

import dataclasses
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from anyquant.common.arrays import Array, device_of, namespace
from anyquant.errors import CheckpointError
from anyquant.ops.metrics import error
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, load_model
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.data.corpus import check_sizes, read_corpus, samples_of
from anyquant_plugins.models.evaluation.loss import log_softmax, total_divergence
from anyquant_plugins.models.evaluation.tensor_pairs import open_output

_ROWS_AT_ONCE = 128  # The logits of a whole window can take gigabytes.


@dataclass(frozen=True)
class Evaluation:
    """The result of ``anyquant evaluate``.

    ``tokens`` counts the predictions or embeddings that were compared. ``kl`` is the mean
    KL(source || output) in nats, and ``top1`` is the fraction of predictions in which both models
    choose the same token or label. A figure that does not suit the model is None.
    """

    source: str
    output: str
    tokens: int
    source_perplexity: float | None
    perplexity: float | None
    kl: float | None
    top1: float | None
    cosine: float | None = None
    worst_cosine: float | None = None


def evaluate_checkpoint(
    source: str,
    output: str,
    text: str | os.PathLike[str],
    samples: int,
    seq_len: int,
    device: Any,
    progress: Progress,
    revision: str | None = None,
    adapter: str | None = None,
) -> Evaluation:
    """Run both models on ``samples`` images or windows of ``seq_len`` tokens, and compare them."""
    check_sizes(samples, seq_len)
    corpus = read_corpus(text)
    original = open_checkpoint(source, revision=revision, adapter=adapter)
    quantized = open_output(output, original)
    if quantized.config is None:  # A single file borrows the source's config and tokenizer.
        if not quantized.tensors.keys() & original.tensors.keys():
            raise CheckpointError(
                f"{output} has none of the tensor names of {source}, so it cannot be loaded into "
                "that model; evaluate it in the runtime that it was exported for"
            )
        quantized = dataclasses.replace(quantized, source=original.source)
    reference = load_model(original, device)
    windows = samples_of(corpus, reference, samples, seq_len)
    model = load_model(quantized, device)
    if reference.measure != "next token" or not isinstance(windows[0], list):
        pairs = _outputs(reference, model, windows, progress)
        compare = _by_cosine if reference.measure == "embeddings" else _by_labels
        return compare(Evaluation(source, output, 0, None, None, None, None), pairs)

    source_loss = loss = kl = agreed = 0.0
    for done, window in enumerate(windows):
        progress(f"window {done + 1}", done, samples)
        p_runs = reference.log_probability_runs(window, _ROWS_AT_ONCE)
        q_runs = model.log_probability_runs(window, _ROWS_AT_ONCE)
        for start in range(1, seq_len, _ROWS_AT_ONCE):
            following = window[start : start + _ROWS_AT_ONCE]
            p, q = next(p_runs)[: len(following)], next(q_runs)[: len(following)]
            if p.shape != q.shape:
                raise CheckpointError(f"{output} and {source} have different vocabulary sizes")
            xp, place = namespace(p), device_of(p)
            targets = xp.arange(len(p), device=place), xp.asarray(following, device=place)
            source_loss -= float(xp.sum(p[targets]))
            loss -= float(xp.sum(q[targets]))
            kl, agreed = kl + total_divergence(p, q), agreed + _agreements(p, q)
    count = samples * (seq_len - 1)
    source_perplexity, perplexity = _exp(source_loss / count), _exp(loss / count)
    return Evaluation(
        source, output, count, source_perplexity, perplexity, kl / count, agreed / count
    )


def _outputs(
    reference: LanguageModel, model: LanguageModel, samples: list[Any], progress: Progress
) -> Iterator[tuple[Array, Array]]:
    for done, sample in enumerate(samples):
        progress(f"sample {done + 1}", done, len(samples))
        expected, actual = reference.outputs(sample), model.outputs(sample)
        if expected.shape != actual.shape:
            raise CheckpointError(
                f"the outputs have the shapes {tuple(expected.shape)} and {tuple(actual.shape)}"
            )
        yield expected, actual


def _by_labels(blank: Evaluation, pairs: Iterator[tuple[Array, Array]]) -> Evaluation:
    count, kl, agreed = 0, 0.0, 0
    for pair in pairs:
        p, q = map(log_softmax, pair)
        count, kl = count + len(p), kl + total_divergence(p, q)
        agreed += _agreements(p, q)
    return dataclasses.replace(blank, tokens=count, kl=kl / count, top1=agreed / count)


def _by_cosine(blank: Evaluation, pairs: Iterator[tuple[Array, Array]]) -> Evaluation:
    cosines = [error(a, b).cosine for pair in pairs for a, b in zip(*pair, strict=True)]
    mean, worst = sum(cosines) / len(cosines), min(cosines)
    return dataclasses.replace(blank, tokens=len(cosines), cosine=mean, worst_cosine=worst)


def _agreements(p: Array, q: Array) -> int:
    xp = namespace(p)
    return int(xp.sum(xp.argmax(p, axis=-1) == xp.argmax(q, axis=-1)))


def _exp(value: float) -> float:
    """Return ``exp(value)``, or infinity where a broken model's perplexity would overflow."""
    return math.inf if value > 700 else math.exp(value)
