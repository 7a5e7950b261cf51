"""Writing a quantized model as a checkpoint that runtimes load."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from anyquant.checkpoint.exporters.exporter import Exporter, Plan
from anyquant.checkpoint.output.target import Output
from anyquant.checkpoint.output.workspace import Workspace
from anyquant.checkpoint.plan.planner import check_widths
from anyquant.checkpoint.sources.source import Checkpoint, Source
from anyquant.common.arrays import Array, namespace
from anyquant.errors import CheckpointError, OptionError
from anyquant.formats.floating import FP32
from anyquant.formats.integer import Int
from anyquant.models.conventions import assign_roles, fused_siblings
from anyquant.models.in_memory.adapter import (
    Activation,
    LayerInfo,
    Phase,
    Quantization,
    adapter_for,
)
from anyquant.models.in_memory.selection import is_static, listing, warn
from anyquant.models.layers import Role
from anyquant.registry.entries import registry
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme
from anyquant.storage.saving import tensor_info
from anyquant.tensor import QuantizedTensor

Values = dict[str, Array | QuantizedTensor]

_INSTEAD = "aq.save_model holds any model"


def export_model(
    model: Any,
    output: str | os.PathLike[str],
    *,
    format: str = "compressed-tensors",
    force: bool = False,
) -> None:
    """Write a quantized transformers model as a folder, which appears whole or not at all.

    ``force`` replaces an existing output. Add the tokenizer with its own ``save_pretrained``.
    """
    adapter = adapter_for(model, "export", Phase.QUANTIZED)
    exporter: Exporter = registry().get("exporters", format)
    if exporter.suffix is not None:
        raise OptionError(f"{format} is written from a checkpoint; use aq.quantize_checkpoint")
    target = Output.of(output, force)
    target.check()
    if not adapter.has_config:
        raise CheckpointError(f"only a transformers model has a config to export; {_INSTEAD}")
    layers, quantization = adapter.layers(), adapter.quantization()
    _check_layers(layers, quantization)
    weights = {f"{tied[0]}.weight": q for tied, q in quantization.weights.items()}
    inputs, cache = _activation_schemes(layers, quantization)
    for scheme in dict.fromkeys(q.scheme for q in weights.values()):
        exporter.check(scheme, inputs, target.path)
        if exporter.whole_groups:
            check_widths(scheme, {n: q.shape[1] for n, q in weights.items() if q.scheme == scheme})

    values: Values = {**adapter.float_tensors(), **weights}
    for (name, slot), activation in quantization.activations.items():
        values.update(_static_params(f"{name}.{slot}", activation))
    infos = [tensor_info(name, value) for name, value in values.items()]
    with tempfile.TemporaryDirectory() as folder:
        adapter.write_config(Path(folder))
        plain = {info.name: replace(info, scheme=None) for info in infos}
        for name, layer in layers.items():  # a tied head is not written, but has to be ignored
            if (weight := f"{name}.weight") not in plain and len(layer.tied) > 1:
                plain[weight] = tensor_info(weight, adapter.matrix(name))
        source = Source(type(model).__name__, Path(folder))
        checkpoint = Checkpoint(source, "safetensors", plain, values.__getitem__, 0)
        roles = assign_roles(checkpoint) | {
            f"{name}.weight": Role.EMBEDDING if layers[name].kind == "embedding" else Role.LINEAR
            for name, *_ in quantization.weights
        }
        kept = {name: str(roles[name]) for name in plain if name not in weights}
        scheme = _as_named(next(iter(weights.values())).scheme)
        plan = Plan(checkpoint, scheme, inputs, infos, roles, kept, [], cache)
        for info in plan.quantized:
            if obstacle := exporter.obstacle(info, roles[info.name], replace(plan, tensors=[])):
                raise CheckpointError(f"{info.name} cannot be exported: {obstacle}; {_INSTEAD}")
        notices = exporter.review(plan) + _unshared_scales(plan, weights)
        with Workspace(target).entered() as workspace:
            exporter.write(plan, iter(values.items()), workspace.new, target.as_file)
            notices += workspace.publish()
    warn(notices)


def _check_layers(layers: dict[str, LayerInfo], quantization: Quantization) -> None:
    for tied in quantization.weights:
        if layers[tied[0]].kind not in ("linear", "embedding"):
            raise CheckpointError(
                f"{tied[0]} is a convolution or GPT-2's Conv1D, which runtimes cannot load "
                f"quantized; {_INSTEAD}"
            )
        if len(tied) > 1:
            raise CheckpointError(
                f"{' and '.join(tied)} share a weight, which runtimes need unquantized; {_INSTEAD}"
            )


def _activation_schemes(
    layers: dict[str, LayerInfo], quantization: Quantization
) -> tuple[Scheme | None, Scheme | None]:
    """Those of the inputs and of the cache, which a checkpoint has one of each."""
    named = {site: _as_named(each.scheme) for site, each in quantization.activations.items()}
    linear = [name for name, *_ in quantization.weights if layers[name].kind == "linear"]
    inputs = {named.get((name, "input")): name for name in linear}
    caches = {scheme: name for (name, slot), scheme in named.items() if slot != "input"}
    for found in (inputs, caches):
        if len(found) > 1:
            raise CheckpointError(
                f"{listing(found.values())} treat their activations differently, "
                f"which a checkpoint cannot say; {_INSTEAD}"
            )
    return next(iter(inputs), None), next(iter(caches), None)


def _as_named(scheme: Scheme) -> Scheme:
    """Without the 16-bit scale that it took from the model."""
    narrowed = scheme.scale_dtype is not None and scheme.scale_dtype.name in ("fp16", "bf16")
    return get_scheme(scheme, scale_dtype=FP32) if narrowed and not scheme.preset else scheme


def _static_params(prefix: str, activation: Activation) -> Values:
    params, element = activation.params, activation.scheme.element
    if params is None or not is_static(activation.scheme):
        return {}
    xp = namespace(params.scale)
    found: Values = {f"{prefix}_scale": xp.reshape(params.scale, (1,))}
    if params.zero_point is not None and isinstance(element, Int):
        # Runtimes have only signed integers; moving codes and zero point alike changes no value.
        signed = params.zero_point - (0 if element.signed else 2 ** (element.bits - 1))
        found[f"{prefix}_zero_point"] = xp.astype(xp.reshape(signed, (1,)), xp.int8)
    return found


def _unshared_scales(plan: Plan, weights: dict[str, QuantizedTensor]) -> list[str]:
    nested = [info for info in plan.quantized if info.scheme and info.scheme.tensor_scale]
    for group in fused_siblings(nested):
        if len({float(weights[info.name].parts["scale"].scale) for info in group}) > 1:  # type: ignore[arg-type]
            return [f"vLLM fuses {listing(i.name for i in group)}, whose tensor scales differ."]
    return []
