"""Which compressed-tensors models vLLM 0.35 loads on an NVIDIA GPU, and what it does to them."""

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime
from anyquant_plugins.models.formats.compressed_tensors.arguments import (
    BLOCK_FLOATS,
    is_by_rows,
    plain_name,
    scheme_of,
    strategy_of,
)
from anyquant_plugins.models.formats.compressed_tensors.config import layer_groups
from anyquant_plugins.models.formats.compressed_tensors.in_transformers import EXPERT
from anyquant_plugins.models.libraries.transformers.fused import always_fused_layer
from anyquant_plugins.models.policy.layers import Role, module_name

# Marlin takes these integers, by their width and whether they are asymmetric, in these groups.
# Only Humming takes the others.
_FAST_INTEGERS = {(4, False), (4, True), (8, False)}
_FAST_GROUPS = (None, 32, 64, 128)
_FAST_ROLES = (Role.LINEAR, Role.HEAD)


class _Vllm(Runtime):
    format = "compressed-tensors"
    needs_folder = True

    def scheme_problem(self, scheme: aq.Scheme, activations: aq.Scheme | None) -> str | None:
        return _scheme_problem(scheme.plain, activations and activations.plain, has_experts=False)

    def runs_fast(self, scheme: aq.Scheme, role: Role, activations: aq.Scheme | None) -> bool:
        if role not in _FAST_ROLES or not isinstance(scheme.element, aq.Int):
            return role in _FAST_ROLES
        has_groups = strategy_of(scheme.plain).get("group_size") in _FAST_GROUPS
        return has_groups and (scheme.element.bits, scheme.asymmetric) in _FAST_INTEGERS

    def loading_problem(self, plan: Plan) -> str | None:
        if "model_type" not in (plan.checkpoint.config or {}):
            return f"vLLM cannot load {plan.checkpoint.source.name}: it has no model_type"
        return next((remark.text for remark in _remarks(plan) if remark.refuses), None)


class _Remark(NamedTuple):
    text: str
    refuses: bool


def notices(plan: Plan) -> list[str]:
    """Return what vLLM would refuse or change."""
    return [f"{remark.text}." for remark in _remarks(plan)]


def _remarks(plan: Plan) -> list[_Remark]:
    # The kernels see the layers after any rotation.
    tensors = [replace(info, scheme=info.scheme and info.scheme.plain) for info in plan.tensors]
    plan = replace(plan, tensors=tensors, activations=plan.activations and plan.activations.plain)
    groups, messages = layer_groups(plan), list[_Remark]()
    for layers in groups:
        embeddings = [info for info in layers if plan.roles[info.name] is Role.EMBEDDING]
        messages += map(_embedding_remark, embeddings[:1])
        if len(embeddings) < len(layers):
            has_experts = any(EXPERT.search(info.name) for info in layers)
            messages += _scheme_remarks(scheme_of(layers[0]), plan.activations, has_experts)
    return messages + _fused_remarks(plan, groups)


def loads(weights: aq.Scheme, inputs: aq.Scheme | None, has_experts: bool) -> bool:
    """Return whether vLLM has kernels for linear layers, and for experts if there are any."""
    if weights.preset in BLOCK_FLOATS:
        return True
    strategy: str = strategy_of(weights)["strategy"]
    is_static = inputs is not None and inputs.per_tensor
    if not isinstance(weights.element, aq.Int):
        if strategy == "block":
            return inputs is not None and not is_static
        if has_experts and (inputs is None or is_static != (strategy == "tensor")):
            return False
        return strategy != "group"
    by_rows = is_by_rows(weights)
    if inputs is None:
        return by_rows
    if weights.element.bits < 8:
        return by_rows and not (is_static or inputs.asymmetric or has_experts)
    if has_experts and (is_static or strategy != "channel"):
        return False
    return strategy in ("tensor", "channel") and not weights.asymmetric


def nearest(
    weights: aq.Scheme, inputs: aq.Scheme | None, has_experts: bool
) -> tuple[aq.Scheme, aq.Scheme | None]:
    """Return weights and activations that vLLM loads, with the same element and the least change.

    Activations change before weights do, and never to a scheme that needs calibration.
    """
    by_row = replace(weights, block=(None,), axis=None)
    is_integer = isinstance(weights.element, aq.Int)
    symmetric = aq.get_scheme(f"int{weights.element.bits}-row") if is_integer else by_row

    def choices(own: aq.Scheme) -> list[tuple[aq.Scheme, aq.Scheme | None]]:
        if is_integer:
            return [(own, inputs), (own, inputs and aq.get_scheme("int8-row"))]
        return [(own, inputs), (own, _fp8_inputs(own))]

    candidates = itertools.chain(*map(choices, (weights, by_row, symmetric)))
    weights_only = [(weights, None), (by_row, None)]
    return next(pair for pair in (*candidates, *weights_only) if loads(*pair, has_experts))


