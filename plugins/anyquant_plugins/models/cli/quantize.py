"""The ``quantize`` command."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from inspect import signature
from json import loads
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from anyquant.common.text_files import user_path
from anyquant.dispatch.threads import set_num_threads
from anyquant.errors import OptionError
from anyquant.storage.atomic_files import staged
from anyquant_plugins.models.checkpoint.quantize import quantize_checkpoint
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.cli import flags, summaries, verify as verifying
from anyquant_plugins.models.cli.extra_file import checked_path
from anyquant_plugins.models.cli.flags import file, named, number, valued
from anyquant_plugins.models.cli.terminal import complain, print_json, progress_display
from anyquant_plugins.models.cli.torchrun import leading
from anyquant_plugins.models.evaluation.verification.verdict import check_verifiable
from anyquant_plugins.models.policy.budget import parse_size

EXAMPLES = "Example: anyquant quantize HuggingFaceTB/SmolLM2-135M-Instruct out/"
_PATTERNS = "Takes a glob or re:REGEX, and may be repeated."
# A flag that has the name of one of these is passed on to it.
_PARAMETERS = signature(quantize_checkpoint).parameters.keys()
# These Python spellings are not JSON. They would be read as strings, which all count as true.
_JSON_SPELLING = {"True": "true", "False": "false", "None": "null"}
# The help lists the flags in these groups, and in this order.
_HELP_GROUPS = {
    "Arguments": "source output",
    "Options": "runtime max_loss size scheme calibration dry_run force help",
    "Schemes of single layers": "recipe save_recipe bits ignore include activations kv_cache",
    "Methods and their data": "method option no_negative_scales samples seq_len observer imatrix",
    "Source and output": "revision adapter requantize format shard_size verify json",
    "Where to compute": "backend device threads workers scheduler",
}


class GroupedHelp(TyperCommand):
    """Shows the usual flags first. Typer has groups only in its Rich output, which is off."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {flag.name: flag.get_help_record(ctx) for flag in self.get_params(ctx)}
        records["help"] = [*records.values()][-1]  # It comes last, and some Clicks rename it.
        for title, names in _HELP_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([records[name] for name in names.split()])


