"""Writes a compressed-tensors model folder."""

import re
from pathlib import Path

import anyquant as aq
from anyquant.extend import (
    Array,
    ArraySpec,
    FileLayout,
    Plan,
    Role,
    Source,
    StreamingExporter,
    TensorInfo,
    folder_layout,
    fused_siblings,
    module_name,
)
from anyquant_plugins.files.compressed_tensors import arguments
from anyquant_plugins.files.compressed_tensors.arrays import layer_arrays, layer_specs
from anyquant_plugins.files.compressed_tensors.config import (
    is_our_config,
    layer_groups,
    quantization_config,
)

_EXPERT = re.compile(r"\.experts\.\d+\.")
_CACHED_PROJECTION = re.compile(r"\.(k|v|qkv|kv_b)_proj\.weight$")


class CompressedTensorsExporter(StreamingExporter):
    whole_groups = True
    shares_tied_weights = True
    stores_kv_cache = True

    def check(self, scheme: aq.Scheme, activations: aq.Scheme | None, output: Path) -> None:
        arguments.weight_arguments(scheme)
        if activations is not None:
            arguments.activation_arguments(activations, scheme)
        if output.suffix.lower() == ".safetensors":
            raise aq.OptionError(
                f"compressed-tensors is a folder, not {output.name}; "
                "name a folder, or use --format anyquant"
            )

    def obstacle(self, info: TensorInfo, role: Role, plan: Plan) -> str | None:
        if role not in (Role.LINEAR, Role.HEAD, Role.TOWER, Role.EMBEDDING):
            return f"{role}, which compressed-tensors cannot load (--format anyquant holds it)"
        if role is Role.EMBEDDING and plan.activations is not None:
            return "an embedding has no activations to quantize"
        return None

    def review(self, plan: Plan) -> list[str]:
        if plan.checkpoint.config is None:
            raise aq.CheckpointError(
                f"compressed-tensors needs a config.json, and {plan.checkpoint.source.name} has "
                "none; give the model's folder, or use --format anyquant"
            )
        groups = layer_groups(plan)
        _check_runtime_scales(plan)
        notices = _transformers_notices(plan, mixed=len(groups) > 1) + _cache_notices(plan)
        inputs = f" with {plan.activations} activations" if plan.activations else ""
        for scheme in (_scheme(layers[0]) for layers in groups):
            if not _vllm_has_kernel(scheme, plan.activations):
                notices.append(
                    f"transformers loads {_name(scheme)}{inputs}, but vLLM has no kernel for it."
                )
        numbers = {info.name: number for number, layers in enumerate(groups) for info in layers}
        if split := [
            siblings
            for siblings in fused_siblings(plan.tensors)
            if len({numbers.get(info.name) for info in siblings}) > 1
        ]:
            some = any(info.scheme is None for info in split[0])
            notices.append(
                f"vLLM fuses q/k/v and gate/up, and will refuse "
                f"{split[0][0].name.rsplit('.', 2)[0]}, where "
                + ("only some of them are quantized." if some else "their schemes differ.")
            )
        return notices

    def earlier_files(self, path: Path) -> list[Path]:
        earlier = Source(str(path), path)
        if not is_our_config((earlier.config or {}).get("quantization_config")):
            return []
        index, whole = path / "model.safetensors.index.json", path / "model.safetensors"
        if index.exists() == whole.exists():  # anyquant writes exactly one of the two.
            return []
        return [path / "config.json", index, *(shard.path for shard in earlier.shards)]

    def lay_out(self, plan: Plan, as_file: bool) -> dict[str, FileLayout]:
        def specs_of(info: TensorInfo) -> dict[str, ArraySpec]:
            if info.scheme is None:
                return {info.name: ArraySpec(info.dtype, info.shape)}
            specs = layer_specs(info, _storage(info, plan))
            return {info.name + suffix: spec for suffix, spec in specs.items()}

        return folder_layout(plan, "model", specs_of, quantization_config=quantization_config(plan))

    def arrays(self, plan: Plan, info: TensorInfo, value: Array) -> list[Array]:
        if info.scheme is None:
            return [value]
        storage = _storage(info, plan)
        arrays = layer_arrays(info, value, storage)
        if plan.activations is not None and (arrays["_scale"].astype("f4") < 0).any():
            raise aq.CheckpointError(
                "it has negative scales, which kernels for quantized activations misread"
            )
        return [arrays[suffix] for suffix in layer_specs(info, storage)]


