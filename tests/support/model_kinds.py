"""A tiny transformers model of each kind, and the inputs that `verify` gives it."""

import torch
import transformers as hf

BLOCKS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
WORDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = BLOCKS | {"image_size": 32, "patch_size": 8}
SEQ2SEQ = WORDS | {"d_model": 32, "decoder_start_token_id": 0}
WHISPER = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
MODELS = {
    "BertForMaskedLM": (BLOCKS | WORDS, "seeded token ids"),
    "NomicBertModel": (BLOCKS | WORDS, "seeded token ids"),
    "T5ForConditionalGeneration": (SEQ2SEQ | {"d_ff": 64, "num_layers": 1}, "seeded token ids"),
    "WhisperForConditionalGeneration": (SEQ2SEQ | WHISPER, "seeded audio features"),
    "Wav2Vec2ForCTC": (BLOCKS | {"conv_dim": [32] * 7}, "seeded audio"),
    "ViTMAEModel": (IMAGE, "a seeded image"),
    "ResNetForImageClassification": (
        {"embedding_size": 32, "hidden_sizes": [128, 128], "depths": [1, 1]},
        "a seeded image",
    ),
    "CLIPModel": (
        {"text_config": BLOCKS | WORDS, "vision_config": IMAGE},
        "a seeded image and seeded token ids",
    ),
    "LlavaForConditionalGeneration": (
        {"text_config": BLOCKS | WORDS, "vision_config": IMAGE, "image_token_index": 63},
        "a seeded image and seeded token ids",
    ),
    "MixtralForCausalLM": (
        BLOCKS | WORDS | {"num_local_experts": 4, "num_key_value_heads": 2},
        "seeded token ids",
    ),
}


def write_model(folder, name, config):
    torch.manual_seed(0)
    cls = getattr(hf, name)
    cls(cls.config_class(**config)).save_pretrained(folder)
    return folder
