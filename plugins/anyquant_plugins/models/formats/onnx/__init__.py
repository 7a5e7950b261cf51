"""Reads ONNX models, and writes quantized ones for ONNX Runtime."""

from typing import Any

from anyquant.errors import OptionError
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint, Source
from anyquant_plugins.models.formats.detection import ONNX_SUFFIX, require


class _OnnxRuntime(Runtime):
    format = "onnx"

    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        if format != "onnx":
            return None
        from anyquant_plugins.models.formats.onnx.reader import OnnxCheckpoint
        from anyquant_plugins.models.formats.onnx.verifier import OnnxVerifier

        return OnnxVerifier(source) if isinstance(source, OnnxCheckpoint) else None


def exporter() -> Exporter:
    require("onnx", "writing ONNX")
    from anyquant_plugins.models.formats.onnx.writer import OnnxExporter

    return OnnxExporter()


def read(source: Source) -> Checkpoint | None:
    if source.path.suffix.lower() != ONNX_SUFFIX or source.path.is_dir():
        return None
    require("onnx", f"reading {source.name}")
    from anyquant_plugins.models.formats.onnx.reader import read_checkpoint

    return read_checkpoint(source)


def runnable_model(checkpoint: Checkpoint, device: Any) -> LanguageModel | None:
    if checkpoint.format != "onnx":
        return None
    from anyquant_plugins.models.formats.onnx.reader import OnnxCheckpoint
    from anyquant_plugins.models.formats.onnx.runnable import OnnxModel

    if device is not None and str(device) != "cpu":
        raise OptionError(f"an ONNX model is run on the CPU, not on {device}; drop --device")
    return OnnxModel(checkpoint) if isinstance(checkpoint, OnnxCheckpoint) else None


RUNTIME = _OnnxRuntime()
