"""The commands and their flags."""

from importlib.metadata import version
from typing import Annotated

import typer

from anyquant.dispatch.threads import set_num_threads
from anyquant_plugins.models.checkpoint.dequantize import dequantize_checkpoint
from anyquant_plugins.models.checkpoint.sources.model_folder import is_only_adapter
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.checkpoint.sources.source import find_source, read_source
from anyquant_plugins.models.cli import compare, evaluate, flags, quantize, summaries, verify
from anyquant_plugins.models.cli.failures import ReportingGroup
from anyquant_plugins.models.cli.flags import named
from anyquant_plugins.models.cli.terminal import print_json, progress_display, say

app = typer.Typer(
    cls=ReportingGroup,
    help="Quantize checkpoints without holding the model in memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        say(f"anyquant {version('anyquant')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command(cls=quantize.GroupedHelp, epilog=quantize.EXAMPLES)(quantize.quantize)


@app.command(epilog="Example: anyquant dequantize out/ restored/")
def dequantize(
    source: flags.Source,
    output: flags.Output,
    revision: flags.Revision = None,
    dtype: Annotated[
        str | None, named("The dtype of the decoded tensors; by default the one they had.")
    ] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Convert a quantized checkpoint back to plain floats."""
    set_num_threads(threads)
    options = {"revision": revision, "dtype": dtype, "backend": backend, "device": device}
    with progress_display("Dequantizing") as progress:
        decoded = dequantize_checkpoint(source, output, force=force, progress=progress, **options)
    if json:
        print_json({"source": source, "output": output, "decoded": decoded})
    else:
        say(f"Wrote {output}: {len(decoded)} tensors decoded")


app.command(epilog=verify.EXAMPLES)(verify.verify)
app.command(epilog=compare.EXAMPLES)(compare.compare)
app.command(epilog=evaluate.EXAMPLES)(evaluate.evaluate)


@app.command(epilog="Example: anyquant inspect out/")
def inspect(
    source: flags.Source, revision: flags.Revision = None, json: flags.Json = False
) -> None:
    """List a checkpoint's tensors with their schemes and sizes."""
    files = find_source(source, revision=revision)
    is_adapter = is_only_adapter(files.names)
    checkpoint = open_checkpoint(source, revision=revision) if is_adapter else read_source(files)
    (print_json if json else summaries.show_contents)(summaries.contents(checkpoint))


@app.command("list", epilog="Example: anyquant list --json")
def list_entries(
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Instead, compare each GPU's kernels with the reference, and time them."
        ),
    ] = False,
    json: flags.Json = False,
) -> None:
    """List the installed backends, formats, methods and exporters."""
    if not check:
        (print_json if json else summaries.show_inventory)(summaries.inventory())
        return
    from anyquant_plugins.models.cli import gpu_check

    report = gpu_check.check()
    (print_json if json else gpu_check.show)(report)
    if report["failed"]:
        raise typer.Exit(1)
