"""Reads and writes GGUF files, the model format of llama.cpp."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from anyquant import BackendError, hookimpl
from anyquant.registry.hookspecs import Register
from anyquant.storage.regular_files import open_regular
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source

if TYPE_CHECKING:  # This module is imported by every program, and Exporter is slow to import.
    from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter

MAGIC = b"GGUF"
SUFFIX = ".gguf"


@hookimpl
def anyquant_exporters(register: Register) -> None:
    register("gguf", _exporter)


@hookimpl
def anyquant_readers(register: Register) -> None:
    register("gguf", lambda: _read)


@hookimpl
def anyquant_runtimes(register: Register) -> None:
    register("llama.cpp", _LlamaCpp)


class _LlamaCpp(Runtime):
    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        if format != "gguf":
            return None
        from anyquant_plugins.models.formats.gguf.verifier import ConvertedVerifier, GgufVerifier

        return GgufVerifier(source) if source.format == format else ConvertedVerifier(source)


def _exporter() -> "Exporter":
    _check_extra("writing GGUF")
    from anyquant_plugins.models.formats.gguf.exporter import GgufExporter

    return GgufExporter()


def _read(source: Source) -> Checkpoint | None:
    if source.path.is_dir():
        return None
    with open_regular(source.path) as file:
        if file.read(len(MAGIC)) != MAGIC and source.path.suffix.lower() != SUFFIX:
            return None
    _check_extra(f"reading {source.name}")
    from anyquant_plugins.models.formats.gguf.reader import read_checkpoint

    return read_checkpoint(source)


def _check_extra(task: str) -> None:
    if find_spec("gguf") is None:
        raise BackendError(f"{task} needs the gguf package; install anyquant's gguf extra")
