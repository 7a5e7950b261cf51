"""GGUF files, which llama.cpp runs."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_readers(register: Register) -> None:
    pass
