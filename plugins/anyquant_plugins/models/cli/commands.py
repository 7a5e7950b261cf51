"""The commands and their flags."""

import dataclasses
from functools import partial
from importlib.metadata import version
from typing import Annotated

import typer

from anyquant.common.options import parse_size
from anyquant.common.text_files import user_path
from anyquant.dispatch.threads import set_num_threads
from anyquant.errors import OptionError
from anyquant.storage.atomic_files import staged
from anyquant_plugins.models.checkpoint.dequantize import dequantize_checkpoint
from anyquant_plugins.models.checkpoint.quantize import USUAL_SHARD_SIZE, quantize_checkpoint
from anyquant_plugins.models.checkpoint.sources.model_folder import is_only_adapter
from anyquant_plugins.models.checkpoint.sources.source import (
    find_source,
    open_checkpoint,
    read_source,
)
from anyquant_plugins.models.cli import compare, summaries, verify as verifying
from anyquant_plugins.models.cli.extra_file import checked_path
from anyquant_plugins.models.cli.failures import ReportingGroup
from anyquant_plugins.models.cli.flags import (
    Adapter,
    Backend,
    Device,
    Force,
    Json,
    Output,
    Revision,
    Source,
    Threads,
    file,
    named,
    patterns,
)
from anyquant_plugins.models.cli.terminal import print_json, progress_display, say
from anyquant_plugins.models.cli.values import parse_options
from anyquant_plugins.models.evaluation.predictions import evaluate_checkpoint
from anyquant_plugins.models.evaluation.verification.verdict import check_verifiable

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


@app.command(epilog="Example: anyquant quantize HuggingFaceTB/SmolLM2-135M-Instruct out/")
def quantize(
    context: typer.Context,
    source: Source,
    output: Output,
    revision: Revision = None,
    adapter: Adapter = None,
    scheme: Annotated[
        str | None,
        named("A scheme such as int4-g64 or, for GGUF, Q4_K_M; by default int8-row or Q5_K_M."),
    ] = None,
    recipe: Annotated[
        str | None, file("A TOML file of per-layer schemes; replaces --scheme.")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            "--size",
            metavar="SIZE",
            help="Choose each tensor's scheme to fit this size, as in 80MB.",
        ),
    ] = None,
    save_recipe: Annotated[
        str | None, file("Write the schemes that --size chose as a recipe, also in a dry run.")
    ] = None,
    method: Annotated[
        str | None,
        named("The quantization method: by default mse, or with --calibration the most accurate."),
    ] = None,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An option of the method; may be repeated."),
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
            "Calibration data: a text, JSON Lines, CSV or Parquet file, a folder of images, or "
            "'self' for text that the model generates. For ONNX, an .npz file of inputs."
        ),
    ] = None,
    imatrix: Annotated[
        str | None, file("An importance matrix from llama-imatrix, for a GGUF output.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(help="The number of calibration windows or images; 32 by default.")
    ] = None,
    seq_len: Annotated[
        int | None, typer.Option(help="The number of tokens per window; 512 by default.")
    ] = None,
    observer: Annotated[
        str | None, named("The observer that calibrates activation scales; minmax by default.")
    ] = None,
    bits: Annotated[
        float | None,
        typer.Option(
            help="Choose each layer's precision to meet this mean number of bits per weight."
        ),
    ] = None,
    format: Annotated[
        str | None,
        named(
            "The output format: compressed-tensors, anyquant, gguf or onnx. By default it follows "
            "from OUTPUT's suffix and the source."
        ),
    ] = None,
    ignore: Annotated[list[str] | None, patterns("Leave these tensors unquantized.")] = None,
    include: Annotated[
        list[str] | None, patterns("Also quantize these tensors, such as lm_head.")
    ] = None,
    no_negative_scales: Annotated[
        bool, typer.Option("--no-negative-scales", help="Make mse choose only positive scales.")
    ] = False,
    shard_size: Annotated[
        str,
        typer.Option(
            metavar="SIZE", help="The maximum size of a shard. A GGUF is split only if it is given."
        ),
    ] = "5GB",
    backend: Backend = None,
    device: Device = None,
    threads: Threads = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread shards over this Dask cluster.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="Start a local Dask cluster with this many processes.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and its problems; write nothing.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Then check the output, as `anyquant verify` does.")
    ] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Quantize a checkpoint's linear layers. After an interruption, run it again to resume."""
    set_num_threads(threads)
    if scheme is not None and recipe is not None:
        raise OptionError("a recipe names its own scheme; give --scheme or --recipe")
    if verify and dry_run:
        raise OptionError("--dry-run writes nothing to verify; give --verify or --dry-run")
    if save_recipe is not None and size is None:
        raise OptionError("--save-recipe writes the choice that --size makes; give a size")
    if save_recipe is not None:
        if user_path(save_recipe).resolve() == user_path(output).resolve():
            raise OptionError(f"{save_recipe} is the output; give --save-recipe another name")
        inputs = source, adapter, recipe, calibration, imatrix
        checked_path("--save-recipe", save_recipe, (".toml",), force, *inputs)
    options = parse_options([*(option or ()), *["negative_scales=false"] * no_negative_scales])
    announced: list[str] = []

    def announce(notices: list[str]) -> None:
        announced.extend(notices)
        summaries.show_remarks({}, notices)

    run = partial(
        quantize_checkpoint,
        source,
        output,
        scheme if recipe is None else user_path(recipe),
        revision=revision,
        adapter=adapter,
        method=method,
        activations=activations,
        kv_cache=kv_cache,
        calibration=calibration,
        samples=samples,
        seq_len=seq_len,
        observer=observer,
        bits=bits,
        size=size,
        format=format,
        ignore=ignore or (),
        include=include or (),
        imatrix=imatrix,
        shard_size=parse_size(shard_size) if _is_given(context, "shard_size") else USUAL_SHARD_SIZE,
        scheduler=scheduler,
        workers=workers,
        force=force,
        backend=backend,
        device=device,
        **options,
    )
    open_source = partial(open_checkpoint, source, revision=revision, adapter=adapter)
    # A size takes long to meet, and both formats that it may choose can be verified alike.
    if verify and not (preview := run(dry_run=True, size=None)).problems:
        check_verifiable(open_source(), preview.format)
    with progress_display("Quantizing") as progress:
        report = run(dry_run=dry_run, progress=progress, announce=None if json else announce)
    if save_recipe is not None and report.recipe is not None:
        with staged(user_path(save_recipe)) as new:
            new.write_text(report.recipe, encoding="utf-8")
    if not json and dry_run:
        summaries.show_plan(report)
    elif not json:
        summaries.show_report(report, announced=announced)
    summary, status = dataclasses.asdict(report), 1 if report.problems else 0
    if verify:
        result = verifying.verified(open_source(), report.output)
        summary["verification"] = dataclasses.asdict(result)
        status = verifying.EXIT_STATUS[result.status]
        if not json:
            verifying.show(result)
    if json:
        print_json(summary)
    raise typer.Exit(status)


