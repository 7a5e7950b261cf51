"""The ``evaluate`` command."""

import dataclasses
from typing import Annotated

import typer

from anyquant.dispatch.threads import set_num_threads
from anyquant_plugins.models.cli import flags
from anyquant_plugins.models.cli.flags import named, number
from anyquant_plugins.models.cli.terminal import print_json, progress_display, say, table
from anyquant_plugins.models.evaluation.loss import KL, check_limit
from anyquant_plugins.models.evaluation.predictions import Evaluation, evaluate_checkpoint

EXAMPLES = "Example: anyquant evaluate HuggingFaceTB/SmolLM2-135M out/ --text notes.txt"


def evaluate(
    source: flags.Source,
    output: flags.Quantized,
    data: Annotated[
        str,
        typer.Option(
            "--text",
            "--images",
            "--audio",
            metavar="PATH",
            help="A text, JSON Lines, CSV or Parquet file, or a folder of images or audio files, "
            "that was not used for calibration.",
        ),
    ],
    max_loss: Annotated[float | None, number("Exit with 1 if the loss is larger.")] = None,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
    samples: Annotated[int, number("The number of windows, images or audio files.")] = 16,
    seq_len: Annotated[int, number("The number of tokens per window.")] = 512,
    device: Annotated[
        str | None, named("The device to run both models on, such as cuda:0.")
    ] = None,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Measure the loss against the source, on your own text, images or audio."""
    check_limit(max_loss)
    set_num_threads(threads)
    with progress_display("Evaluating") as progress:
        result = evaluate_checkpoint(
            source, output, data, samples, seq_len, device, progress, revision, adapter
        )
    passed = max_loss is None or result.loss <= max_loss
    if json:
        print_json(dataclasses.asdict(result))
    else:
        _show(result)
        if max_loss is not None:
            say(f"The loss is {'within' if passed else 'above'} the limit of {max_loss:g}.")
    if not passed:
        raise typer.Exit(1)


def _show(result: Evaluation) -> None:
    figure = ("{:.5f} nats" if result.measure == KL.name else "{:.3g}").format
    rows = [
        ("Loss", f"{figure(result.loss)} ({result.meaning})"),
        ("99th percentile", figure(result.loss_p99)),
    ]
    if result.perplexity is not None:
        shown = f"{result.perplexity:.3f} (source: {result.source_perplexity:.3f})"
        rows.append(("Perplexity", shown))
    if result.top1 is not None:
        rows.append(("Top-1 agreement", f"{result.top1:.2%}"))
    if result.cosine is not None:
        rows.append(("Cosine", f"{result.cosine:.5f} (worst: {result.worst_cosine:.5f})"))
    if result.box_iou is not None:
        rows.append(("Box overlap (IoU)", f"{result.box_iou:.2%}"))
    say(
        f"{result.output} against {result.source}, by the {result.measure} of "
        f"{result.tokens:,} row{'s' * (result.tokens != 1)} of {result.measured_output}:"
    )
    table(rows)
