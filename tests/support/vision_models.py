"""Random vision-language models, and what transformers makes of a picture."""

from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image

import gguf_models


class Kind(NamedTuple):
    tokenizer: str
    markers: list[str]  # The first stands for an embedding, and llama.cpp adds the others.
    text: dict
    vision: dict
    outer: dict
    processor: tuple[str, dict]
    picture: tuple[int, int]  # Neither library resizes a picture of this height and width.


_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_SIGLIP = _SIZES | {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}, **_COLOURS}
_ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IDEFICS = Kind(
    "smollm",
    ["<image>", "<fake_token_around_image>", "<global-img>", *_ROWS],
    {"model_type": "llama"},
    _SIGLIP,
    {"scale_factor": 4, "pad_token_id": 0},
    ("Idefics3", _TILES),
    (32, 32),
)
_ROPE = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": [2, 3, 3]}
_QWEN = Kind(
    "qwen2",
    ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    {"rope_parameters": _ROPE},
    {"depth": 2, "num_heads": 2, "embed_dim": 32, "hidden_size": 64},
    {},
    ("Qwen2VL", {}),
    (140, 168),
)
_QWEN_VISION = {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 64, "num_heads": 2}
_QWEN3 = _QWEN._replace(
    text={"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]}, "head_dim": 16},
    vision=_QWEN_VISION | {"depth": 3, "num_position_embeddings": 64},
    processor=("Qwen2VL", {"patch_size": 16, **_COLOURS}),
    picture=(128, 128),
)
_DEEP = _QWEN3._replace(
    text=_QWEN3.text | {"num_hidden_layers": 3},
    vision=_QWEN3.vision | {"deepstack_visual_indexes": [1, 2]},
)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = {"shared_expert_intermediate_size": 32}
_DELTA = {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
_DELTA |= {"num_hidden_layers": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_HYBRID = _QWEN3._replace(tokenizer="qwen35", text=_QWEN3.text | _DELTA | {"head_dim": 64})
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
_CLIPPED = {"use_clipped_linears": True, "standardize": True, "position_embedding_size": 16}
KINDS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS._replace(processor=("SmolVLM", _TILES)),
    "gemma3": Kind(
        "gemma",
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        {"head_dim": 32, "query_pre_attn_scalar": 32, "num_hidden_layers": 6},
        _SIGLIP,
        {"mm_tokens_per_image": 16},
        ("Gemma3", {"size": {"height": 32, "width": 32}}),
        (32, 32),
    ),
    "gemma4": Kind(
        "gemma",
        ["<|image|>", "<|image>", "<image|>"],
        _GEMMA4 | {"use_bidirectional_attention": "vision", "pad_token_id": 3},
        _SIZES | _CLIPPED | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16},
        {},
        ("Gemma4", {"do_resize": False, "max_soft_tokens": 70}),
        (96, 144),
    ),
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN._replace(
        vision=_QWEN_VISION | {"depth": 4, "fullatt_block_indexes": [1, 3]},
        outer={"tie_word_embeddings": True},
    ),
    "qwen3_vl": _DEEP,
    "qwen3_vl_moe": _DEEP._replace(text=_DEEP.text | _EXPERTS),
    "qwen3_5": _HYBRID,
    "qwen3_5_moe": _HYBRID._replace(text=_HYBRID.text | _EXPERTS | _SHARED),
}


def _processor(kind):
    name, settings = KINDS[kind].processor
    return getattr(hf, f"{name}ImageProcessorPil")(**settings)


def write_model(folder, kind, dtype="float16"):
    own = KINDS[kind]
    if own.tokenizer == "gemma":
        words = gguf_models.write_gemma_tokenizer(folder)
    else:
        words = gguf_models.write_byte_level(folder, own.tokenizer)
    words.add_tokens(own.markers, special_tokens=True)
    words.save_pretrained(folder)
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    text = gguf_models.SIZES | ids | {"vocab_size": len(words), "max_position_embeddings": 512}
    config = hf.AutoConfig.for_model(
        kind, text_config=text | own.text, vision_config=own.vision, **own.outer
    )
    config.image_token_id = words.convert_tokens_to_ids(own.markers[0])
    model = gguf_models.randomized(hf.AutoModelForImageTextToText.from_config(config), 64)
    for name, values in model.named_buffers():
        if name.endswith(("_min", "_max", "std_bias", "std_scale")):
            # Layers that take one input have the same bounds for it, which llama.cpp relies on.
            own = values.fill_(1.5) if ".input_" in name else values.uniform_(1, 2)
            own.mul_(-1 if name.endswith("_min") else 1)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    _processor(kind).save_pretrained(folder)
    return folder


def picture(kind):
    return np.random.default_rng(0).integers(0, 256, (*KINDS[kind].picture, 3), np.uint8)


def see(folder, kind, seen):
    """Return the picture's embeddings and the last logits, for the tokens that llama.cpp saw."""
    tokens = seen["tokens"]
    model = hf.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    inputs = dict(_processor(kind)(Image.fromarray(picture(kind)), return_tensors="pt"))
    inputs = {key: value for key, value in inputs.items() if key.startswith(("pixel_", "image_"))}
    is_image = torch.tensor(tokens)[None] < 0
    ids = torch.tensor(tokens)[None].masked_fill(is_image, model.config.image_token_id)
    if kind in ("idefics3", "smolvlm"):  # llama.cpp gives even a single tile its overview too.
        inputs = {key: torch.cat([value, value], 1) for key, value in inputs.items()}
    else:
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = is_image.long()
    if kind == "gemma4":
        # Some releases of llama.cpp normalize after the projection, so only directions compare.
        lengths = torch.tensor(seen["embeddings"]).norm(dim=-1, keepdim=True)
        model.model.embed_vision.register_forward_hook(
            lambda _, __, out: out / out.norm(dim=-1, keepdim=True) * lengths
        )
    given = {}
    text_model = getattr(model.model, "text_model", None) or model.model.language_model
    text_model.register_forward_pre_hook(lambda _, __, own: given.update(own), with_kwargs=True)
    with torch.no_grad():
        logits = model(input_ids=ids, **inputs).logits[0, -1]
    parts = [given["inputs_embeds"][is_image], *(given.get("deepstack_visual_embeds") or ())]
    return torch.cat(parts, -1).numpy(), logits.numpy()
