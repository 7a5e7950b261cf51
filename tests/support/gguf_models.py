"""Random models with tokenizers of each kind, and what transformers makes of them."""

import io
import json
import random

import sentencepiece
import tokenizers
import torch
import transformers as hf
from tokenizers import pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter

PLAIN = (
    "The keeper's lamp wasn't lit; we'll row out at 10:45, and THEY'RE bringing 1234567 oars.\n\n"
    "def tide(hour):\r\n\tif hour >= 12:  return [3.14, -0.5]   # ebb/flow\n"
    "Zwölf Boxkämpfer, ¿señor? Съешь ещё булок. Καλημέρα κόσμε. "
    "東京の天気は晴れです。안녕하세요 مرحبا ١٢٣ Ⅷ ½ ﬁ 🦙👩\u200d🚀 a\u00a0b\u2003c   \n end"
)
VARIED = f"{PLAIN} नमस्ते สวัสดี iPhoneÉclair \x07 \U00010348"
PROSE = (
    "The river rises in the northern hills and flows south through a wide valley before it reaches "
    "the sea. For centuries the people who lived along its banks depended on it for water, fish "
    "and trade. In the spring, when the snow melts, the river often floods the fields, and leaves "
    "behind a layer of rich soil. The first bridge was built of wood in 1642, and was replaced by "
    "a stone one after a fire. Today the old town is a popular place for visitors, who come to see "
    "the market, the church and the museum of local history. A railway connects it to the capital, "
    "which is about two hours away. Most of the factories closed in the last century, and many of "
    "the buildings have since been turned into homes, shops and schools.\n"
)
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": None,
}
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# These are as in the tokenizer.json of gpt-oss and of DeepSeek-V3, which has raw line breaks.
_GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_DEEPSEEK = (
    "\\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


def write_byte_level(folder, kind):
    """Its merges cross every boundary, so that only the right pre-tokenizer gives its ids."""
    unsplit = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = unsplit
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=unsplit.alphabet())
    pieces = [VARIED[start : start + 3] for start in range(len(VARIED))]
    tokenizer.train_from_iterator([*pieces, *PROSE.split()], trainer)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>"])

    plain = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind == "gpt2":
        tokenizer.pre_tokenizer = plain
    elif kind == "smollm":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), plain])
    elif kind == "deepseek":
        splits = [pre_tokenizers.Split(tokenizers.Regex(own), "isolated") for own in _DEEPSEEK]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, unsplit])
    elif kind in ("qwen2", "qwen35"):
        theirs = (hf.Qwen2Tokenizer if kind == "qwen2" else hf.Qwen3_5Tokenizer)().backend_tokenizer
        tokenizer.normalizer, tokenizer.pre_tokenizer = theirs.normalizer, theirs.pre_tokenizer
    else:
        pattern = tokenizers.Regex(
            {"tekken": _TEKKEN, "gpt4o": _GPT4O}.get(kind, TikTokenConverter().pattern)
        )
        is_inverted = kind == "olmo2"
        split = pre_tokenizers.Split(pattern, "removed" if is_inverted else "isolated", is_inverted)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, unsplit])
        tokenizer.model.ignore_merges = kind not in ("smollm3", "olmo2")
    if kind in ("llama3", "tekken"):
        start = [("<|im_start|>", tokenizer.token_to_id("<|im_start|>"))]
        frame = processors.TemplateProcessing("<|im_start|> $A", special_tokens=start)
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), frame])
    wrapped = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        chat_template=TEMPLATE,
    )
    wrapped.save_pretrained(folder)
    return wrapped


def write_sentence_piece(folder, **options):
    """``tokenizer.model`` as Llama 2's was trained, and transformers' conversion beside it."""
    model = io.BytesIO()
    usual = {
        "model_type": "bpe",
        "vocab_size": 600,
        "hard_vocab_limit": False,
        "byte_fallback": True,
        "character_coverage": 0.98,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "split_digits": True,
    }
    lines = iter([*VARIED.splitlines(), PROSE.strip()])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, num_threads=1, minloglevel=2, **usual | options
    )
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    if not options:
        tokenizer = hf.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
        tokenizer.save_pretrained(folder)
        return tokenizer


def write_gemma_tokenizer(folder):
    """Gemma's puts no space before a text, and names its special tokens otherwise."""
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3}
    write_sentence_piece(folder, add_dummy_prefix=False, **names)
    tokenizer = hf.GemmaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_model(
    folder,
    kind="llama",
    tokenizer="smollm",
    dtype=torch.bfloat16,
    wrapper=None,
    fused=False,
    **config,
):
    """``wrapper`` has the type and the settings of a model that holds this one beside a tower."""
    if tokenizer == "sentencepiece":
        words = write_sentence_piece(folder)
    elif tokenizer == "gemma":
        words = write_gemma_tokenizer(folder)
    else:
        words = write_byte_level(folder, tokenizer)
    ids = {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    sizes = SIZES | ids | {"vocab_size": len(words) + 5} | config
    if kind in ("gemma3n_text", "gemma4_text"):  # Gemma 3n's last tokens have no further inputs.
        sizes["vocab_size_per_layer_input"] = sizes["vocab_size"] - 3 * (kind == "gemma3n_text")
    settings, loader = hf.AutoConfig.for_model(kind, **sizes), hf.AutoModelForCausalLM
    if wrapper:
        settings = hf.AutoConfig.for_model(text_config=settings.to_dict(), **wrapper)
        loader = hf.AutoModelForImageTextToText
    model = randomized(loader.from_config(settings), sizes["hidden_size"])
    model.to(dtype).save_pretrained(folder, save_original_format=not fused)
    return folder


def randomized(model, width):
    """Every parameter is random, and large enough for a misplaced one to show."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.normal_(is_gain, 0.3 if parameter.ndim == 1 else width**-0.5)
        # Gemma 3n does not scale its scores, and its 25 layers would magnify every rounding.
        if "q_norm" in name and model.config.model_type.startswith("gemma3n"):
            parameter.data /= 4
        if name.endswith("sinks"):  # A sink must rival the scores of a whole window.
            parameter.data *= 10
    for name, buffer in model.named_buffers():
        if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
            buffer.normal_(name.endswith("scalar"), 0.2)
    return model


def write_text(path):
    words = PROSE.split()
    path.write_text(PROSE + " ".join(random.Random(0).choices(words, k=900)), encoding="utf-8")
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def source_scores(folder, tokens):
    """The perplexity and log-probabilities of the tokens that llama-perplexity scores."""
    has_vision = hasattr(hf.AutoConfig.from_pretrained(folder), "vision_config")
    loader = hf.AutoModelForImageTextToText if has_vision else hf.AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=torch.float32).eval()
    tokens, half = torch.tensor(tokens).long(), tokens.shape[1] // 2
    for start in hf.AutoTokenizer.from_pretrained(folder).encode(""):
        tokens[:, 0] = start
    with torch.no_grad():
        logs = model(tokens).logits[:, half:-1].log_softmax(-1)
    return logs.gather(2, tokens[:, half + 1 :, None]).mean().neg().exp().item(), logs.numpy()
