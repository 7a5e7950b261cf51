"""What each tensor is for, told from names and shapes since no model is loaded."""

import re
from collections import defaultdict
from collections.abc import Iterable

from anyquant.checkpoint.sources.source import Checkpoint
from anyquant.common.arrays import LARGEST_VALUE
from anyquant.models.layers import Role
from anyquant.storage.layout import TensorInfo

_HEAD = re.compile(
    r"(^|\.)(\w*_)?heads?(\.|$)|(^|\.)(cls|classifier|score|embed_out|qa_outputs|vocab_projector)"
    r"(\.|$)|^(output|proj_out|output_projection)$|(^|\.)output_layer$"
)
_EMBEDDING = re.compile(
    r"embed|(^|[._])(embs?|wte|wpe)([._]|$)|(^|\.)shared$|_attention_bias$|codebook"
)
_ROUTER = re.compile(r"(^|\.)(gate|\w*_expert_gate|\w*router\w*(\.\w+)?|gate\.wg)$")
_TOWER = re.compile(r"(^|\.)(vision_\w+|visual|audio_tower|\w*_projector|connector)\.")
_NORM = re.compile(r"norm|(^|\.)ln(_|\d|$|\.)")
_CONV1D = re.compile(r"(^|\.)(c_attn|c_fc|c_proj|q_attn)$")
_FUSED = [
    re.compile(rf"(.*)\.(?:{names})\.weight")
    for names in ("[qkv]_proj", "gate_proj|up_proj|w1|w3", "q_a_proj|kv_a_proj_with_mqa")
]
_REPEATED = re.compile(r"\.\d+\.")


def module_name(tensor: str) -> str:
    """The name of the layer that a weight belongs to."""
    return tensor.removesuffix(".weight")


def is_kept_by_name(module: str) -> bool:
    """Whether a transformers module is a router, a head or part of a vision or audio tower."""
    return any(pattern.search(module.lower()) for pattern in (_ROUTER, _HEAD, _TOWER))


def fused_siblings(tensors: Iterable[TensorInfo]) -> list[list[TensorInfo]]:
    """The groups of layers that runtimes merge into one: q, k and v; gate and up."""
    groups = defaultdict(list)
    for info in tensors:
        for number, pattern in enumerate(_FUSED):
            if found := pattern.fullmatch(info.name):
                groups[number, found[1]].append(info)
    return [group for group in groups.values() if len(group) > 1]


def assign_roles(checkpoint: Checkpoint) -> dict[str, Role]:
    tensors, config = checkpoint.tensors, checkpoint.config
    conv1d = any(map(_is_conv1d, tensors.values()))
    text_config = (config or {}).get("text_config")
    sizes = [part.get("vocab_size") for part in (config, text_config) if isinstance(part, dict)]
    multimodal = bool({"vision_config", "audio_config"} & (config or {}).keys())

    def role(info: TensorInfo) -> Role:
        module = module_name(info.name).lower()
        if info.dtype not in LARGEST_VALUE:
            return Role.NOT_FLOAT
        if info.size == 0:
            return Role.EMPTY
        if len(info.shape) < 2:
            return Role.NORM if _NORM.search(module) else Role.VECTOR
        if len(info.shape) > 2:
            return Role.FUSED_EXPERTS if re.search("expert|moe", module) else Role.OTHER
        # In a model only modules have ".weight"; a bare file may name its matrices anyhow.
        if config is not None and not info.name.endswith(".weight"):
            return Role.OTHER
        for pattern, found in (
            (_ROUTER, Role.ROUTER),
            (_HEAD, Role.HEAD),
            (_EMBEDDING, Role.EMBEDDING),
        ):
            if pattern.search(module):
                return found
        if _NORM.search(module.rpartition(".")[2]):
            return Role.NORM
        if info.shape[0] in sizes and not _REPEATED.search(info.name):
            return Role.EMBEDDING
        if multimodal and _TOWER.search(module):
            return Role.TOWER
        return Role.CONV1D if conv1d and _CONV1D.search(module) else Role.LINEAR

    return {name: checkpoint.roles.get(name) or role(info) for name, info in tensors.items()}


def _is_conv1d(info: TensorInfo) -> bool:
    """Other models use GPT-2's names for plain linear layers, whose shapes are the reverse."""
    widening = module_name(info.name).rpartition(".")[2] in ("c_attn", "c_fc")
    return widening and len(info.shape) == 2 and info.shape[1] > info.shape[0]


def tied_head(checkpoint: Checkpoint, roles: dict[str, Role]) -> tuple[str, str | None] | None:
    """The embedding that the output head shares, and the head's own copy if one is stored."""
    tied = (checkpoint.config or {}).get("tie_word_embeddings")
    embeddings = [checkpoint.tensors[name] for name in roles if roles[name] is Role.EMBEDDING]
    if checkpoint.config is None or tied is False or not embeddings:
        return None
    embedding = max(embeddings, key=lambda info: info.size)
    for name, info in checkpoint.tensors.items():
        if roles[name] is Role.HEAD and (info.shape, info.dtype) == (
            embedding.shape,
            embedding.dtype,
        ):
            return (embedding.name, name) if tied else None
    return embedding.name, None
