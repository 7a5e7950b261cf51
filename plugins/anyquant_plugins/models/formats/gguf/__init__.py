"""Reads and writes GGUF files, the model format of llama.cpp."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from anyquant import BackendError
from anyquant.storage.regular_files import open_regular
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source

if TYPE_CHECKING:
    from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter

MAGIC = b"GGUF"
SUFFIX = ".gguf"


class _LlamaCpp(Runtime):
    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        if format != "gguf":
            return None
        from anyquant_plugins.models.formats.gguf.verifier import ConvertedVerifier, GgufVerifier

        return GgufVerifier(source) if source.format == format else ConvertedVerifier(source)


def exporter() -> "Exporter":
    _check_extra("writing GGUF")
    from anyquant_plugins.models.formats.gguf.exporter import GgufExporter

    return GgufExporter()


def read(source: Source) -> Checkpoint | None:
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


RUNTIME = _LlamaCpp()
