"""Verifies a GGUF file in llama.cpp, against a Hugging Face model or another GGUF file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from gguf import GGUFWriter, Keys
from numpy.typing import NDArray

import anyquant as aq
from anyquant.errors import some_of
from anyquant_plugins.models.checkpoint.sources.decoding import floats_of
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data.sample_inputs import SENTENCES
from anyquant_plugins.models.formats.gguf import llama_cpp
from anyquant_plugins.models.formats.gguf.conversion import Conversion
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.header import read_span, read_values
from anyquant_plugins.models.formats.gguf.hyperparameters import add_hyperparameters
from anyquant_plugins.models.formats.gguf.layout import RECORDED_FILE_TYPE
from anyquant_plugins.models.formats.gguf.parts import first_part
from anyquant_plugins.models.formats.gguf.reader import is_embedding_model
from anyquant_plugins.models.formats.gguf.tensor_names import HEAD
from anyquant_plugins.models.formats.gguf.tokenizer.metadata import add_tokenizer
from anyquant_plugins.models.libraries import require, transformers

_TEXT = " ".join(SENTENCES * 4)
_LENGTH, _WINDOWS = 32, 2
_INPUTS = f"{_WINDOWS} windows of {_LENGTH} tokens"
_DESCRIPTIVE = ("general.", "quantize.", "split.", "anyquant.")
# Only these tokenizer entries are the same whichever converter wrote the file.
_UNDISPUTED = (Keys.Tokenizer.LIST, Keys.Tokenizer.MERGES, Keys.Tokenizer.EOS_ID)


class GgufVerifier(Verifier):
    """Runs a GGUF source and its output in llama.cpp."""

    name = "llama.cpp"
    _tokens: NDArray[Any] | None = None

    def check_installed(self) -> None:
        llama_cpp.find_program(llama_cpp.PERPLEXITY)

    def metadata(self, output: Checkpoint, key: str) -> str | None:
        path, header = first_part(output.source.path)
        is_valid = key in header.entries and header.has_file_type_in(RECORDED_FILE_TYPE)
        return str(read_values(path, header, [key])[key]) if is_valid else None

    def differences(self, output: Checkpoint) -> list[str]:
        stored = _settings(output.source.path)
        is_ours = RECORDED_FILE_TYPE in stored
        changed = [
            key
            for key, entry in self._expected_settings(is_ours).items()
            if stored.get(key) != entry and not key.startswith(_DESCRIPTIVE)
        ]
        return [f"The metadata differs from the source's in {some_of(changed)}"] if changed else []

    def _expected_settings(self, is_ours: bool) -> dict[str, bytearray]:
        return _settings(self.source.source.path)

    def run_source(self) -> ModelRun:
        return self._run_file(self.source.source.path)

    def run_output(self, output: Checkpoint) -> ModelRun:
        return self._run_file(output.source.path)

    def run_decoded(self, output: Checkpoint) -> ModelRun | None:
        return None

    def _run_file(self, path: Path) -> ModelRun:
        if is_embedding_model(path):
            return _embedded(llama_cpp.embed(path, SENTENCES))
        tokens, logs = llama_cpp.predict(path, _TEXT, _LENGTH, _WINDOWS)
        if self._tokens is None:
            self._tokens = tokens
        elif not np.array_equal(tokens, self._tokens):
            raise aq.CheckpointError("it splits plain English into other tokens than the source")
        return _run_of(logs)


class ConvertedVerifier(GgufVerifier):
    """Runs a Hugging Face source in transformers, which checks the conversion too."""

    tolerance = 0.03  # llama.cpp rounds a float16 layer's input, and its cache, to 16 bits.

    def check_installed(self) -> None:
        super().check_installed()
        llama_cpp.find_program(llama_cpp.QUANTIZE)
        require("torch", "transformers")

    @cached_property
    def _conversion(self) -> Conversion:
        return Conversion(self.source, [HEAD])

    def expected(self) -> Checkpoint:
        return self._conversion.as_gguf()

    def restored(self, output: Checkpoint) -> Checkpoint:
        return self._conversion.rejoined(output)

    def members(self, name: str) -> Sequence[str]:
        return [info.name for info in self._conversion.naming.members.get(name, ())] or [name]

    def _expected_settings(self, is_ours: bool) -> dict[str, bytearray]:
        model = model_of(self.source)
        with TemporaryDirectory() as folder:
            writer = GGUFWriter(path := Path(folder, "settings.gguf"), model.architecture)
            add_hyperparameters(writer, model)
            add_tokenizer(writer, model)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.close()
            return {k: v for k, v in _settings(path).items() if is_ours or k in _UNDISPUTED}

    def run_source(self) -> ModelRun:
        return self._run_floats(self.source)

    def run_output(self, output: Checkpoint) -> ModelRun:
        run = super().run_output(output)
        if not any(info.scheme for info in output.tensors.values()):
            return run
        with TemporaryDirectory() as folder:
            llama_cpp.decode(output.source.path, floats := Path(folder, "float16.gguf"))
            return replace(run, precise_outputs=self._run_file(floats).outputs)

    def run_decoded(self, output: Checkpoint) -> ModelRun:
        restored = Conversion(self.source, output.tensors).as_source(output)

        def read(name: str) -> NDArray[Any]:
            return np.asarray(
                floats_of((restored if name in restored.tensors else self.source).read(name))
            )

        return self._run_floats(replace(self.source, read=read, read_rows=None))

    def _run_floats(self, weights: Checkpoint) -> ModelRun:
        """Predict as llama-perplexity does, which starts each window with any BOS token."""
        config, spec = weights.config or {}, model_of(self.source)
        if not spec.family.head:  # An encoder's file lacks the head that its class may have.
            classes = [
                own.replace("ForMaskedLM", "Model") for own in spec.config.items("architectures")
            ]
            weights = replace(weights, model_config=config | {"architectures": classes})
        model = transformers.load(replace(weights, activations={}, kv_cache={}), None)
        assert model is not None
        if model.measure == "embeddings":
            windows = (model.tokenize(text, closed=False) for text in SENTENCES)
            return _embedded(np.concatenate([np.asarray(model.outputs(ids)) for ids in windows]))
        tokens = model.tokenize(_TEXT, closed=False)[: _WINDOWS * _LENGTH]
        self._tokens = np.reshape(tokens, (_WINDOWS, _LENGTH))
        start = [token for token in model.tokenize("", closed=False)[:1] if token == tokens[0]]
        framed = ([*start, *window[len(start) :]] for window in self._tokens.tolist())
        logs = [np.asarray(model.log_probabilities(ids)[_LENGTH // 2 : -1]) for ids in framed]
        return _run_of(np.stack(logs))


def _settings(path: Path) -> dict[str, bytearray]:
    """Return the bytes of each metadata entry."""
    path, header = first_part(path)
    return {key: read_span(path, span) for key, span in header.entries.items()}


def _embedded(embeddings: NDArray[Any]) -> ModelRun:
    return ModelRun({"embeddings": embeddings}, f"{len(SENTENCES)} sentences")


def _run_of(logs: NDArray[Any]) -> ModelRun:
    """Return the logits, within the range that llama.cpp saves and with a mean of 0."""
    with np.errstate(invalid="ignore"):  # A broken model gives NaN.
        logits = np.maximum(logs, logs.max(-1, keepdims=True) - llama_cpp.SAVED_RANGE)
        return ModelRun({"logits": logits - logits.mean(-1, keepdims=True)}, _INPUTS)
