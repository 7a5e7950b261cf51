"""The vision towers that llama.cpp runs, by the type of the model that holds one."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gguf import GGUFWriter, VisionProjectorType

from anyquant_plugins.models.formats.gguf.config_values import JsonValues


class Settings(NamedTuple):
    """A model's config, its tower's and its image processor's, and the sizes of the tower."""

    model: JsonValues
    vision: JsonValues
    processor: JsonValues
    layers: int
    width: int
    image_size: int
    patch_size: int


@dataclass(frozen=True)
class Tower:
    """One kind of tower. Its widths are those of its tensors.

    Attributes:
        projector: llama.cpp's name for it.
        renames: substitutions that give its tensors, and no others, a name that the gguf package
            knows. Each is applied in turn to the name without a leading ``model.``.
        needs: the tensors outside the blocks that llama.cpp cannot do without.
        defaults: the values that transformers uses for keys that the tower's config lacks.
        add_settings: a function that adds the metadata that only this kind has.
        keys: the config's own names for the usual keys.
        pixels: the values that transformers uses for keys that the image processor's config lacks.
        splits_attention: whether llama.cpp wants queries, keys and values as three tensors.
    """

    projector: str
    renames: Mapping[str, str]
    needs: tuple[str, ...]
    defaults: Mapping[str, Any]
    add_settings: Callable[[GGUFWriter, Settings], None]
    keys: Mapping[str, str] = field(default_factory=dict)
    pixels: Mapping[str, Any] = field(default_factory=lambda: {"image_mean": 0.5, "image_std": 0.5})
    splits_attention: bool = False


def _add_idefics(writer: GGUFWriter, settings: Settings) -> None:
    processor = settings.processor
    if processor.section("max_image_size").count("longest_edge", 364) != settings.image_size:
        processor.refuse("a max_image_size other than the tower's image size")
    longest = processor.section("size").count("longest_edge", 4 * 364)
    is_split = processor.flag("do_image_splitting", True)
    writer.add_vision_preproc_image_size(longest if is_split else settings.image_size)
    writer.add_vision_projector_scale_factor(settings.model.count("scale_factor", 2))


def _add_gemma3(writer: GGUFWriter, settings: Settings) -> None:
    side = math.isqrt(settings.model.count("mm_tokens_per_image", 256))
    writer.add_vision_projector_scale_factor(settings.image_size // settings.patch_size // side)


def _add_gemma4(writer: GGUFWriter, settings: Settings) -> None:
    vision = settings.vision
    vision.section("rope_parameters").require("rope_theta", 100)
    vision.require("num_key_value_heads", heads := vision.count("num_attention_heads"))
    vision.require("head_dim", settings.width // heads)
    writer.add_vision_projector_scale_factor(vision.count("pooling_kernel_size", 3))


def _add_qwen2(writer: GGUFWriter, settings: Settings) -> None:
    settings.vision.section("rope_parameters").require("rope_theta", 10000)
    settings.vision.require("spatial_merge_size", 2)
    writer.add_vision_spatial_merge_size(2)


def _add_qwen2_5(writer: GGUFWriter, settings: Settings) -> None:
    _add_qwen2(writer, settings)
    vision, key = settings.vision, "fullatt_block_indexes"
    vision.require("window_size", 112)
    period = settings.layers // max(len(vision.items(key)), 1)
    if not period or vision.items(key) != list(range(period - 1, settings.layers, period)):
        vision.refuse(f"{key} at uneven intervals")
    writer.add_vision_n_wa_pattern(period)


def _add_qwen3(writer: GGUFWriter, settings: Settings) -> None:
    _add_qwen2(writer, settings)
    tapped = settings.vision.items(DEEPSTACK)
    if tapped != [layer for layer in range(settings.layers) if layer in tapped]:
        settings.vision.refuse(f"{DEEPSTACK} out of order")
    writer.add_vision_is_deepstack_layers([layer in tapped for layer in range(settings.layers)])


DEEPSTACK = "deepstack_visual_indexes"
_SIGLIP = {"num_hidden_layers": 12, "hidden_act": "gelu_pytorch_tanh"}
_SIGLIP_NEEDS = ("v.patch_embd.bias", "v.position_embd.weight", "v.post_ln.weight")
_IDEFICS = Tower(
    VisionProjectorType.IDEFICS3,
    {r"^(?=vision_model\.|connector\.)": "model."},
    (*_SIGLIP_NEEDS, "mm.model.fc.weight"),
    _SIGLIP | {"num_attention_heads": 16},
    _add_idefics,
)
_GEMMA3 = Tower(
    VisionProjectorType.GEMMA3,
    {
        # The model does not use SigLIP's pooling head.
        r"^vision_tower\.(vision_model\.)?(?=embed|encoder|post)": "vision_tower.vision_model.",
        r"^multi_modal_projector\.mm_(input_projection|soft_emb_norm).weight": r"mm.\1.weight",
    },
    (*_SIGLIP_NEEDS, "mm.input_projection.weight", "mm.soft_emb_norm.weight"),
    _SIGLIP | {"num_attention_heads": 12},
    _add_gemma3,
)
_GEMMA4 = Tower(
    VisionProjectorType.GEMMA4V,
    {
        r"^(?=vision_tower\.|embed_vision\.)": "model.",
        r"^model\.vision_tower\.encoder\.(.*?)(\.linear)?(\.\w+)$": r"vision_model.model.\1\3",
        r"^(model\.vision_tower\..*_table)$": r"\1.weight",
    },
    ("v.position_embd.weight", "mm.input_projection.weight"),
    {"num_hidden_layers": 16, "num_attention_heads": 12, "hidden_activation": "gelu_pytorch_tanh"},
    _add_gemma4,
    {"hidden_act": "hidden_activation", "layer_norm_eps": "rms_norm_eps"},
    {"do_normalize": False, "image_mean": 0, "image_std": 1},
)
_QWEN2 = Tower(
    VisionProjectorType.QWEN2VL,
    {r"^visual\.": "visual.", r"^visual\.merger\.mlp\.": "mm."},
    ("v.post_ln.weight", "mm.0.weight", "mm.0.bias", "mm.2.weight", "mm.2.bias"),
    {"depth": 32, "num_heads": 16, "hidden_act": "quick_gelu"},
    _add_qwen2,
    {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"},
    {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
    splits_attention=True,
)
_QWEN2_5 = replace(
    _QWEN2,
    projector=VisionProjectorType.QWEN25VL,
    defaults={**_QWEN2.defaults, "hidden_act": "silu", "fullatt_block_indexes": [7, 15, 23, 31]},
    add_settings=_add_qwen2_5,
)
_QWEN3_5 = replace(
    _QWEN2,
    projector=VisionProjectorType.QWEN3VL,
    renames={
        r"^visual\.(?=deepstack)": "model.visual.",
        r"^visual\.": "visual.",
        r"^visual\.merger\.norm": "v.post_ln",
        r"^visual\.merger\.linear_fc1": "mm.0",
        r"^visual\.merger\.linear_fc2": "mm.2",
    },
    needs=(*_QWEN2.needs, *_SIGLIP_NEEDS),
    defaults={"depth": 27, "num_heads": 16, "hidden_act": "gelu_pytorch_tanh"},
    add_settings=_add_qwen3,
    splits_attention=False,
)
_QWEN3 = replace(_QWEN3_5, defaults={**_QWEN3_5.defaults, DEEPSTACK: [8, 16, 24]})

TOWERS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2_5,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
}
