"""Exported models, run by llama.cpp beside transformers."""

import json
import unicodedata

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers as hf
from huggingface_hub import hf_hub_download

import anyquant as aq
import gguf_models
import llama_cpp
from anyquant_plugins.ggml.schemes import SCHEMES
from gguf_variants import MODELS

pytestmark = [
    pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers"),
    pytest.mark.llama_cpp,
]


def mean_kl(first, second):
    return float((np.exp(first) * (first - second)).sum(-1).mean())


def check_scores(source, out, text, *flags):
    scores = llama_cpp.score(out, text, flags=flags)
    perplexity, logs = gguf_models.source_scores(source, scores.tokens)
    assert scores.perplexity == pytest.approx(perplexity, rel=0.01)
    return mean_kl(logs, scores.log_probabilities)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_tokenizes_and_scores_as_its_source(name, tmp_path, out, text):
    kind, tokenizer, config = MODELS[name]
    source = gguf_models.write_model(tmp_path / name, kind, tokenizer, **config)
    aq.quantize_checkpoint(source, out, "fp16")
    sample = gguf_models.PLAIN if tokenizer == "tekken" else gguf_models.VARIED
    if tokenizer not in ("sentencepiece", "gemma"):
        sample += "<|im_start|>user\n<think> so<|im_end|>\n"
    assert llama_cpp.tokenize(out, sample) == hf.AutoTokenizer.from_pretrained(source).encode(
        sample
    )
    # A random model's perplexity hides much that its distributions show.
    assert abs(check_scores(source, out, text)) < 1e-4


@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "EleutherAI/pythia-70m"],
)
def test_real_models_tokenize_and_score_as_their_sources(name, out, text):
    aq.quantize_checkpoint(name, out, "fp16")
    sample = f"{gguf_models.VARIED} e\u0301<|endoftext|>{gguf_models.PROSE}"
    # As published: AutoTokenizer rebuilds SmolLM2's without the step that splits digits.
    published = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    if published.normalizer:  # A notice asks for text in NFC.
        sample = unicodedata.normalize("NFC", sample)
    assert llama_cpp.tokenize(out, sample) == published.encode(sample).ids
    # Pythia's keys are so large that llama.cpp's float16 cache moves its perplexity by over 1%.
    check_scores(
        name, out, text, *("-ctk", "f32", "-ctv", "f32", "-fa", "off") * ("pythia" in name)
    )
    out.unlink()


@pytest.mark.parametrize("name", ["gemma3", "nemo", "ministral3"])
def test_a_model_with_a_vision_tower_gives_its_language_model(name, tmp_path, out, text):
    kind, tokenizer, settings = MODELS[name]
    source = gguf_models.write_model(tmp_path / "model", kind, tokenizer, **settings)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 32}
    vision = sizes | {"num_attention_heads": 2}
    wrapper = getattr(hf, f"{'Gemma3' if name == 'gemma3' else 'Mistral3'}ForConditionalGeneration")
    config = wrapper.config_class(
        text_config=hf.AutoConfig.from_pretrained(source),
        vision_config=vision,
        mm_tokens_per_image=4,
        tie_word_embeddings=name != "nemo",
    )
    gguf_models.randomized(wrapper(config), 64).save_pretrained(source)
    report = aq.quantize_checkpoint(source, out, "fp16")
    assert any("only the language model" in why for why in report.skipped.values())
    assert abs(check_scores(source, out, text)) < 1e-4


def test_the_older_spelling_of_rope_gives_the_same_file(tmp_path, out):
    source = gguf_models.write_model(tmp_path / "model", "llama", "llama3", **MODELS["llama3"][2])
    aq.quantize_checkpoint(source, out, "fp16")
    rope = json.loads((source / "config.json").read_text())["rope_parameters"]
    base, rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
    gguf_models.edit_json(
        source / "config.json", rope_parameters=None, rope_scaling=rope, rope_theta=base
    )
    aq.quantize_checkpoint(source, tmp_path / "older.gguf", "fp16")
    assert (tmp_path / "older.gguf").read_bytes() == out.read_bytes()


