"""Writes a GPTQ or an AWQ model folder."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.errors import some_of
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec
from anyquant.storage.spans import FileLayout
from anyquant_plugins.models.checkpoint.exporters.folder_layout import folder_layout, json_file
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.gptq.layout import (
    AWQ,
    VERSION_1,
    VERSION_2,
    gptq_layout,
)
from anyquant_plugins.models.formats.packed.fields import (
    Layout,
    arrays_of,
    float_scale_dtype,
    specs_of,
)
from anyquant_plugins.models.formats.packed.folders import check_has_config, check_is_folder
from anyquant_plugins.models.policy.layers import Role, module_name

_IN_BLOCK = re.compile(r"(?:.*?\.)??\d+\.(.+)\.weight")
_WORD = 32


class _IntegerExporter(StreamingExporter):
    """What the two formats share: one integer scheme, for the linear layers of each block."""

    whole_groups = shares_tied_weights = True
    loads_as_floats = False
    name: str
    widths: Sequence[int]

    @abstractmethod
    def layout(self, scheme: aq.Scheme) -> Layout: ...

    @abstractmethod
    def config(self, plan: Plan, scheme: aq.Scheme) -> dict[str, Any]: ...

    def check(self, scheme: aq.Scheme, activations: aq.Scheme | None, output: Path) -> None:
        element, (height, size) = scheme.element, scheme.block_shape((1, 1))
        is_plain = float_scale_dtype(scheme) is not None and not scheme.preset
        is_plain = is_plain and not scheme.has_offset and scheme.zero_point is None
        is_held = isinstance(element, aq.Int) and element.bits in self.widths
        if not (is_plain and is_held and height == 1 and (size or 16) % 16 == 0):
            raise aq.SchemeError(
                f"{self.name} holds integers of {', '.join(map(str, self.widths))} bits, by row or "
                f"in groups of a multiple of 16, not {scheme}"
            )
        if activations is not None:
            raise aq.OptionError(f"{self.name} stores only weights; drop the activations")
        check_is_folder(self.name, output)

    def stored_scheme(self, scheme: aq.Scheme) -> aq.Scheme:
        return aq.get_scheme(scheme, scale_dtype="fp16")  # Some kernels take no other scales.

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        if role is not Role.LINEAR or not _IN_BLOCK.fullmatch(info.name):
            kind = "linear layer outside the blocks" if role is Role.LINEAR else role
            return f"{kind}, which the loaders of {self.name} need as floats"
        if info.shape[0] % _WORD or info.shape[1] % _WORD:
            return f"{self.name} needs a shape of multiples of {_WORD}"
        return None

    def review(self, plan: Plan) -> list[str]:
        check_has_config(self.name, plan.checkpoint)
        if len(schemes := {info.scheme.plain for info in plan.quantized if info.scheme}) > 1:
            raise aq.CheckpointError(
                f"transformers loads {self.name} in one scheme, and these layers have "
                f"{some_of(sorted(map(str, schemes)), 3)}; give one --scheme"
            )
        return [problem + "."] if (problem := self.loading_problem(plan)) else []

    def loading_problem(self, plan: Plan) -> str | None:
        if not any(".experts." in info.name for info in plan.quantized):
            return None
        return f"transformers fuses experts, so it may not load them from {self.name}"

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        def specs_for(info: TensorInfo) -> dict[str, ArraySpec]:
            if info.scheme is None:
                return {info.name: ArraySpec(info.dtype, info.shape)}
            return specs_of(module_name(info.name), info, self.layout(info.scheme))

        return folder_layout(plan, "model", specs_for, quantization_config=self._settings(plan))

    def _settings(self, plan: Plan) -> dict[str, Any]:
        scheme = next((info.scheme for info in plan.quantized if info.scheme), plan.scheme)
        sizes = {"bits": scheme.element.bits, "group_size": scheme.block_shape((1, 1))[1] or -1}
        return {"quant_method": self.name, **sizes, **self.config(plan, scheme)}

    def arrays(self, plan: Plan, info: TensorInfo, value: Array) -> Sequence[Array]:
        return [value] if info.scheme is None else arrays_of(value, info, self.layout(info.scheme))


class _GptqExporter(_IntegerExporter):
    name, widths = "gptq", (2, 3, 4, 8)
    stores_permutations = True

    def size_choices(self, role: Role, width: int) -> list[aq.Scheme]:
        names = (f"int{bits}-g{size}" for bits in self.widths for size in (128, 64, 32))
        return list(map(aq.get_scheme, names)) if role is Role.LINEAR else []

    def sharing_a_scheme(self, tensors: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
        return [list(tensors)]

    def layout(self, scheme: aq.Scheme) -> Layout:
        return gptq_layout(scheme.element.bits, _version(scheme))

    def config(self, plan: Plan, scheme: aq.Scheme) -> dict[str, Any]:
        floats = [name for name in plan.kept if plan.roles.get(name) is not Role.NORM]
        float_ends = {match[1] for name in floats if (match := _IN_BLOCK.fullmatch(name))}
        ends = {info.name: _IN_BLOCK.sub(r"\1", info.name) for info in plan.quantized}
        # Loaders match the ends of names, so a layer that is float in some blocks is named in full.
        modules = (module_name(name) if end in float_ends else end for name, end in ends.items())
        return {
            "sym": not scheme.asymmetric,
            "desc_act": any(info.scheme and info.scheme.transform for info in plan.quantized),
            "checkpoint_format": _version(scheme),
            "modules_in_block_to_quantize": [list(dict.fromkeys(modules))],
        }

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        files = super().lay_out(plan, as_file)
        return files | {"quantize_config.json": json_file(self._settings(plan))}


def _version(scheme: aq.Scheme) -> str:
    """Every runtime reads the first version, but it cannot store a zero point of 0."""
    return VERSION_2 if scheme.asymmetric else VERSION_1


class _AwqExporter(_IntegerExporter):
    name, widths = "awq", (4,)
    default_scheme = "uint4-g32"

    def stored_scheme(self, scheme: aq.Scheme) -> aq.Scheme:
        unsigned = aq.Int(scheme.element.bits, signed=False)  # Zero points are always stored.
        return replace(super().stored_scheme(scheme), element=unsigned)

    def layout(self, scheme: aq.Scheme) -> Layout:
        return AWQ

    def config(self, plan: Plan, scheme: aq.Scheme) -> dict[str, Any]:
        tensors = plan.checkpoint.tensors
        floats = [n for n in plan.kept if n.endswith(".weight") and len(tensors[n].shape) == 2]
        modules = list(dict.fromkeys(["lm_head", *map(module_name, floats)]))
        return {"version": "gemm", "zero_point": True, "modules_to_not_convert": modules}


GPTQ_EXPORTER, AWQ_EXPORTER = _GptqExporter(), _AwqExporter()
