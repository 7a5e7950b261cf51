"""Arguments and flags that several commands share."""

from typing import Annotated

import typer

Source = Annotated[
    str, typer.Argument(help="A model folder, a file of tensors, or OWNER/NAME[/PATH] on the Hub.")
]
Revision = Annotated[
    str | None, typer.Option(metavar="NAME", help="The branch, tag or commit of a Hub SOURCE.")
]
Adapter = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="A LoRA adapter's folder or Hub id, to merge into SOURCE."),
]
Output = Annotated[str, typer.Argument(help="A folder, or a .safetensors, .gguf or .onnx file.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Backend = Annotated[str | None, typer.Option(metavar="NAME", help="The backend to compute on.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="A device of --backend, such as cuda:0.")
]
Threads = Annotated[
    int | None, typer.Option(help="The number of CPU threads; all cores by default.")
]


def named(help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="NAME", help=help)  # type: ignore[no-any-return]


def file(help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="FILE", help=help)  # type: ignore[no-any-return]


def byte_count(help: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="BYTES", help=help)  # type: ignore[no-any-return]


def patterns(help: str) -> typer.models.OptionInfo:
    text = f"{help} Takes a glob or re:REGEX, and may be repeated."
    return typer.Option(metavar="PATTERN", help=text)  # type: ignore[no-any-return]
