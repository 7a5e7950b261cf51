"""Adds a vision tower's file to the GGUF file of its language model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anyquant import AnyquantError, CheckpointError, FileFormatError, QuantizedTensor, use_backend
from anyquant.common.arrays import Array
from anyquant.dispatch.lookup import place
from anyquant.storage.layout import TensorInfo
from anyquant.storage.spans import FileLayout
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.gguf.vision import mmproj
from anyquant_plugins.models.formats.gguf.vision.places import names_in_tower, places_of
from anyquant_plugins.models.formats.gguf.writer import GgufExporter
from anyquant_plugins.models.formats.rearranging import fewest_rows
from anyquant_plugins.models.policy.layers import Role

_KEPT = "the vision tower, which the mmproj file holds as floats"
_WRITTEN = (
    "The vision tower is in a second file, whose name starts with mmproj-; give it to llama.cpp as "
    "--mmproj."
)


class VisionGgufExporter(GgufExporter):
    """The tower's tensors are in the plan, but the language model's exporter never sees them."""

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        return _KEPT if _is_in_tower(plan, info) else super().obstacle(info, role, plan)

    def amend(self, plan: Plan) -> Plan:
        amended = super().amend(plan)  # This leaves the tower out, and says so.
        if not (tensors := _tower_tensors(plan)):
            return amended
        try:
            mmproj.lay_out(plan.checkpoint, tensors)
        except (CheckpointError, FileFormatError) as error:
            notice = f"The vision tower is left out, since {error}."
            return replace(amended, notices=[*amended.notices, notice])
        return replace(
            amended,
            tensors=amended.tensors + tensors,
            kept=amended.kept | {info.name: _KEPT for info in tensors},
            notices=[*amended.notices, _WRITTEN],
        )

    def read_importances(self, plan: Plan) -> Mapping[str, Array]:
        return super().read_importances(_without_tower(plan))

    def review(self, plan: Plan) -> list[str]:
        return super().review(_without_tower(plan))

    def earlier_files(self, path: Path) -> list[Path]:
        ours = super().earlier_files(path)
        with suppress(AnyquantError):  # A damaged file is not known to be ours.
            ours += mmproj.written_beside(path) if ours else ()
        return ours

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        layouts = super().lay_out(_without_tower(plan), as_file)
        if tensors := _tower_tensors(plan):
            layouts[mmproj.NAME] = mmproj.lay_out(plan.checkpoint, tensors)
        return layouts

    def row_multiple(self, plan: Plan, info: TensorInfo) -> int:
        if not _is_in_tower(plan, info):
            return super().row_multiple(plan, info)
        return fewest_rows(info, places_of(plan.checkpoint, info))

    def arrays(
        self, plan: Plan, info: TensorInfo, value: Array | QuantizedTensor
    ) -> Sequence[Array]:
        if isinstance(value, QuantizedTensor) or not _is_in_tower(plan, info):
            return super().arrays(plan, info, value)
        with use_backend("numpy"):
            return mmproj.arrays_of(plan.checkpoint, info, place(value))


def _is_in_tower(plan: Plan, info: TensorInfo) -> bool:
    return info.name in names_in_tower(plan.checkpoint)


def _tower_tensors(plan: Plan) -> list[TensorInfo]:
    return [info for info in plan.tensors if _is_in_tower(plan, info)]


def _without_tower(plan: Plan) -> Plan:
    return replace(plan, tensors=[info for info in plan.tensors if not _is_in_tower(plan, info)])