@app.command(epilog="Example: anyquant dequantize out/ restored/")
def dequantize(
    source: Source,
    output: Output,
    revision: Revision = None,
    dtype: Annotated[
        str | None, named("The dtype of the decoded tensors; by default the one they had.")
    ] = None,
    backend: Backend = None,
    device: Device = None,
    threads: Threads = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Convert a quantized checkpoint back to plain floats."""
    set_num_threads(threads)
    with progress_display("Dequantizing") as progress:
        decoded = dequantize_checkpoint(
            source,
            output,
            revision=revision,
            dtype=dtype,
            force=force,
            backend=backend,
            device=device,
            progress=progress,
        )
    if json:
        print_json({"source": source, "output": output, "decoded": decoded})
    else:
        say(f"Wrote {output}: {len(decoded)} tensors decoded")


app.command(epilog=verifying.EXAMPLES)(verifying.verify)
app.command(epilog=compare.EXAMPLES)(compare.compare)


@app.command(epilog="Example: anyquant evaluate HuggingFaceTB/SmolLM2-135M out/ --text notes.txt")
def evaluate(
    source: Source,
    output: Annotated[str, typer.Argument(help="The same model, quantized.")],
    text: Annotated[
        str,
        typer.Option(
            "--text",
            "--images",
            metavar="FILE",
            help="A text, JSON Lines, CSV or Parquet file, or a folder of images, that was not "
            "used for calibration.",
        ),
    ],
    revision: Revision = None,
    adapter: Adapter = None,
    samples: Annotated[int, typer.Option(help="The number of windows or images.")] = 16,
    seq_len: Annotated[int, typer.Option(help="The number of tokens per window.")] = 512,
    device: Annotated[
        str | None, named("The device to run both models on, such as cuda:0.")
    ] = None,
    threads: Threads = None,
    json: Json = False,
) -> None:
    """Compare with the source: by KL divergence and top-1 agreement, or by cosine."""
    set_num_threads(threads)
    with progress_display("Evaluating") as progress:
        result = evaluate_checkpoint(
            source, output, text, samples, seq_len, device, progress, revision, adapter
        )
    if json:
        print_json(dataclasses.asdict(result))
    else:
        summaries.show_evaluation(result)


@app.command(epilog="Example: anyquant inspect out/")
def inspect(source: Source, revision: Revision = None, json: Json = False) -> None:
    """List a checkpoint's tensors with their schemes and sizes."""
    files = find_source(source, revision=revision)
    is_adapter = is_only_adapter(files.names)
    checkpoint = open_checkpoint(source, revision=revision) if is_adapter else read_source(files)
    (print_json if json else summaries.show_contents)(summaries.contents(checkpoint))


@app.command("list", epilog="Example: anyquant list --json")
def list_entries(json: Json = False) -> None:
    """List the installed backends, formats, methods and exporters."""
    (print_json if json else summaries.show_inventory)(summaries.inventory())


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"
