"""Random language models with a tokenizer, for tests that need transformers."""

import random

import tokenizers
import torch
import transformers as hf

WORDS = ["<end>", "<unknown>", "user", "assistant", "é", *(f"w{number}" for number in range(59))]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"


def write_language_model(folder, kind="llama", auto=hf.AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    model = auto.from_config(hf.AutoConfig.for_model(kind, **SIZES | config))
    model.to(torch.bfloat16).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def write_text(path, count=600):
    path.write_text(" ".join(random.Random(0).choices(WORDS[4:], k=count)), encoding="utf-8")
    return path


def load_float32(folder):
    """Left packed until the first call: only so are activations and mixed schemes honoured."""
    model, found = hf.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    return model.eval()
