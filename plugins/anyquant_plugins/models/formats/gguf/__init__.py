"""Reads and writes GGUF files, the model format of llama.cpp."""

from anyquant.storage.regular_files import open_regular
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.detection import GGUF_MAGIC, GGUF_SUFFIX, require


class _LlamaCpp(Runtime):
    format = "gguf"

    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        if format != "gguf":
            return None
        from anyquant_plugins.models.formats.gguf.verifier import ConvertedVerifier, GgufVerifier

        return GgufVerifier(source) if source.format == format else ConvertedVerifier(source)


def exporter() -> Exporter:
    require("gguf", "writing GGUF")
    from anyquant_plugins.models.formats.gguf.vision.exporter import VisionGgufExporter

    return VisionGgufExporter()


def read(source: Source) -> Checkpoint | None:
    if source.path.is_dir():
        return None
    with open_regular(source.path) as file:
        if file.read(len(GGUF_MAGIC)) != GGUF_MAGIC and source.path.suffix.lower() != GGUF_SUFFIX:
            return None
    require("gguf", f"reading {source.name}")
    from anyquant_plugins.models.formats.gguf.reader import read_checkpoint

    return read_checkpoint(source)


RUNTIME = _LlamaCpp()
