"""Verifies a GGUF file in llama.cpp, against a Hugging Face model or another GGUF file."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.extend import Checkpoint, ModelRun, Verifier
from anyquant_plugins import transformers
from anyquant_plugins.files.gguf import llama_cpp
from anyquant_plugins.files.gguf.conversion import Conversion, floats_of
from anyquant_plugins.files.gguf.reader import is_embedding_model
from anyquant_plugins.sample_inputs import SENTENCES
from anyquant_plugins.transformers.runtime import check_installed

_TEXT = " ".join(SENTENCES * 4)
_LENGTH, _WINDOWS = 32, 2
_INPUTS = f"{_WINDOWS} windows of {_LENGTH} tokens"


class GgufVerifier(Verifier):
    """Runs a GGUF source and its output in llama.cpp."""

    name = "llama.cpp"
    _tokens: NDArray[Any] | None = None

    def check_installed(self) -> None:
        llama_cpp.find_program(llama_cpp.PERPLEXITY)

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
        check_installed()

    @cached_property
    def _conversion(self) -> Conversion:
        return Conversion(self.source, ["output.weight"])

    def expected(self) -> Checkpoint:
        return self._conversion.as_gguf()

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
            return floats_of((restored if name in restored.tensors else self.source).read(name))

        return self._run_floats(replace(self.source, read=read, read_rows=None))

    def _run_floats(self, weights: Checkpoint) -> ModelRun:
        """Predict as llama-perplexity does, which starts each window with any BOS token."""
        model = transformers.load(replace(weights, activations={}, kv_cache={}), None)
        assert model is not None
        if model.measure == "embeddings":
            windows = (model.tokenize(each, closed=False) for each in SENTENCES)
            return _embedded(np.concatenate([np.asarray(model.outputs(each)) for each in windows]))
        tokens = model.tokenize(_TEXT, closed=False)[: _WINDOWS * _LENGTH]
        self._tokens = np.reshape(tokens, (_WINDOWS, _LENGTH))
        start = [token for token in model.tokenize("", closed=False)[:1] if token == tokens[0]]
        framed = ([*start, *window[len(start) :]] for window in self._tokens.tolist())
        logs = [np.asarray(model.log_probabilities(each)[_LENGTH // 2 : -1]) for each in framed]
        return _run_of(np.stack(logs))


def _embedded(embeddings: NDArray[Any]) -> ModelRun:
    return ModelRun({"embeddings": embeddings}, f"{len(SENTENCES)} sentences")


def _run_of(logs: NDArray[Any]) -> ModelRun:
    """Return the logits, within the range that llama.cpp saves and with a mean of 0."""
    with np.errstate(invalid="ignore"):  # A broken model gives NaN.
        logits = np.maximum(logs, logs.max(-1, keepdims=True) - llama_cpp.SAVED_RANGE)
        return ModelRun({"logits": logits - logits.mean(-1, keepdims=True)}, _INPUTS)
