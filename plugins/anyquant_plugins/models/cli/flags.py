"""Arguments and flags that several commands share."""

from functools import partial
from typing import Annotated

import typer


def valued(metavar: str | None, help: str) -> object:
    """Describe a flag whose value the help shows as ``metavar``, or else by its type."""
    return typer.Option(metavar=metavar, help=help)


def listed(names: str | None) -> list[str]:
    return (names or "").replace(",", " ").split()


named, file, number = partial(valued, "NAME"), partial(valued, "FILE"), partial(valued, None)

Source = Annotated[
    str, typer.Argument(help="A model folder, a file of tensors, or OWNER/NAME[/PATH] on the Hub.")
]
Revision = Annotated[str | None, named("The branch, tag or commit of a Hub SOURCE.")]
Adapter = Annotated[
    str | None, valued("FOLDER", "A LoRA adapter's folder or Hub id, to merge into SOURCE.")
]
Output = Annotated[str, typer.Argument(help="A folder, or a .safetensors, .gguf or .onnx file.")]
Quantized = Annotated[str, typer.Argument(help="The same model, quantized.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an existing output.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Backend = Annotated[str | None, named("The backend to compute on; by default one with the device.")]
Device = Annotated[str | None, named("The device to compute on, such as cuda or cuda:1.")]
Threads = Annotated[int | None, number("The number of CPU threads; all cores by default.")]
