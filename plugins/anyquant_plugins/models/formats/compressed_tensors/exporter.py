"""Writes a compressed-tensors model folder."""

from collections.abc import Sequence
from pathlib import Path

import anyquant as aq
from anyquant.common.arrays import Array
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec
from anyquant.storage.spans import FileLayout
from anyquant_plugins.models.checkpoint.exporters.folder_layout import folder_layout
from anyquant_plugins.models.checkpoint.exporters.streaming import StreamingExporter
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.checkpoint.sources.static_scales import scale_infos
from anyquant_plugins.models.formats.compressed_tensors import (
    arguments,
    in_transformers,
    in_vllm,
    transforms,
)
from anyquant_plugins.models.formats.compressed_tensors.arguments import scheme_of
from anyquant_plugins.models.formats.compressed_tensors.config import (
    is_our_config,
    layer_groups,
    quantization_config,
)
from anyquant_plugins.models.formats.compressed_tensors.layout import layout_of
from anyquant_plugins.models.formats.packed.fields import Layout, arrays_of, specs_of
from anyquant_plugins.models.formats.packed.folders import check_has_config, check_is_folder
from anyquant_plugins.models.policy.conventions import fused_siblings
from anyquant_plugins.models.policy.layers import Role, module_name

_BLOCKS = ("row", "g128", "g64", "g32")


class CompressedTensorsExporter(StreamingExporter):
    whole_groups = True
    shares_tied_weights = True
    stores_kv_cache = stores_transforms = True

    def check(self, scheme: aq.Scheme, activations: aq.Scheme | None, output: Path) -> None:
        transforms.check(scheme, activations)
        arguments.weight_arguments(scheme.plain)
        if activations is not None:
            arguments.activation_arguments(activations.plain, scheme.plain)
        check_is_folder("compressed-tensors", output)

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        if role not in (Role.LINEAR, Role.HEAD, Role.TOWER, Role.EMBEDDING):
            return f"{role}, which compressed-tensors cannot load (--format anyquant holds it)"
        if role is Role.EMBEDDING and plan.activations is not None:
            return "an embedding has no activations to quantize"
        return in_transformers.obstacle(info, plan)

    def default_obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        if role is Role.EMBEDDING and not in_transformers.takes_embedding(info, plan):
            return "embedding, which this model's runtimes need as floats"
        return None

    def size_choices(self, role: Role, width: int) -> list[aq.Scheme]:
        if role not in (Role.LINEAR, Role.HEAD):  # vLLM loads few quantized embeddings or towers.
            return []
        names = (f"int{bits}-{blocks}" for bits in range(2, 9) for blocks in _BLOCKS)
        return list(map(aq.get_scheme, names))

    def sharing_a_scheme(self, tensors: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
        return list(fused_siblings(tensors))

    def review(self, plan: Plan) -> list[str]:
        check_has_config("compressed-tensors", plan.checkpoint)
        _check_runtime_scales(plan)
        _check_rotated(plan)
        is_mixed = len(layer_groups(plan)) > 1
        in_transformers.check_experts(plan, is_mixed)
        return in_transformers.notices(plan, is_mixed) + in_vllm.notices(plan)

    def loading_problem(self, plan: Plan) -> str | None:
        return in_transformers.problem(plan, is_mixed=len(layer_groups(plan)) > 1)

    def earlier_files(self, path: Path) -> list[Path]:
        earlier = Source(str(path), path)
        if not is_our_config(earlier.quantization):
            return []
        index, whole = path / "model.safetensors.index.json", path / "model.safetensors"
        if index.exists() == whole.exists():  # anyquant writes exactly one of the two.
            return []
        return [path / "config.json", index, *(shard.path for shard in earlier.shards)]

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        def specs_for(info: TensorInfo) -> dict[str, ArraySpec]:
            if info.scheme is None:
                return {info.name: ArraySpec(info.dtype, info.shape)}
            specs = specs_of(info.name, info, _layout(info, plan))
            if (transform := _matrix_held(info, plan)) is not None:
                shape = transforms.matrix_of(transform).shape
                specs[transforms.matrix_name(info, transform)] = ArraySpec("float32", shape)
            return specs

        return folder_layout(
            plan, "model", specs_for, quantization_config=quantization_config(plan)
        )

    def arrays(self, plan: Plan, info: TensorInfo, value: Array) -> list[Array]:
        if info.scheme is None:
            return [value]
        if plan.activations is not None and (value.scale < 0).any():
            raise aq.CheckpointError(
                "it has negative scales, which kernels for quantized activations misread"
            )
        matrix = [transforms.matrix_of(held)] if (held := _matrix_held(info, plan)) else []
        return [*arrays_of(value, info, _layout(info, plan)), *matrix]


def _layout(info: TensorInfo, plan: Plan) -> Layout:
    return layout_of(scheme_of(info).plain, arguments.layer_storage(info, plan))


def _matrix_held(info: TensorInfo, plan: Plan) -> aq.Transform | None:
    """Return the layer's transform, if this is the first layer that has it."""
    if (transform := scheme_of(info).transform) is None:
        return None
    first = next(i for i in plan.tensors if i.scheme and i.scheme.transform == transform)
    return transform if first.name == info.name else None


def _check_rotated(plan: Plan) -> None:
    for layers in transforms.layer_groups(plan).values():
        for info in layers:
            if plan.roles[info.name] is Role.EMBEDDING or ".experts." in info.name:
                raise aq.CheckpointError(
                    f"runtimes rotate only the inputs of ordinary linear layers, which "
                    f"{info.name} is not; use --format anyquant"
                )


def _check_runtime_scales(plan: Plan) -> None:
    """Raise if an activation or KV-cache scale is missing, as runtimes leave it uninitialized."""
    shapes, needed = {info.name: info.shape for info in plan.tensors}, []
    if (inputs := plan.activations) and (inputs.per_tensor or inputs.tensor_scale):
        sites = ((module_name(info.name), "input") for info in plan.quantized)
        needed += [scale.name for site in sites for scale in scale_infos(site, inputs)]
        if inputs.tensor_scale is not None and shapes.keys().isdisjoint(needed):
            raise aq.SchemeError(
                f"{inputs} activations need calibration data, since runtimes read their "
                "global scale from the checkpoint; pass --calibration (calibration=)"
            )
    if plan.kv_cache is not None:
        arguments.kv_cache_arguments(plan.kv_cache)
        modules = [name[:-8] for name in shapes if name.endswith((".k_scale", ".v_scale"))]
        needed += [f"{m}.{suffix}_scale" for m in modules or ["<attention>"] for suffix in "kv"]
    for name in needed:
        if shapes.get(name) != (1,):
            raise aq.CheckpointError(f"static quantization needs {name}, of shape (1,)")


EXPORTER = CompressedTensorsExporter()
