"""Fits the schemes and shapes of a plan's tensors to their places in a GGUF file."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

import anyquant as aq
from anyquant.dispatch.permutation import Permutation
from anyquant.ops.transposition import transposed, transposed_with_parts
from anyquant.storage.layout import TensorInfo
from anyquant_plugins.ggml.layout import BLOCK_TYPES
from anyquant_plugins.ggml.schemes import record_size
from anyquant_plugins.models.checkpoint.plan.plan import Plan
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.conversion import (
    Naming,
    is_inputs_first,
    names_of,
    once_per_checkpoint,
    places_of,
)
from anyquant_plugins.models.formats.gguf.layout import FLOAT32_MATRICES
from anyquant_plugins.models.formats.gguf.reader import FORMAT
from anyquant_plugins.models.formats.gguf.tensor_names import Names
from anyquant_plugins.models.formats.rearranging import Place, flipped_shape
from anyquant_plugins.models.policy.layers import Role

_STACKS = (Role.FUSED_EXPERTS, Role.TRANSPOSED_EXPERTS)
LAYERS = (Role.LINEAR, Role.CONV1D, *_STACKS)
_MATRICES = (*LAYERS, Role.ROUTER, Role.EMBEDDING, Role.HEAD)
# llama-quantize leaves the first three alone. The blocks of attn_kv_b would have to run along its
# columns for the keys, and along its rows for the values.
_FLOAT_MATRICES = re.compile(f"altup|laurel|per_layer_model_proj|kv_b|{FLOAT32_MATRICES.pattern}")


@once_per_checkpoint
def _names(source: Checkpoint) -> Names | None:
    """Return None for a GGUF file, and for a model that ``Naming`` is about to refuse."""
    with suppress(aq.CheckpointError, aq.FileFormatError):
        return None if source.format == FORMAT else names_of(source)
    return None


def left_out(source: Checkpoint) -> dict[str, str]:
    """Return the reason for each of the source's tensors that the file is to lack."""
    return names.left_out if (names := _names(source)) else {}


def why_floats(source: Checkpoint, name: str, role: Role) -> str | None:
    """Return why a tensor cannot be quantized, or None if it can."""
    entry = names.entries.get(name) if (names := _names(source)) else None
    is_matrix = role in _MATRICES and not (entry and _FLOAT_MATRICES.search(entry.gguf_name))
    return left_out(source).get(name, None if is_matrix else "llama.cpp needs it as floats")


def with_outputs_first(plan: Plan) -> Plan:
    """Have stacks of (inputs, outputs) arrive transposed, as ggml's searches run along rows."""
    source, roles = plan.checkpoint, plan.roles
    stacks = [name for name, role in roles.items() if role in _STACKS] if _names(source) else []
    if not stacks:
        return plan
    moved = {name for name in stacks if is_inputs_first(source, name, roles[name])}
    presets = {
        turn(scheme): scheme
        for scheme in map(aq.get_scheme, (*BLOCK_TYPES, "fp16", "bf16"))
        for turn in (transposed, transposed_with_parts)
    }

    def planned(info: TensorInfo) -> TensorInfo:
        if info.scheme and roles.get(info.name) is Role.TRANSPOSED_EXPERTS:
            info = replace(info, scheme=presets.get(info.scheme, info.scheme))
        return replace(info, shape=flipped_shape(info.shape)) if info.name in moved else info

    return replace(plan, tensors=[*map(planned, plan.tensors)], transposed=plan.transposed | moved)


def with_scheme(naming: Naming, info: TensorInfo, scheme: aq.Scheme | None) -> TensorInfo:
    """Reorder the columns before they are quantized, if moving them afterwards would cut blocks."""
    columns = naming.places[info.name][0].columns
    if columns and scheme and scheme.scaled:
        runs = np.arange(info.shape[-1]).reshape(len(columns), -1)
        if runs.shape[1] % record_size(scheme):
            scheme = scheme.with_transform(Permutation.of(runs[list(columns)].ravel()))
    return replace(info, scheme=scheme)


def remaining_places(plan: Plan, info: TensorInfo) -> list[Place]:
    """Return a planned tensor's places, without a column order that its scheme has applied."""
    places = places_of(plan.checkpoint, info)
    is_reordered = info.scheme is not None and info.scheme.transform is not None
    return [place._replace(columns=None) for place in places] if is_reordered else places
