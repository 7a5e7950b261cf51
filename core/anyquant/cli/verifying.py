"""The ``verify`` command, whose report ``quantize --verify`` prints too."""

import dataclasses
from typing import Annotated

import typer

from anyquant.checkpoint.sources.source import Checkpoint, open_checkpoint
from anyquant.cli.flags import Adapter, Json, Revision, Source, Threads
from anyquant.cli.terminal import print_json, progress_display, say, table
from anyquant.dispatch.threads import set_num_threads
from anyquant.evaluation.verification.verdict import Distance, Verification, verify_output

EXAMPLES = "Example: anyquant verify HuggingFaceTB/SmolLM2-135M out/"
EXIT_STATUS = {"passed": 0, "failed": 1, "not run": 3}  # 2 stands for a wrong command line.
_PROBLEMS_SHOWN = 10
_PASSED_TENSORS = {
    "copied": "copied",
    "rounded": "rounded to the nearest level",
    "moved": "moved as calibration moves them",
    "rescaled": "rescaled to match",
}


def verify(
    source: Source,
    output: Annotated[str, typer.Argument(help="The same model, quantized.")],
    revision: Revision = None,
    adapter: Adapter = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Load an output in its runtime, and check that it is the source, quantized."""
    set_num_threads(threads)
    result = verified(open_checkpoint(source, revision=revision, adapter=adapter), output)
    if json:
        print_json(dataclasses.asdict(result))
    else:
        show(result)
    raise typer.Exit(EXIT_STATUS[result.status])


def verified(source: Checkpoint, output: str) -> Verification:
    with progress_display("Verifying") as progress:
        return verify_output(source, output, progress)


def show(result: Verification) -> None:
    counts = [f"{n} {_PASSED_TENSORS[kind]}" for kind, n in result.tensors.items() if n]
    if counts:
        say(f"Tensors that match the source: {', '.join(counts)}")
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
    if result.not_run:
        say(f"Not run: {result.not_run}")
    verdict = {"passed": "Verified", "failed": "Broken", "not run": "Not verified"}[result.status]
    say(f"{verdict}: {result.output}")


def _relative(distance: Distance | None) -> str:
    return "not run" if distance is None else f"{distance.relative:.3g}"
