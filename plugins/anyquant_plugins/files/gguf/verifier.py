"""Verifies a GGUF file in llama.cpp, against a Hugging Face model or another GGUF file."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.extend import Checkpoint, ModelRun, Plan, Role, TensorInfo, Verifier
from anyquant_plugins import transformers
from anyquant_plugins.files.gguf import llama_cpp
from anyquant_plugins.files.gguf.exporter import GgufExporter
from anyquant_plugins.files.gguf.families import model_of
from anyquant_plugins.files.gguf.hyperparameters import computed_tensors
from anyquant_plugins.files.gguf.tensor_names import gguf_names, is_recomputed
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
    def _plan(self) -> Plan:
        """The plan of a float file, from which the exporter tells each tensor's name and order."""
        source = self.source
        flipped = frozenset(name for name, role in source.roles.items() if role is Role.CONV1D)
        infos = [
            TensorInfo(name, info.shape[:: -1 if name in flipped else 1], "float32")
            for name, info in source.tensors.items()
            if not is_recomputed(name)
        ]
        return Plan(source, aq.get_scheme("fp16"), None, infos, {}, {}, [], transposed=flipped)

    @cached_property
    def _infos(self) -> dict[str, TensorInfo]:
        """The source's tensors in GGUF's shapes, by their GGUF names."""
        names = gguf_names(self._plan, model_of(self.source))
        return {names[info.name]: info for info in self._plan.tensors}

    def _row_order(self, info: TensorInfo) -> NDArray[np.intp] | None:
        """Return the source's row that each stored row is, or None if they keep their order."""
        exporter = GgufExporter()
        if exporter.row_multiple(self._plan, info) == 1:
            return None
        numbers = np.arange(info.shape[0], dtype=np.float32)
        return np.asarray(exporter.arrays(self._plan, info, numbers)[0], np.intp).ravel()

    def expected(self) -> Checkpoint:
        source, computed = self.source, computed_tensors(model_of(self.source))

        def read(name: str) -> NDArray[Any]:
            if name in computed:
                return computed[name]
            info = self._infos[name]
            values = _floats(source.read(info.name))
            values = (
                np.ascontiguousarray(values.T) if info.name in self._plan.transposed else values
            )
            return values if (order := self._row_order(info)) is None else values[order]

        last: dict[str, NDArray[Any]] = {}

        def read_rows(name: str, rows: range) -> NDArray[Any]:
            info = self._infos[name]
            is_rearranged = info.name in self._plan.transposed or self._row_order(info) is not None
            if source.read_rows and not is_rearranged and not source.tensors[info.name].scheme:
                return _floats(source.read_rows(info.name, rows))
            if name not in last:
                last.clear()
                last[name] = read(name)
            return last[name][rows.start : rows.stop]

        shapes = {name: each.shape for name, each in (self._infos | computed).items()}
        tensors = {name: TensorInfo(name, shape, "float32") for name, shape in shapes.items()}
        return Checkpoint(source.source, "gguf", tensors, read, source.nbytes, read_rows=read_rows)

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
        names = {info.name: name for name, info in self._infos.items()}

        def read(name: str) -> NDArray[Any]:
            if name not in names:
                return _floats(self.source.read(name))
            values = _floats(output.read(names[name]))
            if (order := self._row_order(self._infos[names[name]])) is not None:
                values = values[np.argsort(order)]
            return np.ascontiguousarray(values.T) if name in self._plan.transposed else values

        return self._run_floats(replace(self.source, read=read, read_rows=None))

    def _run_floats(self, weights: Checkpoint) -> ModelRun:
        """Predict as llama-perplexity does, which starts each window with any BOS token."""
        model = transformers.load(replace(weights, activations={}, kv_cache={}), None)
        assert model is not None
        tokens = model.tokenize(_TEXT, closed=False)[: _WINDOWS * _LENGTH]
        self._tokens = np.reshape(tokens, (_WINDOWS, _LENGTH))
        start = [token for token in model.tokenize("", closed=False)[:1] if token == tokens[0]]
        windows = ([*start, *window[len(start) :]] for window in self._tokens.tolist())
        logs = [np.asarray(model.log_probabilities(each)[_LENGTH // 2 : -1]) for each in windows]
        return _run_of(np.stack(logs))


def _floats(value: Any) -> NDArray[np.float32]:
    is_quantized = isinstance(value, aq.QuantizedTensor)
    return np.asarray(value.dequantize("float32") if is_quantized else value, np.float32)


def _run_of(logs: NDArray[Any]) -> ModelRun:
    """Return the logits, within the range that llama.cpp saves and with a mean of 0."""
    with np.errstate(invalid="ignore"):  # A broken model gives NaN.
        logits = np.maximum(logs, logs.max(-1, keepdims=True) - llama_cpp.SAVED_RANGE)
        return ModelRun({"logits": logits - logits.mean(-1, keepdims=True)}, _INPUTS)