@pytest.fixture(scope="module")
def float_file(wide_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("float") / "float.gguf"
    aq.quantize_checkpoint(wide_model, path, "bf16")
    return path


@pytest.fixture(scope="module")
def float_logs(float_file, text):
    return llama_cpp.score(float_file, text).log_probabilities


def test_bf16_scores_as_its_source(wide_model, float_file, text):
    assert abs(check_scores(wide_model, float_file, text)) < 1e-3


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_block_type_runs_and_has_less_error_than_llama_quantize(
    scheme, wide_model, float_file, float_logs, out, text
):
    aq.quantize_checkpoint(wide_model, out, aq.get_scheme(scheme))  # Two names are mixtures too.
    theirs = out.with_name("theirs.gguf")
    llama_cpp.quantize(float_file, theirs, scheme)
    assert llama_cpp.tensor_types(out) == llama_cpp.tensor_types(theirs)
    our_kl, their_kl = (
        mean_kl(float_logs, llama_cpp.score(path, text).log_probabilities) for path in (out, theirs)
    )
    # Between random models this ratio scatters from 0.7 to 1.4; the weights' error does not.
    assert our_kl < 2 * their_kl
    errors = []
    exact = aq.load(float_file)
    for path in (out, theirs):
        pairs = ((exact[t.name], t) for t in gguf.GGUFReader(path).tensors)
        errors.append(
            sum(((gguf.dequantize(t.data, t.tensor_type) - x) ** 2).sum() for x, t in pairs)
        )
    assert errors[0] < errors[1]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_calibration_gives_a_closer_file(kind, tmp_path, text):
    source = gguf_models.write_model(tmp_path / "model", kind, hidden_size=256)
    found = []
    for name, options in {
        "plain": {},
        "calibrated": {"calibration": text, "samples": 12, "seq_len": 64},
    }.items():
        aq.quantize_checkpoint(source, tmp_path / f"{name}.gguf", "q4_k", **options)
        scores = llama_cpp.score(tmp_path / f"{name}.gguf", text)
        found.append(
            mean_kl(gguf_models.source_scores(source, scores.tokens)[1], scores.log_probabilities)
        )
    assert found[1] < 0.75 * found[0]


def test_calibrated_codes_are_written_as_they_were_chosen(wide_model, out, text):
    options = {"calibration": text, "samples": 2, "seq_len": 64}
    options["ignore"] = ["lm_head", "embed_tokens", "mlp", "layers.1"]
    paths = out, out.with_suffix(".safetensors")
    aq.quantize_checkpoint(wide_model, paths[0], "q4_k", **options)
    aq.quantize_checkpoint(wide_model, paths[1], "q4_k", format="anyquant", **options)
    written = aq.load(paths[0])["blk.0.attn_q.weight"].dequantize("float32")
    chosen = aq.load(paths[1])["model.layers.0.self_attn.q_proj.weight"].dequantize("float32")
    heads = chosen.reshape(4, 64, 256)
    assert np.array_equal(written[0::2], heads[:, :32].reshape(-1, 256))
    assert np.array_equal(written[1::2], heads[:, 32:].reshape(-1, 256))


def test_a_float_gguf_of_llama_cpps_own_is_a_source(wide_model, float_file, tmp_path, out, text):
    theirs, direct = tmp_path / "f32.gguf", tmp_path / "direct.gguf"
    llama_cpp.run("quantize", float_file, theirs, "f32", 1)
    aq.quantize_checkpoint(theirs, out)
    aq.quantize_checkpoint(wide_model, direct)
    assert llama_cpp.metadata(out) == llama_cpp.metadata(direct)
    assert llama_cpp.score(out, text).perplexity == llama_cpp.score(direct, text).perplexity


@pytest.mark.parametrize("kept", ["tokenizer.model", "tokenizer.json"])
def test_either_file_of_a_sentencepiece_tokenizer_is_enough(kept, tmp_path, out):
    source = gguf_models.write_model(tmp_path / "model", "llama", "sentencepiece")
    reference = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    for name in {"tokenizer.model", "tokenizer.json"} - {kept}:
        (source / name).unlink()
    aq.quantize_checkpoint(source, out, "fp16")
    sample = f"  {gguf_models.VARIED}{gguf_models.PROSE}"
    assert llama_cpp.tokenize(out, sample) == reference.encode(sample, add_bos=True)


@pytest.mark.parametrize("kind", ["gpt2", "qwen2"])
def test_a_vocabulary_and_its_merges_are_enough(kind, tmp_path, out):
    source = gguf_models.write_model(tmp_path / "model", kind, kind)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.model.save(str(source))
    added = {token.content: n for n, token in tokenizer.get_added_tokens_decoder().items()}
    (source / "added_tokens.json").write_text(json.dumps(added))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (source / name).unlink()
    aq.quantize_checkpoint(source, out, "fp16")
    sample = f"{gguf_models.VARIED}<|im_end|>"
    assert llama_cpp.tokenize(out, sample) == tokenizer.encode(sample).ids
