"""Lets a source be a model on the Hugging Face Hub."""

from anyquant import hookimpl
from anyquant.registry.hookspecs import Register


@hookimpl
def anyquant_sources(register: Register) -> None:
    register("hub", f"{__name__}.source:fetch")
