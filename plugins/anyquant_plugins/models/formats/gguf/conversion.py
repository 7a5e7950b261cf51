"""How a model's tensors become GGUF's, and how a GGUF file's become the model's again."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.sources.decoding import floats_of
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
from anyquant_plugins.models.formats.rearranging import PLUS_ONE, Arrangement, Picks, Place
from anyquant_plugins.models.policy.layers import Role


class Naming(Arrangement):
    """The place in a GGUF file of each of a source's tensors. A GGUF source keeps its own.

    The tensors that are named in ``flipped`` are (inputs, outputs), which GGUF transposes.
    """

    def __init__(
        self, source: Checkpoint, tensors: Iterable[TensorInfo], flipped: Collection[str] = ()
    ) -> None:
        infos = {
            info: replace(info, shape=info.shape[::-1]) if info.name in flipped else info
            for info in tensors
        }
        names = {info.name: Placed(info.name) for info in infos}
        if source.format != FORMAT:
            names = places_of(infos.values(), model_of(source), source.source.name)
        super().__init__(
            {
                info: [place_of(source, own, *names[info.name], info.name in flipped)]
                for info, own in infos.items()
            }
        )
        self.shapes = {name: info.shape for name, info in self.stored.items()}


def place_of(
    source: Checkpoint, info: TensorInfo, name: str, expert: int | None, is_flipped: bool
) -> Place:
    """Return a tensor's place, given its name there and its shape as (outputs, inputs)."""
    picks = None
    if source.format != FORMAT and is_rotated(info.name) and model_of(source).family.interleaves:
        # llama.cpp's RoPE pairs neighbours, so the halves of each head are interleaved.
        size = model_of(source).head_size
        order = np.arange(size).reshape(2, -1).T.ravel().tolist()
        picks = Picks(size, order, of_values=len(info.shape) == 1)
    elif source.format != FORMAT and ".query_key_value." in info.name:
        # GPT-NeoX has each head's query, key and value together.
        rows = np.arange(info.shape[0]).reshape(-1, 3, model_of(source).head_size).swapaxes(0, 1)
        picks = Picks(info.shape[0], rows.ravel().tolist(), of_values=len(info.shape) == 1)
    change = PLUS_ONE if gain_shift(source, info.name) else None
    return Place(name, info.shape, expert, is_flipped, picks, change)


def gain_shift(source: Checkpoint, name: str) -> int:
    """Return 1 for a norm that multiplies by ``1 + weight``, as GGUF stores that sum."""
    is_norm = source.format != FORMAT and name.endswith("norm.weight")
    return int(is_norm and model_of(source).family.is_gemma)


class Conversion:
    """Converts whole tensors of a Hugging Face model, for comparing it with a GGUF file."""

    def __init__(self, source: Checkpoint, stored: Iterable[str]) -> None:
        self._source = source
        flipped = {name for name, role in source.roles.items() if role is Role.CONV1D}
        infos = [info for name, info in source.tensors.items() if not why_left_out(name)]
        self.naming = Naming(source, infos, flipped)
        # A tied head is not stored in the file.
        if (head := self.naming.members.get("output.weight")) and "output.weight" not in stored:
            self.naming = Naming(source, (info for info in infos if info not in head), flipped)

    def as_gguf(self) -> Checkpoint:
        """Return the source as a float32 GGUF file would hold it."""
        source, naming = self._source, self.naming
        computed = computed_tensors(model_of(source))
        last: dict[str, NDArray[Any]] = {}

        def read(name: str) -> NDArray[Any]:
            if name in computed:
                return computed[name]
            members = (info.name for info in naming.members[name])
            parts = [naming.split(own, floats_of(source.read(own)))[0] for own in members]
            return np.stack(parts).reshape(naming.shapes[name])

        def read_rows(name: str, rows: range) -> Any:
            own = naming.members[name][0]
            is_same = len(naming.shapes[name]) == 2 and naming.row_multiple(own.name) == 1
            if source.read_rows and is_same and not own.scheme:
                return floats_of(source.read_rows(own.name, rows))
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
