"""Measures how far a quantized model's predictions or embeddings are from its source's."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from anyquant.errors import CheckpointError
from anyquant_plugins.models.checkpoint.compute.pipeline import Progress
from anyquant_plugins.models.checkpoint.sources.language_model import load_model
from anyquant_plugins.models.checkpoint.sources.opening import as_model, open_checkpoint
from anyquant_plugins.models.data.corpus import check_sizes, read_corpus, samples_of
from anyquant_plugins.models.evaluation.loss import in_words, measure_loss
from anyquant_plugins.models.evaluation.tensor_pairs import in_names_of


@dataclass(frozen=True)
class Evaluation:
    """The result of ``anyquant evaluate``. The manual's page on verifying describes each field.

    A figure that does not suit the model is None.
    """

    source: str
    output: str
    tokens: int
    loss: float
    loss_p99: float
    measure: str
    measured_output: str
    meaning: str
    source_perplexity: float | None = None
    perplexity: float | None = None
    kl: float | None = None
    top1: float | None = None
    cosine: float | None = None
    worst_cosine: float | None = None
    box_iou: float | None = None


def evaluate_checkpoint(
    source: str,
    output: str,
    data: str | os.PathLike[str],
    samples: int,
    seq_len: int,
    device: Any,
    progress: Progress,
    revision: str | None = None,
    adapter: str | None = None,
) -> Evaluation:
    """Run both models on ``samples`` files or windows of ``seq_len`` tokens, and compare them."""
    check_sizes(samples, seq_len)
    corpus = read_corpus(data)
    original = as_model(open_checkpoint(source, revision=revision, adapter=adapter))
    quantized = in_names_of(original, open_checkpoint(output))
    if quantized.config is None:  # A single file borrows the source's config and tokenizer.
        if not quantized.tensors.keys() & original.tensors.keys():
            raise CheckpointError(
                f"{output} has none of the tensor names of {source}, so it cannot be loaded into "
                "that model; evaluate it in the runtime that it was exported for"
            )
        quantized = dataclasses.replace(quantized, source=original.source)
    reference = load_model(original, device)
    inputs = samples_of(corpus, reference, samples, seq_len)
    loss = measure_loss(reference, load_model(quantized, device), inputs, progress)
    return Evaluation(
        source,
        output,
        loss.count,
        loss.mean,
        loss.p99,
        loss.measure.name,
        loss.output,
        in_words(loss.mean, loss.measure),
        **loss.figures,
    )
