"""The ``verify`` command, whose report ``quantize --verify`` prints too."""

import dataclasses
from typing import Annotated

import typer

from anyquant.dispatch.threads import set_num_threads
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.cli import flags
from anyquant_plugins.models.cli.flags import number
from anyquant_plugins.models.cli.terminal import print_json, progress_display, say, table
from anyquant_plugins.models.evaluation.loss import check_limit
from anyquant_plugins.models.evaluation.verification.verdict import (
    Distance,
    Verification,
    verify_output,
)

EXAMPLES = "Example: anyquant verify HuggingFaceTB/SmolLM2-135M out/"
# The status 2 stands for a wrong command line.
EXIT_STATUS = {"passed": 0, "failed": 1, "not run": 3, "ruined": 4}
_PROBLEMS_SHOWN = 10


def verify(
    source: flags.Source,
    output: flags.Quantized,
    max_loss: Annotated[
        float | None, number("The largest loss that passes. By default, short of ruin.")
    ] = None,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
    threads: flags.Threads = None,
    json: flags.Json = False,
) -> None:
    """Load an output in its runtime, and check that it is faithful and still works."""
    check_limit(max_loss)
    set_num_threads(threads)
    result = verified(open_checkpoint(source, revision=revision, adapter=adapter), output, max_loss)
    if json:
        print_json(dataclasses.asdict(result))
    else:
        show(result)
    raise typer.Exit(EXIT_STATUS[result.status])


def verified(source: Checkpoint, output: str, max_loss: float | None = None) -> Verification:
    with progress_display("Verifying") as progress:
        return verify_output(source, output, progress, max_loss)


def show(result: Verification) -> None:
    if counts := [f"{count} {treatment}" for treatment, count in result.tensors.items()]:
        say(f"Tensors: {', '.join(counts)}")
    if result.format and not result.recorded:
        say("The output has no record of its errors, so it gets only the simple checks.")
    if result.from_source:
        say(f"Distance of the outputs in {result.runtime}, on {result.inputs}:")
        rows = [
            (name, _relative(d), f"{d.cosine:.4f}", _relative(result.from_decoded.get(name)))
            for name, d in result.from_source.items()
        ]
        table([("output", "from source", "cosine", "from decoded weights"), *rows], range(1, 4))
    for problem in result.problems[:_PROBLEMS_SHOWN]:
        say(f"Problem: {problem}")
    if unshown := len(result.problems[_PROBLEMS_SHOWN:]):
        say(f"There are {unshown} more problems, which --json lists.")
    if result.recorded and len(result.damaged) > 1:
        say("If the output is intact, it was made from another source, revision or adapter.")
    if result.not_run:
        say(f"Not run: {result.not_run}")
    say(_verdict(result))


def _verdict(result: Verification) -> str:
    output, loss = result.output, result.loss
    if result.status == "failed":
        return f"Broken: {output} is not a faithful copy of {result.source}."
    file = "is faithful to its source" if result.recorded else "passes the simple checks"
    if loss is None:
        return f"Not verified: {output} {file}, but its quality is unknown."
    figure = f"{loss.measure} of {loss.output}: {loss.value:.2g}"
    if result.status == "ruined":
        return f"Ruined: {output} {file}, but loses too much ({figure}; {loss.limit:g} may pass)."
    if loss.value > loss.good:
        return f"Verified: {output} {file}, but loses some quality ({figure}; good is {loss.good})."
    return f"Verified: {output} {file}, and is a good model ({figure})."


def _relative(distance: Distance | None) -> str:
    return "not run" if distance is None else f"{distance.relative:.3g}"