def quantize(
    context: typer.Context,
    source: flags.Source,
    output: flags.Output,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
    requantize: Annotated[
        bool,
        typer.Option(
            "--requantize", help="Quantize a quantized source again where its codes cannot stay."
        ),
    ] = False,
    scheme: Annotated[
        str | None,
        named(
            "A scheme such as int4-g64; by default int8-row. GGUF takes a mixture, by default "
            "Q5_K_M, or a list such as Q4_K_M,Q8_0, which writes a file for each."
        ),
    ] = None,
    recipe: Annotated[
        str | None, file("A TOML file of per-layer schemes; replaces --scheme.")
    ] = None,
    size: Annotated[
        str | None, valued("BYTES", "Choose each tensor's scheme to fit this size, as in 80MB.")
    ] = None,
    max_loss: Annotated[
        float | None,
        number("Write the smallest output within this loss; 0.03 with --calibration alone."),
    ] = None,
    runtime: Annotated[
        str | None,
        named(
            "What will run the output: transformers, vllm, llama.cpp, mlx, onnxruntime or "
            "anyquant. It picks the format, and limits the choice of schemes to its fast ones."
        ),
    ] = None,
    save_recipe: Annotated[
        str | None, file("Write the schemes that --size or --max-loss chose, also in a dry run.")
    ] = None,
    method: Annotated[
        str | None,
        named(
            "A method, or a chain such as rotate,compensated,tuned. By default it is mse, or "
            "compensated with --calibration."
        ),
    ] = None,
    option: Annotated[
        list[str] | None,
        valued("KEY=VALUE", "An option of a method or of the observer; may be repeated."),
    ] = None,
    activations: Annotated[
        str | None,
        named("The activation scheme: int8-row or fp8-row (dynamic), or int8 or fp8 (calibrated)."),
    ] = None,
    kv_cache: Annotated[
        str | None, named("Store calibrated KV cache scales for this scheme, such as fp8_e4m3.")
    ] = None,
    calibration: Annotated[
        str | None,
        file(
            "Calibration data: a text, JSON Lines, CSV or Parquet file, a folder of images or "
            "audio, or 'self' for text that the model generates. ONNX also takes an .npz of inputs."
        ),
    ] = None,
    imatrix: Annotated[
        str | None, file("An importance matrix from llama-imatrix, for a GGUF output.")
    ] = None,
    samples: Annotated[
        int | None, number("The number of calibration windows or images; 32 by default.")
    ] = None,
    seq_len: Annotated[
        int | None, number("The number of tokens per window; 512 by default.")
    ] = None,
    observer: Annotated[
        str | None, named("The observer that calibrates activation scales; minmax by default.")
    ] = None,
    bits: Annotated[
        float | None,
        number("Choose each layer's precision to meet this mean number of bits per weight."),
    ] = None,
    format: Annotated[
        str | None,
        named(
            "The output format: compressed-tensors, anyquant, gguf, mlx, gptq, awq or onnx. By "
            "default it follows from OUTPUT's suffix and the source."
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None, valued("PATTERN", f"Leave these tensors unquantized. {_PATTERNS}")
    ] = None,
    include: Annotated[
        list[str] | None,
        valued("PATTERN", f"Also quantize these tensors, such as lm_head. {_PATTERNS}"),
    ] = None,
    no_negative_scales: Annotated[
        bool, typer.Option("--no-negative-scales", help="Make mse choose only positive scales.")
    ] = False,
    shard_size: Annotated[
        str | None,
        valued("BYTES", "The largest shard; 5GB by default. A GGUF is split only if given."),
    ] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    scheduler: Annotated[
        str | None, valued("ADDRESS", "Spread shards over this Dask cluster.")
    ] = None,
    workers: Annotated[
        int | None, number("Start a local Dask cluster with this many processes.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and its problems; write nothing.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Then check the output, as `anyquant verify` does.")
    ] = False,
    force: flags.Force = False,
    json: flags.Json = False,
) -> None:
    """Quantize a checkpoint's linear layers. After an interruption, run it again to resume."""
    set_num_threads(threads)
    if scheme is not None and recipe is not None:
        raise OptionError("a recipe names its own scheme; give --scheme or --recipe")
    if verify and dry_run:
        raise OptionError("--dry-run writes nothing to verify; give --verify or --dry-run")
    if save_recipe is not None:
        if size is None and max_loss is None and calibration is None:
            raise OptionError(
                "--save-recipe writes the choice that a budget makes; give a size or --max-loss"
            )
        if user_path(save_recipe).resolve() == user_path(output).resolve():
            raise OptionError(f"{save_recipe} is the output; give --save-recipe another name")
        inputs = source, adapter, recipe, calibration, imatrix
        checked_path("--save-recipe", save_recipe, (".toml",), force, *inputs)
    options = _parse_options([*(option or ()), *["negative_scales=false"] * no_negative_scales])
    announced: list[str] = []

    def announce(notices: list[str]) -> None:
        announced.extend(notices)
        summaries.show_remarks({}, notices)

    given = {name: value for name, value in context.params.items() if value is not None}
    arguments = {name: given[name] for name in _PARAMETERS if name in given}
    if recipe is not None:
        arguments["scheme"] = user_path(recipe)
    if scheme is not None and "," in scheme:
        if save_recipe is not None:
            raise OptionError("--save-recipe writes the choice of a budget; drop it, or the list")
        arguments["scheme"] = flags.listed(scheme)
    if shard_size is not None:
        arguments["shard_size"] = parse_size(shard_size)
    run = partial(quantize_checkpoint, **arguments, **options)
    open_source = partial(open_checkpoint, source, revision=revision, adapter=adapter)
    with leading():
        # The preview leaves out the size and the loss, which are slow to meet.
        if verify and not (preview := run(dry_run=True, size=None, max_loss=None)).problems:
            check_verifiable(open_source(), preview.format)
        with progress_display("Quantizing") as progress:
            result = run(progress=progress, announce=None if json else announce)
    if save_recipe is not None and result.recipe is not None:
        with staged(user_path(save_recipe)) as new:
            new.write_text(result.recipe, encoding="utf-8", newline="\n")
    elif save_recipe is not None:
        complain("warning", f"no size or loss chose the schemes, so {save_recipe} is not written")
    summary, statuses = dataclasses.asdict(result), [1 if result.problems else 0]
    for report, own in zip(
        result.outputs or [result], summary["outputs"] or [summary], strict=True
    ):
        if not json:
            summaries.show_report(report, dry_run, announced, is_brief=bool(result.outputs))
            announced += report.notices
        if verify:
            verdict = verifying.verified(open_source(), report.output)
            own["verification"] = dataclasses.asdict(verdict)
            statuses.append(verifying.EXIT_STATUS[verdict.status])
            if not json:
                verifying.show(verdict)
    if json:
        print_json(summary)
    elif result.table is not None:
        summaries.show_table(result.outputs, result.table)
    raise typer.Exit(min(filter(None, statuses), default=0))


def _parse_options(pairs: Iterable[str]) -> dict[str, Any]:
    """Parse ``KEY=VALUE`` pairs into a method's options. A value that is not JSON is a string."""
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals or not key.rpartition(".")[2].isidentifier():
            raise OptionError(f"--option takes KEY=VALUE, such as percentile=99.5, not {pair!r}")
        if key in options:
            raise OptionError(f"the option {key} is given twice")
        if key in _PARAMETERS:
            raise OptionError(f"{key} is not an option of the method; --help lists the flags")
        if text in _JSON_SPELLING:
            raise OptionError(f"--option values are JSON; write {key}={_JSON_SPELLING[text]}")
        try:
            options[key] = loads(text)
        except ValueError:
            options[key] = text
    return options
