"""The naming conventions of transformers models. This module imports no model library."""

import re
from collections.abc import Mapping
from typing import Any

from anyquant.storage.layout import TensorInfo
from anyquant_plugins.models.libraries.transformers import fused
from anyquant_plugins.models.libraries.transformers.architecture import architecture_of
from anyquant_plugins.models.libraries.transformers.description import class_name, text_sections
from anyquant_plugins.models.policy.conventions import Conventions
from anyquant_plugins.models.policy.layers import Role, convolution_role, module_name

_HEAD = re.compile(
    # Any module on the path may say that it predicts, classifies or regresses.
    r"(^|[._])(?<!kernel_)(predict(or|ions?)?|pred|classifiers?|regress(or|ion))([._]|$)"
    r"|(^|[._])(heads?|(bbox|class|mask)_embed(der)?)(\.|$)"
    r"|(^|\.)(cls|score|embed_out|qa_outputs|vocab_projector)(\.|$)"
    r"|^(output|proj_out|output_projection)$|(^|\.)(output_layer|pooler\.dense)$"
    # vLLM builds these projections, of embeddings and of multi-token prediction, in float.
    r"|(^|\.)((text|visual|language|embedding)_projection|eh_proj|mtp\.fc|mtp_linear_proj(\.\d+)?"
    r"|mtp_layers\.\d+\.input_proj)$"
)
_EMBEDDING = re.compile(
    r"embed|(^|[._])(embs?|wte|wpe)([._]|$)|(^|\.)shared$|_attention_bias$|codebook"
)
_ROUTER = re.compile(
    r"(^|\.)(gate|\w*_expert_gate|\w*router\w*(\.\w+)?|gate\.wg|\w*res_proj"
    r"|indexer\.(wk|weights_proj))$"
)
_TOWER = re.compile(r"(^|\.)(vision_\w+|visual|audio_tower|\w*_projector|connector|qformer|mlp1)\.")
_NORM = re.compile(r"norm|(^|\.)ln(_|\d|$|\.)")
_CONV1D = re.compile(r"(^|\.)(c_attn|c_fc|c_proj|q_attn)$")
_NEVER_TIED = re.compile(r"position|per_layer|(^|\.)wpe\.")
_OTHER_LIBRARIES = {"_diffusers_version", "pretrained_cfg"}
_REPEATED = re.compile(r"\.\d+\.")
# How compressed-tensors, block FP8, GPTQ, AWQ and bitsandbytes name a quantized layer's parts.
_QUANTIZED_PART = re.compile(r"\.(weight_packed|weight_scale(_inv)?|qweight|SCB|weight\.absmax)$")
_MODEL_FILE = re.compile(
    r"pytorch_model.*\.(bin|json)|(\w+_)?config\.json|tokenizer\.\w+|vocab\.\w+|merges\.txt"
    r"|\w*tokens(_map)?\.json|chat_template\.\w+|spiece\.model"
)
_LOADED_FILE = re.compile(
    r"((generation|adapter|preprocessor|tokenizer)_config|tokenizer|special_tokens_map|added_tokens"
    r"|vocab|chat_template)\.json|(vocab|merges)\.txt|(tokenizer|spiece)\.model|chat_template\.jinja"
)


