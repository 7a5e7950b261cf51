"""How a model's tensors become GGUF's, and how a GGUF file's become the model's again."""

import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.decoding import floats_of
from anyquant_plugins.models.checkpoint.sources.pieces import Rows, read_piece
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.hyperparameters import settings_of
from anyquant_plugins.models.formats.gguf.reader import FORMAT
from anyquant_plugins.models.formats.gguf.rope import computed_tensors
from anyquant_plugins.models.formats.gguf.tensor_names import HEAD, Names
from anyquant_plugins.models.formats.rearranging import (
    Arrangement,
    Place,
    flipped_shape,
    split_among,
)
from anyquant_plugins.models.policy.layers import INPUTS_FIRST, Role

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
    settings_of(model := model_of(source))  # A refused setting explains more than its tensors.
    return Names(model, list(source.tensors), source.source.name)


def is_inputs_first(source: Checkpoint, name: str, role: Role) -> bool:
    """Return whether a tensor is (inputs, outputs). Fused experts may be stored either way."""
    entry = names_of(source).entries.get(name)
    if entry is None or not entry.is_fused:
        return role in INPUTS_FIRST
    return entry.shape != (shape := source.tensors[name].shape) and len(shape) == 3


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
    shape = flipped_shape(info.shape) if is_flipped else info.shape
    if entry.shape not in (shape, None):
        raise aq.CheckpointError(
            f"{source.source.name}: {info.name} has shape {shape}, but its config calls for "
            f"{entry.shape}"
        )
    return entry.places(shape, is_flipped)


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
        flipped = {
            name for name, role in source.roles.items() if is_inputs_first(source, name, role)
        }
        left_out = names_of(source).left_out
        infos = [info for name, info in source.tensors.items() if name not in left_out]
        self.naming = Naming(source, infos, flipped)
        # A tied head is not stored in the file.
        if (head := self.naming.members.get(HEAD)) and HEAD not in stored:
            self.naming = Naming(source, (info for info in infos if info not in head), flipped)
        # The record has the error of a whole tensor, so what is split or padded is compared whole.
        self._whole = Arrangement(
            {
                source.tensors[name]: own
                for name, own in self.naming.places.items()
                if (own[1:] and own[0].picks) or own[0].spare_rows
            }
        )

    def as_gguf(self) -> Checkpoint:
        """Return the source as a float32 GGUF file would hold it, once that is ``rejoined``."""
        source, naming = self._source, self.naming
        computed = computed_tensors(model_of(source))
        last: dict[str, NDArray[Any]] = {}

        def read(name: str) -> NDArray[Any]:
            if name in computed:
                return computed[name]
            parts = [
                split_among(info, naming.places[info.name], floats_of(source.read(info.name)))[0]
                for info in naming.members[name]
            ]
            return np.stack(parts).reshape(naming.shapes[name])

        def read_rows(name: str, rows: range) -> Any:
            own = naming.members[name][0]
            is_same = naming.places[own.name] == [Place(name, own.shape)]
            if source.read_rows and is_same and not own.scheme:
                return floats_of(source.read_rows(own.name, rows))
            if name not in last:
                last.clear()
                last[name] = read(name).reshape(-1, *naming.shapes[name][1:][-1:])
            return last[name][rows.start : rows.stop]

        tensors = {name: replace(info, dtype="float32") for name, info in naming.stored.items()}
        tensors |= {name: TensorInfo(name, x.shape, "float32") for name, x in computed.items()}
        held = Checkpoint(source.source, FORMAT, tensors, read, source.nbytes, read_rows=read_rows)
        return self._with_whole(held, source)

    def rejoined(self, output: Checkpoint) -> Checkpoint:
        """Return a GGUF file with what was split or padded as the source has it, if it fits."""
        with suppress(aq.CheckpointError):
            return replace(self._with_whole(output, self._whole.restored(output)), original=output)
        return output

    def _with_whole(self, stored: Checkpoint, model: Checkpoint) -> Checkpoint:
        whole, parts = self._whole.places, self._whole.stored
        tensors = {name: info for name, info in stored.tensors.items() if name not in parts}

        def read(name: str, rows: Rows = None) -> Any:
            return read_piece(model if name in whole else stored, name, rows)

        return replace(
            stored,
            tensors=tensors | {name: model.tensors[name] for name in whole},
            read=read,
            read_rows=model.read_rows and read,
            row_multiples=model.row_multiples,
        )

    def as_source(self, output: Checkpoint) -> Checkpoint:
        """Return a GGUF file's tensors under the source's names, in its shapes and row order."""
        source = self._source
        try:
            restored = self.naming.restored(output.original or output)
        except aq.CheckpointError as error:
            raise aq.CheckpointError(
                f"{output.source.name} was not made from {source.source.name}: {error}"
            ) from None
        named = replace(source.source, name=output.source.name)
        return replace(restored, source=named, format=source.format, model_config=source.config)
