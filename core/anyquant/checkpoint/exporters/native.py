"""Reading and writing anyquant's own layout, and plain safetensors."""

import math
from pathlib import Path
from typing import cast

from anyquant.checkpoint.exporters.exporter import Plan
from anyquant.checkpoint.exporters.folder_layout import folder_layout
from anyquant.checkpoint.exporters.streaming import StreamingExporter
from anyquant.checkpoint.sources import model_folder as files
from anyquant.checkpoint.sources.source import Checkpoint, Source
from anyquant.common.arrays import Array, namespace
from anyquant.errors import OptionError
from anyquant.scheme import Scheme
from anyquant.storage import layout
from anyquant.storage.descriptions import describe
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import SafetensorsFile, safetensors_layout
from anyquant.storage.saving import file_layout, stored_arrays
from anyquant.storage.spans import FileLayout
from anyquant.tensor import QuantizedTensor


def read_native(source: Source) -> Checkpoint | None:
    if (source.config or {}).get("quantization_config"):
        return None
    arrays = source.arrays
    tensors = {info.name: info for shard in source.shards for info in layout.tensors_in(shard)}

    def read(name: str) -> Array | QuantizedTensor:
        return layout.tensor_from(tensors[name], lambda array: arrays[array].read(array))

    def read_rows(name: str, rows: range) -> Array | QuantizedTensor:
        if tensors[name].scheme is None:
            return arrays[name].read(name, rows)
        return _rows_of(tensors[name], rows, arrays)

    format = "anyquant" if any(info.scheme for info in tensors.values()) else "safetensors"
    size = sum(shard.size for shard in source.shards)
    return Checkpoint(source, format, tensors, read, size, read_rows=read_rows)


def _rows_of(info: TensorInfo, rows: range, arrays: dict[str, SafetensorsFile]) -> QuantizedTensor:
    """Each array of the rows follows those of the rows before, unless it serves them all."""
    whole, before, own = (
        layout.array_specs(each)
        for each in (info, info.first_rows(rows.start), info.first_rows(len(rows)))
    )

    def read(name: str) -> Array:
        stored = TensorInfo(name, whole[name].shape, whole[name].dtype)
        if math.prod(own[name].shape) == stored.size:
            values = arrays[name].read(name)
        else:
            start, count = (
                stored.rows * each[name].nbytes // stored.nbytes for each in (before, own)
            )
            values = arrays[name].read(name, range(start, start + count))
        return namespace(values).reshape(values, own[name].shape)

    return cast(QuantizedTensor, layout.tensor_from(info.first_rows(len(rows)), read))


class NativeExporter(StreamingExporter):
    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        describe(scheme)
        if activations is not None:
            raise OptionError("the anyquant format stores only weights; drop the activations")

    def review(self, plan: Plan) -> list[str]:
        if plan.kv_cache is not None:
            raise OptionError("the anyquant format stores only weights; drop the KV cache")
        layout.file_specs(plan.tensors)
        return []

    def earlier_files(self, path: Path) -> list[Path]:
        found, index = [path / f"anyquant{files.WEIGHTS}"], path / f"anyquant{files.INDEX}"
        if index.is_file():
            found = [path / name for name in sorted(set(files.read_index(index).values()))]
        present = [each for each in found if each.is_file()]
        is_ours = all(layout.METADATA_KEY in SafetensorsFile(each).metadata for each in present)
        return [*present, index] if present and is_ours else []

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        if as_file:
            return {"": file_layout(plan.tensors)}
        # Not "model": transformers would open that, and fill the layers it misses at random.
        return folder_layout(plan, "anyquant", layout.array_specs, layout.file_metadata)

    def arrays(self, plan: Plan, info: TensorInfo, value: Array | QuantizedTensor) -> list[Array]:
        return stored_arrays(info, value)


class FloatExporter(NativeExporter):
    """A plan without schemes, as transformers saves a model."""

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        if not as_file:
            return folder_layout(plan, "model", layout.array_specs)
        specs = {info.name: layout.array_specs(info) for info in plan.tensors}
        return {"": safetensors_layout(specs, {"format": "pt"})}


EXPORTER = NativeExporter()
