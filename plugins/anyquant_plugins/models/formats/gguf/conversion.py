"""How a model's tensors become GGUF's, and how a GGUF file's become the model's again."""

import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.common.arrays import Shape
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.decoding import floats_of
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.reader import FORMAT
from anyquant_plugins.models.formats.gguf.rope import computed_tensors
from anyquant_plugins.models.formats.gguf.tensor_names import HEAD, Names
from anyquant_plugins.models.formats.rearranging import Arrangement, Place
from anyquant_plugins.models.policy.layers import INPUTS_FIRST

Result = TypeVar("Result")


def once_per_checkpoint(function: Callable[[Checkpoint], Result]) -> Callable[[Checkpoint], Result]:
    """Keep a slow function's result for as long as the checkpoint lives."""
    results: dict[int, Result] = {}

    @wraps(function)
    def kept(checkpoint: Checkpoint) -> Result:
        if (key := id(checkpoint)) not in results:
            results[key] = function(checkpoint)
            weakref.finalize(checkpoint, results.pop, key, None)
        return results[key]

    return kept


@once_per_checkpoint
def names_of(source: Checkpoint) -> Names:
    return Names(model_of(source), list(source.tensors), source.source.name)


def turned(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])


def places_of(source: Checkpoint, info: TensorInfo, is_flipped: bool = False) -> list[Place]:
    """Return a tensor's places in a GGUF file. Raise if it does not match the config.

    If it ``is_flipped``, it is (inputs, outputs), which GGUF transposes.
    """
    if source.format == FORMAT:
        return [Place(info.name, info.shape)]
    if (entry := names_of(source).entries.get(info.name)) is None:
        raise aq.CheckpointError(
            f"{source.source.name} has the tensor {info.name}, for which llama.cpp's "
            f"{model_of(source).architecture} with this config has no place"
        )
    shape = turned(info.shape) if is_flipped else info.shape
    if entry.shape not in (shape, None):
        raise aq.CheckpointError(
            f"{source.source.name}: {info.name} has shape {shape}, but its config calls for "
            f"{entry.shape}"
        )
    return entry.places(shape, is_flipped)


def place_of(source: Checkpoint, info: TensorInfo, name: str, expert: None, flips: bool) -> Place:
    """Return the place of a tensor that has only one, under this name and apart from any stack."""
    first, *others = places_of(source, info, flips)
    if others or first.columns:
        raise aq.CheckpointError(f"{info.name} cannot be written in one place")
    return first._replace(name=name, expert=expert)


class Naming(Arrangement):
    """The places in a GGUF file of some of a source's tensors. A GGUF source keeps its own."""

    def __init__(
        self, source: Checkpoint, tensors: Iterable[TensorInfo], flipped: Collection[str] = ()
    ) -> None:
        super().__init__({info: places_of(source, info, info.name in flipped) for info in tensors})
        self.shapes = {name: info.shape for name, info in self.stored.items()}


class Conversion:
    """Converts whole tensors of a Hugging Face model, for comparing it with a GGUF file."""

    def __init__(self, source: Checkpoint, stored: Iterable[str]) -> None:
        self._source = source
        flipped = {name for name, role in source.roles.items() if role in INPUTS_FIRST}
        left_out = names_of(source).left_out
        infos = [info for name, info in source.tensors.items() if name not in left_out]
        self.naming = Naming(source, infos, flipped)
        # A tied head is not stored in the file.
        if (head := self.naming.members.get(HEAD)) and HEAD not in stored:
            self.naming = Naming(source, (info for info in infos if info not in head), flipped)

    def as_gguf(self) -> Checkpoint:
        """Return the source as a float32 GGUF file would hold it."""
        source, naming = self._source, self.naming
        computed = computed_tensors(model_of(source))
        last: dict[str, NDArray[Any]] = {}

        def read(name: str) -> NDArray[Any]:
            if name in computed:
                return computed[name]
            parts = []
            for own in (info.name for info in naming.members[name]):
                at = [place.name for place in naming.places[own]].index(name)
                parts.append(naming.split(own, floats_of(source.read(own)))[at].ravel())
            spare = naming.stored[name].size - sum(map(len, parts))
            return np.concatenate([*parts, np.zeros(spare, "f4")]).reshape(naming.shapes[name])

        def read_rows(name: str, rows: range) -> Any:
            own = naming.members[name][0]
            place = naming.places[own.name][0]
            is_same = len(own.shape) > 1 and place[1:-1] == Place(name, own.shape)[1:-1]
            if source.read_rows and is_same and not own.scheme:
                held = range(min(rows.start, own.rows - 1), min(rows.stop, own.rows))
                values = floats_of(source.read_rows(own.name, held))[rows.start - held.start :]
                return np.pad(values, ((0, len(rows) - len(values)), (0, 0)))
            if name not in last:
                last.clear()
                last[name] = read(name).reshape(-1, *naming.shapes[name][1:][-1:])
            return last[name][rows.start : rows.stop]

        shapes = naming.shapes | {name: array.shape for name, array in computed.items()}
        tensors = {name: TensorInfo(name, shape, "float32") for name, shape in shapes.items()}
        return Checkpoint(source.source, FORMAT, tensors, read, source.nbytes, read_rows=read_rows)

    def as_source(self, output: Checkpoint) -> Checkpoint:
        """Return a GGUF file's tensors under the source's names, in its shapes and row order."""
        source = self._source
        try:
            restored = self.naming.restored(output)
        except aq.CheckpointError as error:
            raise aq.CheckpointError(
                f"{output.source.name} was not made from {source.source.name}: {error}"
            ) from None
        named = replace(source.source, name=output.source.name)
        return replace(restored, source=named, format=source.format, model_config=source.config)
