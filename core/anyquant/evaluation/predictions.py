"""Measures how far a quantized language model's predictions are from its source's."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any

from anyquant.checkpoint.compute.pipeline import Progress
from anyquant.checkpoint.sources.corpus import check_sizes, read_corpus, windows_of
from anyquant.checkpoint.sources.language_model import load_model
from anyquant.checkpoint.sources.source import open_checkpoint
from anyquant.common.arrays import device_of, namespace
from anyquant.errors import CheckpointError

_ROWS_AT_ONCE = 128  # The logits of a whole window can take gigabytes.


@dataclass(frozen=True)
class Evaluation:
    """The result of ``anyquant evaluate``.

    ``kl`` is KL(source || output) in nats per token. ``top1`` is the fraction of positions at which
    both models predict the same token.
    """

    source: str
    output: str
    tokens: int
    source_perplexity: float
    perplexity: float
    kl: float
    top1: float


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
    """Run both models on ``samples`` windows of ``seq_len`` tokens, and compare predictions."""
    check_sizes(samples, seq_len)
    corpus, original, quantized = (
        read_corpus(text),
        open_checkpoint(source, revision=revision, adapter=adapter),
        open_checkpoint(output),
    )
    if quantized.config is None:  # A single file borrows the source's config and tokenizer.
        if not quantized.tensors.keys() & original.tensors.keys():
            raise CheckpointError(
                f"{output} has none of the tensor names of {source}, so it cannot be loaded into "
                "that model; evaluate it in the runtime that it was exported for"
            )
        quantized = dataclasses.replace(quantized, source=original.source)
    reference = load_model(original, device)
    windows = windows_of(corpus, reference, samples, seq_len)
    model = load_model(quantized, device)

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
            kl += float(xp.sum(xp.sum(xp.exp(p) * (p - q), axis=-1)))
            agreed += int(xp.sum(xp.argmax(p, axis=-1) == xp.argmax(q, axis=-1)))
    count = samples * (seq_len - 1)
    source_perplexity, perplexity = _exp(source_loss / count), _exp(loss / count)
    return Evaluation(
        source, output, count, source_perplexity, perplexity, kl / count, agreed / count
    )


def _exp(value: float) -> float:
    """Return ``exp(value)``, or infinity where a broken model's perplexity would overflow."""
    return math.inf if value > 700 else math.exp(value)
