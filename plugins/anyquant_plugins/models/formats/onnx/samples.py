"""Gives calibration its inputs: from text, images or audio, or streamed from an .npz file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple
from zipfile import is_zipfile

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, ValueInfoProto

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.errors import naming
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Samples
from anyquant_plugins.models.data.corpus import check_sizes, read_corpus, samples_of
from anyquant_plugins.models.formats.array_files.numpy_files import NpzFile
from anyquant_plugins.models.formats.onnx.reader import OnnxCheckpoint
from anyquant_plugins.models.formats.onnx.runnable import OnnxModel
from anyquant_plugins.models.formats.onnx.sessions import Feed
from anyquant_plugins.models.formats.onnx.stored import numpy_dtype

_SAMPLES, _TOKENS = 32, 128
_ASIDE_EVERY = 4


class Data(NamedTuple):
    """The inputs that set the activations' scales, and those that are kept aside for the loss."""

    observed: Iterable[Feed]
    aside: list[Feed]


def read_data(samples: Samples, checkpoint: OnnxCheckpoint) -> Data:
    """Prepare the data. An .npz file is used whole, as it may list just the cases that matter."""
    file = samples.file
    if file.suffix.lower() == ".npz" or (file.is_file() and is_zipfile(file)):
        if samples.seq_len is not None:
            raise aq.OptionError("--seq-len does not apply to a file of model inputs")
        return Data(Feeds(samples, checkpoint.model.skeleton.graph), [])
    model, count = OnnxModel(checkpoint), samples.count or _SAMPLES
    length = min(_TOKENS, model.context or _TOKENS) if samples.seq_len is None else samples.seq_len
    check_sizes(count, length)
    corpus = None if str(file) == "self" else read_corpus(file)
    feeds = list(map(model.feed, samples_of(corpus, model, count, length)))
    aside = feeds[_ASIDE_EVERY - 1 :: _ASIDE_EVERY]
    del feeds[_ASIDE_EVERY - 1 :: _ASIDE_EVERY]
    return Data(feeds, aside)


class _BatchedArray(NamedTuple):
    """One array of the .npz file, seen as a sequence of batches for one graph input."""

    array: str
    runs: int
    shape: Shape  # The shape of one batch.
    dtype: np.dtype[np.generic]  # The dtype that the model takes.


class Feeds:
    """An iterable of input dictionaries for ONNX Runtime.

    The constructor checks the arrays against the graph's inputs, and reads only their headers.
    """

    def __init__(self, samples: Samples, graph: GraphProto) -> None:
        self._path = samples.file
        with closing(NpzFile(self._path)) as file, naming(str(self._path)):
            self._groups = [_streams(arrays, graph) for arrays in _groups(file.tensors, graph)]
        held = sum(_runs(group) for group in self._groups)
        self.count = held if samples.count is None else samples.count
        if not 0 < self.count <= held:
            wanted = samples.count or "some"
            raise aq.CalibrationError(f"{self._path} holds {held} samples, but {wanted} are needed")

    def __iter__(self) -> Iterator[Feed]:
        return islice(self._all(), self.count)

    def _all(self) -> Iterator[Feed]:
        with closing(NpzFile(self._path)) as file:
            for group in filter(_runs, self._groups):
                arrays = (file.batches(stream.array, stream.runs) for stream in group.values())
                for batch in zip(*arrays, strict=True):
                    with naming(str(self._path)):
                        feed = dict(zip(group, map(_cast, batch, group.values()), strict=True))
                    yield feed


def _groups(arrays: dict[str, TensorInfo], graph: GraphProto) -> list[dict[str, TensorInfo]]:
    """Map input names to arrays for each prefix, such as "0/" in "0/ids" and "0/mask"."""
    inputs = [value.name for value in graph.input]
    defaults = {tensor.name for tensor in graph.initializer}
    required = [name for name in inputs if name not in defaults]
    groups: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
    for key, info in arrays.items():
        prefix, _, name = ("", "", key) if key in inputs else key.partition("/")
        if name not in required:
            raise aq.CalibrationError(
                f"{key!r} is not an input of the model, whose inputs are {', '.join(required)}"
            )
        groups[prefix][name] = info
    for prefix, members in groups.items():
        if missing := [f"{prefix}/{n}" if prefix else n for n in required if n not in members]:
            raise aq.CalibrationError(f"the file lacks the model's input {', '.join(missing)}")
    return list(groups.values())


def _streams(arrays: dict[str, TensorInfo], graph: GraphProto) -> dict[str, _BatchedArray]:
    streams = {}
    for value in graph.input:
        if info := arrays.get(value.name):
            with naming(info.name):
                streams[value.name] = _stream(info, value)
    if len({stream.runs for stream in streams.values()}) > 1:
        counts = ", ".join(f"{name} has {stream.runs}" for name, stream in streams.items())
        raise aq.CalibrationError(f"the arrays differ in their numbers of samples: {counts}")
    return streams


def _runs(group: dict[str, _BatchedArray]) -> int:
    return next(iter(group.values())).runs


def _stream(info: TensorInfo, value: ValueInfoProto) -> _BatchedArray:
    shape, dtype, declared = info.shape, np.dtype(info.dtype), value.type.tensor_type
    if declared.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise aq.CalibrationError("only inputs that are tensors of numbers can be calibrated")
    wanted = numpy_dtype(declared.elem_type)
    if dtype.kind not in ("f" if wanted.kind == "f" else "") + "iub":
        raise aq.CalibrationError(f"the array is {dtype}, and the model takes {wanted}")
    sizes = [d.dim_value if d.dim_value > 0 else None for d in declared.shape.dim]
    if not declared.HasField("shape"):
        sizes = [None] * len(shape)
    if len(shape) == len(sizes) + 1:
        runs, taken = shape[0], shape[1:]
    elif shape and sizes and not shape[0] % (batch := sizes[0] or 1):
        runs, taken = shape[0] // batch, (batch, *shape[1:])
    else:
        runs, taken = 1, shape
    if len(taken) != len(sizes) or any(
        s not in (None, n) for s, n in zip(sizes, taken, strict=True)
    ):
        takes = ", ".join(str(size or "any") for size in sizes)
        raise aq.CalibrationError(f"the array's shape is {shape}, and the model takes ({takes})")
    return _BatchedArray(info.name, runs, taken, wanted)


def _cast(batch: NDArray[Any], stream: _BatchedArray) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        values = batch.astype(stream.dtype)
    is_float = values.dtype.kind == "f"
    if not (np.isfinite(values) >= np.isfinite(batch) if is_float else values == batch).all():
        raise aq.CalibrationError(f"{stream.array} has values that {stream.dtype} cannot hold")
    return values.reshape(stream.shape)
