"""Runs an ONNX model on text, images or audio, to calibrate it and to measure its loss."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant_plugins.models.checkpoint.sources.config_sizes import read_config
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel, Tokens
from anyquant_plugins.models.checkpoint.sources.model_folder import CONFIG
from anyquant_plugins.models.formats.detection import require
from anyquant_plugins.models.formats.onnx.inputs import Inputs
from anyquant_plugins.models.formats.onnx.reader import OnnxCheckpoint
from anyquant_plugins.models.formats.onnx.sessions import Feed, float_outputs, open_session, running


class OnnxModel(LanguageModel):
    """The graph in the file at ``path``, with the tokenizer or processor of ``checkpoint``."""

    measure = "values"

    def __init__(self, checkpoint: OnnxCheckpoint, path: Path | None = None) -> None:
        self._path, self.inputs = path or checkpoint.path, Inputs(checkpoint)
        self.takes, self.layers, self.tensors, self.context = self.inputs.takes, {}, {}, None
        with suppress(KeyError, TypeError, ValueError):
            self.context = int(read_config(self.inputs.files[CONFIG])["max_position_embeddings"])

    @cached_property
    def _session(self) -> Any:
        require("onnxruntime", "running an ONNX model")
        with running(f"load {self._path}", aq.CheckpointError):
            return open_session(self._path, exact=False)

    def feed(self, sample: Tokens | Feed) -> Feed:
        return self.inputs.of_tokens(sample, len(sample)) if isinstance(sample, list) else sample

    def named_outputs(self, sample: Tokens | Feed) -> Mapping[str, Array]:
        feed, session = self.feed(sample), self._session
        with running(f"run {self._path}", aq.CheckpointError):
            return float_outputs(session, feed)

    def tokenize(self, document: str | list[dict[str, Any]], closed: bool) -> Tokens:
        if not isinstance(document, str):
            document = "\n".join(message["content"] for message in document)
        return self.inputs.tokenize(document)

    def image_samples(self, images: Sequence[tuple[Path, str | None]]) -> list[Any]:
        return self.inputs.of_images([path for path, _ in images])

    def audio_samples(self, files: Sequence[Path]) -> list[Any]:
        return self.inputs.of_audio(files)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise aq.CheckpointError(
            f"{self._path} is a graph, which is run only whole and on given data; to calibrate it, "
            "give a file of data and an output that ends in .onnx"
        )

    generate = log_probabilities = runner = _refuse
