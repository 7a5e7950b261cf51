"""The compressed-tensors checkpoint format, which transformers and vLLM load."""

from anyquant import hookimpl
from anyquant.registry.hookspecs import Register


@hookimpl
def anyquant_exporters(register: Register) -> None:
    register("compressed-tensors", f"{__name__}.exporter:EXPORTER", aliases=["compressed_tensors"])


@hookimpl
def anyquant_readers(register: Register) -> None:
    register("compressed-tensors", f"{__name__}.reader:read_checkpoint")
