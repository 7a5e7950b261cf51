"""How a model's tensors become GGUF's, and how a GGUF file's become the model's again."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.ops.transposition import transpose, transposed_with_parts
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.reader import FORMAT
from anyquant_plugins.models.formats.gguf.rope import computed_tensors
from anyquant_plugins.models.formats.gguf.tensor_names import (
    Placed,
    is_rotated,
    places_of,
    why_left_out,
)
from anyquant_plugins.models.policy.layers import Role


class Naming:
    """The GGUF name of each of a source's tensors. A GGUF source keeps its own.

    Attributes:
        places: each tensor's place, by its name in the source.
        members: the source's tensors that make up each GGUF tensor, in order.
        shapes: the shape of each GGUF tensor.
    """

    def __init__(self, source: Checkpoint, tensors: Iterable[TensorInfo]) -> None:
        infos = {info.name: info for info in tensors}
        self.places = {name: Placed(name) for name in infos}
        if source.format != FORMAT:
            self.places = places_of(infos.values(), model_of(source), source.source.name)
        self.members: dict[str, list[TensorInfo]] = {self.places[name].name: [] for name in infos}
        self.shapes: dict[str, Shape] = dict.fromkeys(self.members, ())
        for name, (theirs, expert) in self.places.items():
            self.members[theirs].append(infos[name])
            stack = () if expert is None else (len(self.members[theirs]),)
            self.shapes[theirs] = (*stack, *infos[name].shape)


def head_size_to_reorder(source: Checkpoint, name: str) -> int:
    """Return the head size if the tensor's rows are reordered for RoPE, or else 1."""
    if source.format == FORMAT or not is_rotated(name):
        return 1
    model = model_of(source)
    return model.head_size if model.family.interleaves else 1


def interleaved(rows: NDArray[Any], count: int, head_size: int) -> NDArray[Any]:
    """Interleave the halves of each head, as llama.cpp's RoPE needs. Blocks stay whole."""
    return rows.reshape(count // head_size, 2, head_size // 2, -1).swapaxes(1, 2)


def gain_shift(source: Checkpoint, name: str) -> int:
    """Return 1 for a norm that multiplies by ``1 + weight``, as GGUF stores that sum."""
    is_norm = source.format != FORMAT and name.endswith("norm.weight")
    return int(is_norm and model_of(source).family.is_gemma)


class Conversion:
    """Converts whole tensors of a Hugging Face model, for comparing it with a GGUF file."""

    def __init__(self, source: Checkpoint, stored: Iterable[str]) -> None:
        self._source = source
        self._flipped = {name for name, role in source.roles.items() if role is Role.CONV1D}
        infos = [
            TensorInfo(name, info.shape[:: -1 if name in self._flipped else 1], "float32")
            for name, info in source.tensors.items()
            if not why_left_out(name)
        ]
        naming = Naming(source, infos)
        # A tied head is not stored in the file.
        if "output.weight" in naming.members and "output.weight" not in stored:
            naming = Naming(source, (x for x in infos if x not in naming.members["output.weight"]))
        self.naming = naming

    def _row_order(self, name: str) -> NDArray[np.intp] | None:
        """Return the source's row that each stored row is, or None if they keep their order."""
        if (head_size := head_size_to_reorder(self._source, name)) == 1:
            return None
        count = self._source.tensors[name].shape[0]
        return interleaved(np.arange(count), count, head_size).ravel()

    def _converted(self, name: str) -> NDArray[np.float32]:
        values = floats_of(self._source.read(name))
        values = np.ascontiguousarray(values.T) if name in self._flipped else values
        values = values if (order := self._row_order(name)) is None else values[order]
        return values + 1 if gain_shift(self._source, name) else values

    def as_gguf(self) -> Checkpoint:
        """Return the source as a float32 GGUF file would hold it."""
        source, naming = self._source, self.naming
        computed = computed_tensors(model_of(source))
        last: dict[str, NDArray[Any]] = {}

        def read(name: str) -> NDArray[Any]:
            if name in computed:
                return computed[name]
            parts = [self._converted(info.name) for info in naming.members[name]]
            return np.stack(parts).reshape(naming.shapes[name])

        def read_rows(name: str, rows: range) -> NDArray[Any]:
            own = naming.members[name][0].name
            is_same = len(naming.shapes[name]) == 2 and own not in self._flipped
            is_same = is_same and self._row_order(own) is None and not source.tensors[own].scheme
            if source.read_rows and is_same:
                return floats_of(source.read_rows(own, rows))
            if name not in last:
                last.clear()
                last[name] = read(name).reshape(-1, *naming.shapes[name][1:][-1:])
            return last[name][rows.start : rows.stop]

        shapes = naming.shapes | {name: array.shape for name, array in computed.items()}
        tensors = {name: TensorInfo(name, shape, "float32") for name, shape in shapes.items()}
        return Checkpoint(source.source, FORMAT, tensors, read, source.nbytes, read_rows=read_rows)

    def as_source(self, output: Checkpoint) -> Checkpoint:
        """Return a GGUF file's tensors under the source's names, in its shapes and row order."""
        source, places = self._source, self.naming.places
        for name, shape in self.naming.shapes.items():
            if name not in output.tensors or output.tensors[name].shape != shape:
                raise aq.CheckpointError(
                    f"{output.source.name} was not made from {source.source.name}: it has no "
                    f"{name} of shape {shape}"
                )

        def described(name: str) -> TensorInfo:
            stored = output.tensors[places[name].name]
            scheme = stored.scheme
            if scheme is not None and name in self._flipped:
                scheme = transposed_with_parts(scheme)
            return TensorInfo(name, source.tensors[name].shape, stored.dtype, scheme)

        def read(name: str) -> Any:
            (theirs, expert), rows = places[name], source.tensors[name].shape[0]
            if expert is None or output.read_rows is None:
                values = output.read(theirs) if expert is None else output.read(theirs)[expert]
            else:
                values = output.read_rows(theirs, range(expert * rows, (expert + 1) * rows))
            if (order := self._row_order(name)) is not None:
                values = values[np.argsort(order)]
            if name in self._flipped:
                return transpose(values)
            return floats_of(values) - 1 if gain_shift(source, name) else values

        tensors = {name: described(name) for name in source.tensors if name in places}
        named = replace(source.source, name=output.source.name)
        return Checkpoint(named, source.format, tensors, read, output.nbytes)


def floats_of(value: Any) -> NDArray[np.float32]:
    is_quantized = isinstance(value, aq.QuantizedTensor)
    return np.asarray(value.dequantize("float32") if is_quantized else value, np.float32)
