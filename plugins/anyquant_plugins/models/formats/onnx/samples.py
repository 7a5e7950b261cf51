"""Streams calibration inputs from an .npz file, one batch at a time."""

import math
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, ValueInfoProto

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.errors import file_access, naming
from anyquant_plugins.models.checkpoint.plan.plan import Samples
from anyquant_plugins.models.formats.onnx.stored import numpy_dtype


class _Stream(NamedTuple):
    """One array of the .npz file, seen as a sequence of batches for one graph input."""

    member: str
    runs: int
    shape: Shape  # The shape of one batch.
    dtype: np.dtype[np.generic]  # The dtype that the model takes.


class Feeds:
    """An iterable of input dictionaries for ONNX Runtime.

    The constructor checks the arrays against the graph's inputs, and reads only their headers.
    """

    def __init__(self, samples: Samples, graph: GraphProto) -> None:
        self._path = samples.file
        with _opened(self._path) as archive:
            self._groups = [
                _streams(archive, members, graph) for members in _groups(archive, graph)
            ]
        held = sum(_runs(group) for group in self._groups)
        self.count = held if samples.count is None else samples.count
        if not 0 < self.count <= held:
            wanted = samples.count or "some"
            raise aq.CalibrationError(f"{self._path} holds {held} samples, but {wanted} are needed")

    def __iter__(self) -> Iterator[dict[str, NDArray[Any]]]:
        return islice(self._all(), self.count)

    def _all(self) -> Iterator[dict[str, NDArray[Any]]]:
        with _opened(self._path) as archive:
            for group in self._groups:
                with ExitStack() as stack:
                    files = {
                        n: stack.enter_context(archive.open(s.member)) for n, s in group.items()
                    }
                    dtypes = {name: _header(file)[2] for name, file in files.items()}
                    for _ in range(_runs(group)):
                        yield {
                            name: _next(files[name], dtypes[name], group[name]) for name in group
                        }


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with file_access("read", path), naming(str(path)), zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise aq.FileFormatError(
            f"{path} is damaged, or is not an .npz file of the model's inputs: {error}"
        ) from None


def _groups(archive: zipfile.ZipFile, graph: GraphProto) -> list[dict[str, str]]:
    """Map input names to archive members for each prefix, such as "0/" in "0/ids" and "0/mask"."""
    inputs = [value.name for value in graph.input]
    defaults = {tensor.name for tensor in graph.initializer}
    required = [name for name in inputs if name not in defaults]
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for member in archive.namelist():
        key = member.removesuffix(".npy")
        prefix, _, name = ("", "", key) if key in inputs else key.partition("/")
        if name not in required:
            raise aq.CalibrationError(
                f"{key!r} is not an input of the model, whose inputs are {', '.join(required)}"
            )
        groups[prefix][name] = member
    for prefix, members in groups.items():
        if missing := [f"{prefix}/{n}" if prefix else n for n in required if n not in members]:
            raise aq.CalibrationError(f"the file lacks the model's input {', '.join(missing)}")
    return list(groups.values())


def _streams(
    archive: zipfile.ZipFile, members: dict[str, str], graph: GraphProto
) -> dict[str, _Stream]:
    streams = {}
    for value in graph.input:
        if member := members.get(value.name):
            with naming(member.removesuffix(".npy")), archive.open(member) as file:
                streams[value.name] = _stream(member, file, value)
    if len({stream.runs for stream in streams.values()}) > 1:
        counts = ", ".join(f"{name} has {stream.runs}" for name, stream in streams.items())
        raise aq.CalibrationError(f"the arrays differ in their numbers of samples: {counts}")
    return streams


def _runs(group: dict[str, _Stream]) -> int:
    return next(iter(group.values())).runs


def _header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype[np.generic]]:
    try:
        newer = npy.read_magic(file) > (1, 0)
        return (npy.read_array_header_2_0 if newer else npy.read_array_header_1_0)(file)
    except ValueError as error:
        raise aq.FileFormatError(f"the entry is not a NumPy array: {error}") from None


def _stream(member: str, file: IO[bytes], value: ValueInfoProto) -> _Stream:
    shape, fortran_order, dtype = _header(file)
    declared = value.type.tensor_type
    if declared.elem_type in (TensorProto.UNDEFINED, TensorProto.STRING):
        raise aq.CalibrationError("only inputs that are tensors of numbers can be calibrated")
    wanted = numpy_dtype(declared.elem_type)
    if dtype.kind not in ("f" if wanted.kind == "f" else "") + "iub":
        raise aq.CalibrationError(f"the array is {dtype}, and the model takes {wanted}")
    if fortran_order:
        raise aq.CalibrationError(
            "the array is in Fortran order; apply np.ascontiguousarray before saving it"
        )
    sizes = [d.dim_value if d.dim_value > 0 else None for d in declared.shape.dim]
    if not declared.HasField("shape"):
        sizes = [None] * len(shape)
    if len(shape) == len(sizes) + 1:
        runs, each = shape[0], shape[1:]
    elif shape and sizes and not shape[0] % (batch := sizes[0] or 1):
        runs, each = shape[0] // batch, (batch, *shape[1:])
    else:
        runs, each = 1, shape
    if len(each) != len(sizes) or any(s not in (None, n) for s, n in zip(sizes, each, strict=True)):
        takes = ", ".join(str(size or "any") for size in sizes)
        raise aq.CalibrationError(f"the array's shape is {shape}, and the model takes ({takes})")
    return _Stream(member, runs, each, wanted)


def _next(file: IO[bytes], dtype: np.dtype[np.generic], stream: _Stream) -> NDArray[Any]:
    size, name = math.prod(stream.shape) * dtype.itemsize, stream.member.removesuffix(".npy")
    if len(data := file.read(size)) < size:
        raise aq.FileFormatError(f"{name} is truncated")
    found = np.frombuffer(data, dtype).reshape(stream.shape)
    with np.errstate(over="ignore"):
        values = found.astype(stream.dtype)
    if not (
        np.isfinite(values) >= np.isfinite(found) if values.dtype.kind == "f" else values == found
    ).all():
        raise aq.CalibrationError(f"{name} has values that {stream.dtype} cannot hold")
    return values