def _fp8_inputs(weights: aq.Scheme) -> aq.Scheme:
    """Return the dynamic activations that vLLM multiplies these FP8 weights with."""
    tile = strategy_of(weights).get("block_structure")
    return aq.get_scheme(f"fp8_e4m3-g{tile[1]}" if tile else "fp8_e4m3-row")


def _scheme_problem(weights: aq.Scheme, inputs: aq.Scheme | None, has_experts: bool) -> str | None:
    if loads(weights, inputs, has_experts):
        return None
    layers = "experts in " if loads(weights, inputs, has_experts=False) else ""
    return (
        f"vLLM cannot load {layers}{_described(weights, inputs)}; the nearest that it loads is "
        f"{_described(*nearest(weights, inputs, has_experts))}"
    )


def _scheme_remarks(
    weights: aq.Scheme, inputs: aq.Scheme | None, has_experts: bool
) -> list[_Remark]:
    name = plain_name(weights)
    if problem := _scheme_problem(weights, inputs, has_experts):
        return [_Remark(problem, refuses=True)]
    if inputs is None and weights.preset in ("mxfp4", "mxfp8"):
        text = (
            f"On GPUs with {name} arithmetic, such as Blackwell, vLLM quantizes the activations "
            f"too; --activations {name} makes evaluate and transformers do the same"
        )
        return [_Remark(text, refuses=False)]
    is_tiled = strategy_of(weights)["strategy"] == "block"
    if is_tiled and inputs is not None and inputs.block != (own := _fp8_inputs(weights)).block:
        text = f"With {name} weights, vLLM quantizes activations as {own}, not as {inputs}"
        return [_Remark(text, refuses=False)]
    return []


def _described(weights: aq.Scheme, inputs: aq.Scheme | None) -> str:
    activations = f"with {plain_name(inputs)}" if inputs else "without quantized"
    return f"{plain_name(weights)} {activations} activations"


def _embedding_remark(info: TensorInfo) -> _Remark:
    scheme, name = scheme_of(info), module_name(info.name)
    is_integer = isinstance(scheme.element, aq.Int) and scheme.element.bits in (2, 4, 8)
    if is_integer and not scheme.asymmetric and loads(scheme, None, has_experts=False):
        text = (
            "vLLM loads a quantized embedding in only some architectures, such as Llama (from "
            f"vLLM 0.36), Qwen3 and Gemma 3; for the others, leave {name} unquantized"
        )
        return _Remark(text, refuses=False)
    text = (
        f"vLLM cannot load an embedding in {plain_name(scheme)}; leave {name} unquantized, or use "
        "int8-row or int4-g32, which some of its architectures load"
    )
    return _Remark(text, refuses=True)


def _fused_remarks(plan: Plan, groups: list[list[TensorInfo]]) -> list[_Remark]:
    numbers = {info.name: number for number, layers in enumerate(groups) for info in layers}
    fused = defaultdict(list)
    for info in plan.tensors:
        if key := always_fused_layer(info.name):
            fused[key].append(info)
    for parts in fused.values():
        if fault := _fusing_fault(parts, numbers):
            parent = module_name(parts[0].name).rpartition(".")[0]
            names = ", ".join(module_name(info.name).rpartition(".")[2] for info in parts)
            text = f"vLLM fuses {names} of {parent or 'the model'}, and will refuse them: {fault}"
            return [_Remark(text, refuses=True)]
    return []


def _fusing_fault(parts: list[TensorInfo], groups: dict[str, int]) -> str | None:
    if len({groups.get(info.name) for info in parts}) > 1:
        some = any(info.scheme is None for info in parts)
        return "only some of them are quantized" if some else "their schemes differ"
    tile = parts[0].scheme and strategy_of(parts[0].scheme).get("block_structure")
    # The last part of a fused layer may end within a tile.
    if tile and sum(info.shape[0] % tile[0] != 0 for info in parts) > 1:
        return f"their heights are not multiples of {tile[0]}; ignore them, or use fp8_e4m3-row"
    return None


RUNTIME = _Vllm()
