"""Models on the Hugging Face Hub as sources."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_sources(register: Register) -> None:
    register("hub", f"{__name__}.source:fetch")
