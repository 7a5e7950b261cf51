"""Which compressed-tensors models vLLM 0.35 loads on an NVIDIA GPU, and what it does to them."""

import dataclasses
import itertools
from collections import defaultdict

import anyquant as aq
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.formats.compressed_tensors.arguments import (
    BLOCK_FLOATS,
    plain_name,
    scheme_of,
    strategy_of,
)
from anyquant_plugins.models.formats.compressed_tensors.in_transformers import EXPERT
from anyquant_plugins.models.libraries.transformers.fused import always_fused_layer
from anyquant_plugins.models.policy.layers import Role, module_name


def notices(plan: Plan, groups: list[list[TensorInfo]]) -> list[str]:
    """Return what vLLM would refuse or change. Each of ``groups`` has one scheme."""
    messages: list[str] = []
    for layers in groups:
        embeddings = [info for info in layers if plan.roles[info.name] is Role.EMBEDDING]
        messages += map(_embedding_notice, embeddings[:1])
        if len(embeddings) < len(layers):
            has_experts = any(EXPERT.search(info.name) for info in layers)
            messages += _scheme_notices(scheme_of(layers[0]), plan.activations, has_experts)
    return messages + _fused_notices(plan, groups)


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
    by_rows = strategy in ("channel", "group")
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
    by_row = dataclasses.replace(weights, block=(None,), axis=None)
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


def _scheme_notices(weights: aq.Scheme, inputs: aq.Scheme | None, has_experts: bool) -> list[str]:
    name = plain_name(weights)
    if not loads(weights, inputs, has_experts):
        layers = "experts in " if loads(weights, inputs, has_experts=False) else ""
        return [
            f"vLLM cannot load {layers}{_described(weights, inputs)}; the nearest that it loads is "
            f"{_described(*nearest(weights, inputs, has_experts))}."
        ]
    if inputs is None and weights.preset in ("mxfp4", "mxfp8"):
        return [
            f"On GPUs with {name} arithmetic, such as Blackwell, vLLM quantizes the activations "
            f"too; --activations {name} makes evaluate and transformers do the same."
        ]
    is_tiled = strategy_of(weights)["strategy"] == "block"
    if is_tiled and inputs is not None and inputs.block != (own := _fp8_inputs(weights)).block:
        return [f"With {name} weights, vLLM quantizes activations as {own}, not as {inputs}."]
    return []


def _described(weights: aq.Scheme, inputs: aq.Scheme | None) -> str:
    activations = f"with {plain_name(inputs)}" if inputs else "without quantized"
    return f"{plain_name(weights)} {activations} activations"


def _embedding_notice(info: TensorInfo) -> str:
    scheme, name = scheme_of(info), module_name(info.name)
    is_integer = isinstance(scheme.element, aq.Int) and scheme.element.bits in (2, 4, 8)
    if is_integer and not scheme.asymmetric and loads(scheme, None, has_experts=False):
        return (
            "vLLM loads a quantized embedding in only some architectures, such as Llama (from "
            f"vLLM 0.36), Qwen3 and Gemma 3; for the others, leave {name} unquantized."
        )
    return (
        f"vLLM cannot load an embedding in {plain_name(scheme)}; leave {name} unquantized, or use "
        "int8-row or int4-g32, which some of its architectures load."
    )


def _fused_notices(plan: Plan, groups: list[list[TensorInfo]]) -> list[str]:
    numbers = {info.name: number for number, layers in enumerate(groups) for info in layers}
    fused = defaultdict(list)
    for info in plan.tensors:
        if key := always_fused_layer(info.name):
            fused[key].append(info)
    for parts in fused.values():
        if fault := _fusing_fault(parts, numbers):
            parent = module_name(parts[0].name).rpartition(".")[0]
            names = ", ".join(module_name(info.name).rpartition(".")[2] for info in parts)
            return [
                f"vLLM fuses {names} of {parent or 'the model'}, and will refuse them: {fault}."
            ]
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
