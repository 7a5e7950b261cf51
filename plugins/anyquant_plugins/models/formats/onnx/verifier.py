"""Verifies an ONNX model in ONNX Runtime."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto

import anyquant as aq
from anyquant.errors import is_out_of_memory
from anyquant_plugins.models.checkpoint.sources.runtime import ModelRun, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.data import sample_inputs
from anyquant_plugins.models.formats.detection import require
from anyquant_plugins.models.formats.onnx import graphs, save
from anyquant_plugins.models.formats.onnx.reader import OnnxCheckpoint
from anyquant_plugins.models.formats.onnx.sessions import Feed, float_outputs, open_session
from anyquant_plugins.models.formats.onnx.stored import TensorData, numpy_dtype
from anyquant_plugins.models.policy.layers import Role

_HALF_TOLERANCE = 0.03
# These are tried in turn for the axes of free size: tokens, an image's side, a second of audio.
_LENGTHS = (16, 224, 16000, 1)
_MOST_VALUES = 2**24
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


class OnnxVerifier(Verifier):
    name = "ONNX Runtime"
    adds_tensors = True  # Scales of activations and the constants of a newer opset are tensors too.

    def __init__(self, source: OnnxCheckpoint) -> None:
        super().__init__(source)
        self._model, self._feed = source.model, Feed()
        if any(info.dtype == "float16" for info in source.tensors.values()):
            self.tolerance = _HALF_TOLERANCE

    def check_installed(self) -> None:
        require("onnxruntime", "running an ONNX model")

    def metadata(self, output: Checkpoint, key: str) -> str | None:
        assert isinstance(output, OnnxCheckpoint)
        return {entry.key: entry.value for entry in output.model.skeleton.metadata_props}.get(key)

    def run_source(self) -> ModelRun:
        for node in graphs.all_nodes(self._model.skeleton.graph):
            is_seeded = any(attribute.name == "seed" for attribute in node.attribute)
            if node.op_type.startswith(_RANDOM_OPERATORS) and not is_seeded:
                raise aq.CheckpointError(
                    f"the graph has a {node.op_type} node without a seed, so no two runs agree"
                )
        session, failure = open_session(self.source.source.path), None
        for feed in self._candidates():
            try:
                self._feed = feed
                return self._run(session)
            except Exception as error:  # ONNX Runtime's errors have no common base class.
                if is_out_of_memory(error):
                    raise
                failure = failure or error
        raise aq.CheckpointError(f"no input could be made for the model: {failure}")

    def run_output(self, output: Checkpoint) -> ModelRun:
        return self._run(open_session(output.source.path))

    def run_decoded(self, output: Checkpoint) -> ModelRun:
        assert isinstance(output, OnnxCheckpoint)
        nodes = graphs.all_nodes(output.model.skeleton.graph)
        if any(node.op_type in ("QuantizeLinear", "DynamicQuantizeLinear") for node in nodes):
            # Only the output's graph says where activations are rounded, so it is run unfused.
            run = self._run(open_session(output.source.path, fuses=False))
            return replace(run, rounds_activations=True)
        stored = self._model.stored
        values = ((name, output.read(name)) for name, i in output.tensors.items() if i.scheme)
        decoded = (
            (name, TensorData.of(q.dequantize(), stored[name].data_type))
            for name, q in values
            if name in stored
        )
        with TemporaryDirectory() as folder:
            save.write_model(self._model.copy(), decoded, Path(folder, "float.onnx"), True)
            return self._run(open_session(Path(folder, "float.onnx")))

    def _run(self, session: Any) -> ModelRun:
        return ModelRun(float_outputs(session, self._feed), "seeded inputs")

    def _candidates(self) -> Iterator[Feed]:
        inputs, tensors = self._model.inputs.values(), self.source.tensors
        tables = [name for name, role in self.source.roles.items() if role is Role.EMBEDDING]
        vocabulary = max((tensors[name].shape[0] for name in tables), default=2)
        for length in _LENGTHS:
            shapes = [_shape(value, length) for value in inputs]
            for limit in (vocabulary, 1) if all(np.prod(s) < _MOST_VALUES for s in shapes) else ():
                yield {v.name: _values(v, s, limit) for v, s in zip(inputs, shapes, strict=True)}


def _shape(value: ValueInfoProto, length: int) -> list[int]:
    """Give each free axis a size: one sample, three colours, an empty cache, or else ``length``."""

    def size(axis: int, name: str) -> int:
        if axis == 0:
            return 1
        if "past" in name and "+" not in name:
            return 0
        return 3 if "channel" in name else length

    axes = enumerate(value.type.tensor_type.shape.dim)
    return [d.dim_value if d.dim_value > 0 else size(axis, d.dim_param) for axis, d in axes]


def _values(value: ValueInfoProto, shape: list[int], limit: int) -> NDArray[Any]:
    kind, name = value.type.tensor_type.elem_type, value.name.lower()
    if kind in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise aq.CheckpointError(f"no input could be made for {value.name}, which is not numeric")
    dtype = numpy_dtype(kind)
    if "mask" in name:
        return np.ones(shape, dtype)
    if dtype.kind == "f":
        return sample_inputs.noise(*shape).astype(dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    is_zero = dtype.kind == "b" or "type" in name or "segment" in name
    return np.asarray(sample_inputs.integers(1 if is_zero else limit, *shape), dtype)
