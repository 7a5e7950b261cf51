"""The ``compare`` command."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryFile
from typing import Annotated

import typer

from anyquant.dispatch.threads import set_num_threads
from anyquant.errors import OptionError, file_access
from anyquant_plugins.models.cli import flags
from anyquant_plugins.models.cli.extra_file import checked_path
from anyquant_plugins.models.cli.flags import file, named, valued
from anyquant_plugins.models.cli.summaries import show_remarks
from anyquant_plugins.models.cli.terminal import print_json, progress_display, say, table
from anyquant_plugins.models.evaluation.report.depth_map import natural_order
from anyquant_plugins.models.evaluation.results import Comparison, Result
from anyquant_plugins.models.printable import size

EXAMPLES = """\b
Examples:
  anyquant compare HuggingFaceTB/SmolLM2-135M out/ --html report.html
  anyquant compare HuggingFaceTB/SmolLM2-135M --schemes int4-g64,nf4,mxfp4"""


def compare(
    source: Annotated[str, typer.Argument(help="The original: a Hub id, a folder or a file.")],
    output: Annotated[str | None, typer.Argument(help="The same model, quantized.")] = None,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
    schemes: Annotated[
        str | None,
        valued("A,B,...", "Try these schemes instead of reading OUTPUT; no model is written."),
    ] = None,
    method: Annotated[str | None, named("The method for --schemes; mse by default.")] = None,
    html: Annotated[
        str | None, file("Also write an HTML report with plots; needs the report extra.")
    ] = None,
    threads: flags.Threads = None,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Show each layer's weight error in a quantized output, or under several schemes."""
    from anyquant_plugins.models.evaluation.trials import compare_schemes
    from anyquant_plugins.models.evaluation.weight_errors import compare_output

    set_num_threads(threads)
    if (output is None) == (schemes is None):
        raise OptionError("give either a quantized OUTPUT or --schemes A,B, but not both")
    if method is not None and schemes is None:
        raise OptionError("--method goes with --schemes; OUTPUT is already quantized")
    if force and html is None:
        raise OptionError("--force replaces the file of --html; give one")
    write_page = None if html is None else _page_writer(html, force, source, output, adapter)
    with progress_display("Comparing") as progress:
        if output is not None:
            comparison = compare_output(source, output, progress, revision, adapter)
        else:
            names = flags.listed(schemes)
            comparison = compare_schemes(source, names, method, progress, revision, adapter)
    if write_page:
        write_page(comparison)
    if json:
        print_json(comparison.as_json())
        return
    _show(comparison)
    if html:
        say(f"Wrote {html}")


def _page_writer(name: str, force: bool, *inputs: str | None) -> Callable[[Comparison], None]:
    """Return a function that writes the report. Raise now, before any work, if it would fail."""
    if not all(map(find_spec, ("jinja2", "matplotlib"))):
        raise OptionError('--html needs the report extra: pip install ".[report]"')
    path = checked_path("--html", name, (".html", ".htm"), force, *inputs)
    with file_access("write", path):
        TemporaryFile(dir=path.resolve().parent).close()
    from anyquant_plugins.models.evaluation.report.page import write_page

    return partial(write_page, path=path)


def _show(comparison: Comparison) -> None:
    if comparison.written:
        _show_layers(comparison, comparison.results[0])
    else:
        _show_schemes(comparison)
    show_remarks(comparison.skipped, comparison.notices)


def _show_layers(comparison: Comparison, result: Result) -> None:
    rows = [
        (
            layer.name,
            layer.scheme,
            f"{layer.bits_per_weight:.2f}",
            f"{layer.error.sqnr_db:.1f} dB",
            f"{layer.error.cosine:.5f}",
            f"{layer.error.max_error:#.3g}",
        )
        for layer in sorted(result.layers, key=lambda layer: natural_order(layer.name))
    ]
    table([("tensor", "stored as", "bits", "SQNR", "cosine", "max error"), *rows], range(2, 6))
    say(f"Size: {size(comparison.source_bytes)} -> {size(result.bytes)}")
    say(
        f"Bits per weight: {result.bits_per_weight:.2f} in the layers above, "
        f"{result.overall_bits_per_weight:.2f} overall"
    )
    worst = result.worst_first[0]
    say(f"SQNR: {result.error.sqnr_db:.1f} dB; worst {worst.error.sqnr_db:.1f} dB, in {worst.name}")


def _show_schemes(comparison: Comparison) -> None:
    say(f"{comparison.source} ({size(comparison.source_bytes)}) would become:")
    rows = [
        (
            result.name,
            size(result.bytes),
            f"{result.bits_per_weight:.2f}",
            f"{result.overall_bits_per_weight:.2f}",
            f"{result.error.sqnr_db:.1f} dB",
            f"{result.worst_first[0].error.sqnr_db:.1f} dB",
            result.worst_first[0].name,
        )
        for result in comparison.results
    ]
    table([("scheme", "size", "bits", "overall", "SQNR", "worst", "in"), *rows], range(1, 6))