class TransformersConventions(Conventions):
    """Infers the roles of tensors and files from the names that transformers gives them."""

    def module_role(self, module: str, config: Mapping[str, Any]) -> Role | None:
        module = module.lower()
        if _ROUTER.search(module):
            return Role.ROUTER
        if _HEAD.search(module):
            return Role.HEAD
        is_multimodal = "vision_config" in config or "audio_config" in config
        return Role.TOWER if is_multimodal and _TOWER.search(module) else None

    def tensor_roles(
        self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any] | None
    ) -> dict[str, Role]:
        has_conv1d = any(map(_is_conv1d, tensors.values()))
        vocabulary_sizes = [part.get("vocab_size") for part in text_sections(config or {})]
        known = architecture_of(tensors, config).tensors

        def role(info: TensorInfo) -> Role | None:
            if info.name in known:
                return self._refined(known[info.name].role, info, config or {})
            module = module_name(info.name).lower()
            if len(info.shape) < 2:
                return Role.NORM if _NORM.search(module) else None
            if len(info.shape) > 2:
                is_stack = len(info.shape) == 3 and re.search("expert|moe", module)
                return Role.FUSED_EXPERTS if is_stack else None
            # A model's layer weights end in ".weight". A file without a config may use any names.
            if config is not None and not info.name.endswith(".weight"):
                return Role.OTHER
            named = self.module_role(module, config or {})
            if named in (Role.ROUTER, Role.HEAD):
                return named
            if _EMBEDDING.search(module):
                return Role.EMBEDDING
            if _NORM.search(module.rpartition(".")[2]):
                return Role.NORM
            if info.shape[0] in vocabulary_sizes and not _REPEATED.search(info.name):
                return Role.EMBEDDING
            return named or (Role.CONV1D if has_conv1d and _CONV1D.search(module) else None)

        return {name: inferred for name, info in tensors.items() if (inferred := role(info))}

    def _refined(self, role: Role, info: TensorInfo, config: Mapping[str, Any]) -> Role:
        """A module's class does not say whether it is a head, a router or part of a tower."""
        if role in (Role.EMBEDDING, Role.OTHER):
            return role
        if named := self.module_role(module_name(info.name), config):
            return named if len(info.shape) == 2 and role is not Role.CONV1D else Role.OTHER
        return convolution_role(info.original_shape) if role is Role.CONVOLUTION else role

    def tied_head(
        self,
        tensors: Mapping[str, TensorInfo],
        roles: Mapping[str, Role],
        config: Mapping[str, Any],
    ) -> tuple[str, str] | None:
        is_tied = architecture_of(tensors, config).ties_head(config)
        embeddings = [tensors[name] for name in roles if roles[name] is Role.EMBEDDING]
        embeddings = [info for info in embeddings if not _NEVER_TIED.search(info.name)]
        if is_tied is False or not embeddings:
            return None
        embedding = max(embeddings, key=lambda info: info.size)
        for name, info in tensors.items():
            is_alike = (info.shape, info.dtype) == (embedding.shape, embedding.dtype)
            if roles[name] is Role.HEAD and is_alike:
                return (embedding.name, name) if is_tied else None
        return embedding.name, "lm_head.weight"

    def rebuilt_buffers(
        self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]
    ) -> list[str]:
        known = architecture_of(tensors, config)
        # A checkpoint's own code may load any tensor, whatever its model type.
        if "auto_map" in config or known.doubt or not known.parts:
            return []
        agreed = set.intersection(*(set(part.rebuilt) for part in known.parts))
        endings = tuple(f".{ending}" for ending in agreed)
        return [name for name in tensors if f".{name}".endswith(endings)]

    def fused_layer(self, weight: str) -> str | None:
        return fused.fused_layer(weight)

    def is_quantized_part(self, tensor: str) -> bool:
        return _QUANTIZED_PART.search(tensor) is not None

    def is_model_file(self, name: str) -> bool:
        return _MODEL_FILE.fullmatch(name) is not None

    def is_loaded_file(self, name: str) -> bool:
        return _LOADED_FILE.fullmatch(name) is not None

    def rotates_freely(self, config: Mapping[str, Any]) -> bool:
        is_causal = (class_name(config) or "").endswith("ForCausalLM")
        return is_causal and config.get("tie_word_embeddings") is False

    def default_format(self, config: Mapping[str, Any]) -> str | None:
        # Another library's config is left to its own conventions, whichever are asked first.
        is_foreign = "model_type" not in config and config.keys() & _OTHER_LIBRARIES
        return None if is_foreign else "compressed-tensors"


def _is_conv1d(info: TensorInfo) -> bool:
    """Return whether the tensor is a weight of GPT-2's Conv1D, stored as (inputs, outputs).

    Other models give the same names to linear layers. These two layers have more outputs than
    inputs, so the shape tells the kinds apart.
    """
    widening = module_name(info.name).rpartition(".")[2] in ("c_attn", "c_fc")
    return widening and len(info.shape) == 2 and info.shape[1] > info.shape[0]


CONVENTIONS = TransformersConventions()