def _scheme(info: TensorInfo) -> aq.Scheme:
    assert info.scheme is not None
    return info.scheme


def _name(scheme: aq.Scheme) -> str:
    """Return the scheme's name without its scale dtype, which the user did not choose."""
    return str(scheme if scheme.preset else aq.get_scheme(scheme, scale_dtype="fp32"))


def _storage(info: TensorInfo, plan: Plan) -> str:
    return arguments.storage_of(_scheme(info), plan.activations)


def _check_runtime_scales(plan: Plan) -> None:
    """Raise if an activation or KV-cache scale is missing, as runtimes leave it uninitialized."""
    shapes, needed = {info.name: info.shape for info in plan.tensors}, []
    if plan.activations is not None and plan.activations.per_tensor:
        suffixes = ["input_scale", *["input_zero_point"] * plan.activations.asymmetric]
        needed += [
            f"{module_name(info.name)}.{suffix}" for info in plan.quantized for suffix in suffixes
        ]
    if plan.kv_cache is not None:
        arguments.kv_cache_arguments(plan.kv_cache)
        modules = [name[:-8] for name in shapes if name.endswith((".k_scale", ".v_scale"))]
        needed += [f"{m}.{suffix}_scale" for m in modules or ["<attention>"] for suffix in "kv"]
    for name in needed:
        if shapes.get(name) != (1,):
            raise aq.CheckpointError(f"static quantization needs {name}, of shape (1,)")


def _cache_notices(plan: Plan) -> list[str]:
    if plan.kv_cache is None:
        return []
    if not any(_CACHED_PROJECTION.search(info.name) for info in plan.tensors):
        return ["transformers will ignore the KV-cache scales of this architecture."]
    config = plan.checkpoint.config or {}
    if "num_key_value_heads" not in (config.get("text_config") or config):
        return ["transformers cannot load this architecture with KV-cache scales."]
    return []


def _transformers_notices(plan: Plan, mixed: bool) -> list[str]:
    """Return warnings about loading in transformers. Raise if it would load wrong values."""
    experts = [i for i in plan.tensors if _EXPERT.search(i.name) and len(i.shape) == 2]
    for info in (info for info in experts if info.scheme):
        if mixed:
            raise aq.CheckpointError(
                "transformers would load experts wrongly in a model of several schemes; use one"
            )
        if not _loads_as_expert(_scheme(info), _storage(info, plan)):
            raise aq.CheckpointError(
                f"transformers would load experts in {_name(_scheme(info))} wrongly; use "
                "symmetric integers by row or group, or FP8 by tensor or row"
            )
    notices = []
    all_fp8 = all(_scheme(info).element.name == "fp8_e4m3" for info in plan.quantized)
    if not all_fp8 and any(info.scheme is None for info in experts):
        notices.append("transformers cannot load unquantized experts beside these layers.")
    embeddings = [info for info in plan.quantized if plan.roles[info.name] is Role.EMBEDDING]
    option = "quantization_config=CompressedTensorsConfig(dequantize=True)"
    if mixed:
        notices.append(
            f"Do not load this model with {option}: transformers then decodes every layer by "
            "the first of its schemes."
        )
    if any("pack" in _storage(info, plan) for info in embeddings):
        notices.append(
            "transformers cannot load a packed embedding in a model of several schemes."
            if mixed
            else f"With a packed embedding, transformers needs {option}."
        )
    return notices


def _loads_as_expert(scheme: aq.Scheme, storage: str) -> bool:
    """Return whether the separate decoder that transformers uses for experts has this scheme."""
    if storage == arguments.FLOAT:
        return arguments.strategy_of(scheme)["strategy"] in ("tensor", "channel")
    return storage == arguments.PACKED and not scheme.asymmetric


def _vllm_has_kernel(scheme: aq.Scheme, activations: aq.Scheme | None) -> bool:
    weights = arguments.weight_arguments(scheme)
    strategy, bits = weights["strategy"], weights["num_bits"]
    if scheme.preset in arguments.BLOCK_FLOATS:
        return True
    if weights["type"] == "float":
        return strategy in ("tensor", "channel") or weights.get("block_structure") == [128, 128]
    by_rows = strategy == "channel" or weights.get("group_size") in (32, 64, 128)
    if activations is None:
        return by_rows and (bits == 4 or (bits == 8 and not scheme.asymmetric))
    fits = strategy in ("tensor", "channel") if bits == 8 else bits == 4 and by_rows
    return fits and not scheme.asymmetric


EXPORTER = CompressedTensorsExporter()
