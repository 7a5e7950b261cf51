"""Reading and writing anyquant's own layout, and plain safetensors."""

from pathlib import Path

from anyquant.arrays import Array
from anyquant.checkpoint.exporter import Exporter, Plan, Tensors
from anyquant.checkpoint.source import Checkpoint, Source
from anyquant.checkpoint.writing import start_folder, write_shards
from anyquant.errors import OptionError
from anyquant.scheme import Scheme
from anyquant.storage import layout
from anyquant.storage.descriptions import describe
from anyquant.storage.safetensors import write_safetensors
from anyquant.tensor import QuantizedTensor


def read_native(source: Source) -> Checkpoint | None:
    if (source.config or {}).get("quantization_config"):
        return None
    arrays = source.arrays
    tensors = {info.name: info for shard in source.shards for info in layout.tensors_in(shard)}

    def read(name: str) -> Array | QuantizedTensor:
        return layout.tensor_from(tensors[name], lambda array: arrays[array].read(array))

    format = "anyquant" if any(info.scheme for info in tensors.values()) else "safetensors"
    return Checkpoint(source, format, tensors, read, sum(shard.size for shard in source.shards))


class NativeExporter(Exporter):
    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        describe(scheme)
        if activations is not None:
            raise OptionError("the anyquant format stores only weights; drop the activations")

    def review(self, plan: Plan) -> list[str]:
        if plan.kv_cache is not None:
            raise OptionError("the anyquant format stores only weights; drop the KV cache")
        layout.file_specs(plan.tensors)
        return []

    def write(self, plan: Plan, tensors: Tensors, path: Path, as_file: bool) -> None:
        groups = (layout.arrays_of(name, value) for name, value in tensors)
        if as_file:
            specs, metadata = layout.file_specs(plan.tensors), layout.file_metadata(plan.tensors)
            write_safetensors(path, specs, (item for group in groups for item in group), metadata)
            return
        start_folder(path, plan.checkpoint)
        # Not "model": transformers would open that, and fill the layers it misses at random.
        write_shards(
            path, "anyquant", plan.tensors, layout.array_specs, groups, layout.file_metadata
        )


EXPORTER = NativeExporter()
