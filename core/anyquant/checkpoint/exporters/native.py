"""Writing anyquant's own layout, and plain safetensors."""

from pathlib import Path

from anyquant.checkpoint.exporters.folder_layout import folder_layout
from anyquant.checkpoint.exporters.streaming import StreamingExporter
from anyquant.checkpoint.plan.plan import Plan
from anyquant.checkpoint.sources import model_folder
from anyquant.common.arrays import Array
from anyquant.errors import OptionError
from anyquant.scheme import Scheme
from anyquant.storage import layout
from anyquant.storage.descriptions import describe
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import SafetensorsFile, safetensors_layout
from anyquant.storage.saving import file_layout, stored_arrays
from anyquant.storage.spans import FileLayout
from anyquant.tensor import QuantizedTensor


class NativeExporter(StreamingExporter):
    """Writes the ``anyquant`` format: safetensors files whose metadata describes the schemes."""

    flattens_convolutions = stores_transforms = stores_codecs = True

    def check(self, scheme: Scheme, activations: Scheme | None, output: Path) -> None:
        describe(scheme)
        if activations is not None:
            raise OptionError("the anyquant format stores only weights; drop the activations")

    def review(self, plan: Plan) -> list[str]:
        layout.file_specs(plan.tensors)
        return []

    def earlier_files(self, path: Path) -> list[Path]:
        found, index = (
            [path / f"anyquant{model_folder.WEIGHTS}"],
            path / f"anyquant{model_folder.INDEX}",
        )
        if index.is_file():
            found = [path / name for name in sorted(set(model_folder.read_index(index).values()))]
        present = [each for each in found if each.is_file()]
        is_ours = all(layout.METADATA_KEY in SafetensorsFile(each).metadata for each in present)
        return [*present, index] if present and is_ours else []

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        if as_file:
            return {"": file_layout(plan.tensors)}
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


EXPORTER = NativeExporter()
