"""Writing anyquant's own layout, and plain safetensors."""

from contextlib import suppress
from pathlib import Path

from anyquant.common.arrays import Array
from anyquant.errors import OptionError, SchemeError
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage import layout
from anyquant.storage.descriptions import describe
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import SafetensorsFile, safetensors_layout
from anyquant.storage.saving import file_layout, stored_arrays
from anyquant.storage.spans import FileLayout
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.exporters.folder_layout import folder_layout
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.record import record_metadata
from anyquant_plugins.models.checkpoint.sources import model_folder
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime
from anyquant_plugins.models.policy.layers import Role

# The trellis has the least error. The integers serve other widths, and more bits.
_SIZE_CHOICES = (
    *(f"tcq{bits}" for bits in range(2, 7)),
    *(f"int{bits}-{blocks}" for bits in range(2, 9) for blocks in ("row-hrow", "g64")),
)


class NativeExporter(StreamingExporter):
    """Writes the ``anyquant`` format: safetensors files whose metadata describes the schemes."""

    flattens_convolutions = stores_transforms = stores_permutations = stores_codecs = True

    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        describe(scheme)
        if activations is not None:
            raise OptionError("the anyquant format stores only weights; drop the activations")

    def default_obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        return None

    def size_choices(self, role: Role, width: int) -> list[Scheme]:
        schemes = []
        for name in _SIZE_CHOICES:
            with suppress(SchemeError):  # Its plugin may be disabled.
                schemes.append(get_scheme(name))
        return schemes

    def review(self, plan: Plan) -> list[str]:
        layout.file_specs(plan.tensors)
        return []

    def earlier_files(self, path: Path) -> list[Path]:
        index = path / f"anyquant{model_folder.INDEX}"
        shards = [path / f"anyquant{model_folder.WEIGHTS}"]
        if index.is_file():
            shards = [path / name for name in sorted(set(model_folder.read_index(index).values()))]
        present = [shard for shard in shards if shard.is_file()]
        is_ours = all(layout.METADATA_KEY in SafetensorsFile(shard).metadata for shard in present)
        return [*present, index] if present and is_ours else []

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        if as_file:
            return {"": file_layout(plan.tensors, record_metadata(plan))}
        # Model libraries would load a "model" file, and initialize the quantized layers randomly.
        return folder_layout(plan, "anyquant", layout.array_specs, layout.file_metadata)

    def arrays(self, plan: Plan, info: TensorInfo, value: Array | QuantizedTensor) -> list[Array]:
        return stored_arrays(info, value)


class FloatExporter(NativeExporter):
    """Writes a plan without quantized tensors as ordinary safetensors files."""

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        if not as_file:
            return folder_layout(plan, "model", layout.array_specs)
        specs = {info.name: layout.array_specs(info) for info in plan.tensors}
        return {"": safetensors_layout(specs, {"format": "pt"})}


class _OwnRuntime(Runtime):
    """anyquant's packed layers, which the runtime of each model library installs."""

    format = "anyquant"

    def runs_fast(self, scheme: Scheme, role: Role, activations: Scheme | None) -> bool:
        return scheme.codec is None or hasattr(scheme.codec, "integer_level")


EXPORTER, RUNTIME = NativeExporter(), _OwnRuntime()
