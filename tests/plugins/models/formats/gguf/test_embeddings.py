"""Embedding models, run by llama-embedding beside transformers."""

import json

import numpy as np
import pytest
import torch
import transformers as hf

import anyquant as aq
import gguf_models
import llama_cpp
from anyquant_plugins.models.formats.gguf import llama_cpp as programs
from damage import assert_passes

pytestmark = [
    pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers"),
    pytest.mark.llama_cpp,
]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The keeper's lamp wasn't lit.", "Zwölf Boxkämpfer rowed out at 10:45, unhurriedly"]
POOLINGS = {
    "mean_tokens": lambda states: states.mean(0),
    "cls_token": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
}


def embeddings(path):
    flags = "--embd-normalize", -1, "--embd-output-format", "array", "-t", 1, "-c", 512, "-b", 512
    # The spare sentences keep the program running while it prints the first two.
    prompt = "-p", "\n".join(SENTENCES + ["a"] * 200)
    row = r"\[-?\d+\.\d{7}(,-?\d+\.\d{7})*\]"  # The program may print a piece twice.
    printed = llama_cpp.run_until(rf"\[{row},{row}", "embedding", "-m", path, *prompt, *flags)
    return np.array(json.loads(printed[0] + "]"))


def expected(source, pooling):
    model = hf.AutoModel.from_pretrained(source, dtype=torch.float32).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    with torch.no_grad():
        states = [model(**tokenizer(each, return_tensors="pt"))[0][0] for each in SENTENCES]
    return np.stack([POOLINGS[pooling](each) for each in states])


def write_encoder(folder, kind, modes, *more_modules):
    if kind == "bert":
        words = hf.AutoTokenizer.from_pretrained(MINILM)
        words.save_pretrained(folder)
    else:
        words = gguf_models.write_byte_level(folder, "qwen2")
    sizes = gguf_models.SIZES | {"vocab_size": len(words), "pad_token_id": 0}
    if kind == "modernbert":
        sizes |= {"num_hidden_layers": 4, "local_attention": 6, "local_rope_theta": 30.0}
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **sizes))
    gguf_models.randomized(model, sizes["hidden_size"]).save_pretrained(folder)
    steps = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(more_modules, "2")
    modules = [{"type": f"sentence_transformers.models.{x}", "path": y} for x, y in steps.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    flags = {f"pooling_mode_{each}": each in modes for each in (*POOLINGS, "max_tokens")}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags | {"include_prompt": True}))
    return folder


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("kind", "pooling"),
    [
        ("bert", "mean_tokens"),
        ("bert", "cls_token"),
        ("modernbert", "mean_tokens"),
        ("qwen3", "lasttoken"),
        ("qwen2", "lasttoken"),
    ],
)
def test_each_kind_embeds_as_its_source(kind, pooling, tmp_path, out):
    source = write_encoder(tmp_path / "model", kind, [pooling])
    aq.quantize_checkpoint(source, out, "fp16")
    assert relative_error(embeddings(out), expected(source, pooling)) < 0.005
    aq.quantize_checkpoint(source, out, "q4_k_m", force=True)
    assert_passes(source, out)


@pytest.mark.parametrize(("kind", "pooling"), [("bert", "mean_tokens"), ("qwen3", "lasttoken")])
def test_spare_sentences_change_no_embedding(kind, pooling, tmp_path, out, monkeypatch):
    source = write_encoder(tmp_path / "model", kind, [pooling])
    aq.quantize_checkpoint(source, out, "fp16")
    monkeypatch.setattr(programs, "_SPARE_SENTENCES", (1024, 4096))
    assert relative_error(programs.embed(out, SENTENCES), expected(source, "mean_tokens")) < 0.005


def test_output_that_is_cut_short_or_repeated_is_asked_for_again(out, monkeypatch):
    outputs = iter([b"[[1.5,2.5],[3.5", b"[[1.5,2.52.5],[3.5,4.5]]", b"[[1.5,2.5],[3.5,4.5],[6"])
    monkeypatch.setattr(programs, "_run", lambda *_: (next(outputs), ""))
    assert programs.embed(out, SENTENCES).tolist() == [[1.5, 2.5], [3.5, 4.5]]


def test_a_real_model_tokenizes_and_embeds_as_its_source(out):
    aq.quantize_checkpoint(MINILM, out, "fp16")
    sample = f"{gguf_models.PROSE} {SENTENCES[1]} 東京 [MASK] ¿señor?"
    assert llama_cpp.tokenize(out, sample) == hf.AutoTokenizer.from_pretrained(MINILM).encode(
        sample
    )
    assert relative_error(embeddings(out), expected(MINILM, "mean_tokens")) < 0.005


def test_modernbert_as_it_was_released_loses_its_head(out):
    name = "answerdotai/ModernBERT-base"
    report = aq.quantize_checkpoint(name, out, "fp16")
    assert "left out" in report.skipped["head.dense.weight"]
    sample = f"{gguf_models.PROSE}{gguf_models.VARIED}"
    assert llama_cpp.tokenize(out, sample) == hf.AutoTokenizer.from_pretrained(name).encode(sample)
    assert relative_error(programs.embed(out, SENTENCES), expected(name, "mean_tokens")) < 0.005
    assert_passes(name, out)
    out.unlink()


def test_the_oldest_kind_of_vocabulary_is_enough(tmp_path, out):
    source = write_encoder(tmp_path / "model", "bert", ["mean_tokens"])
    aq.quantize_checkpoint(source, out, "fp16")
    numbers = hf.AutoTokenizer.from_pretrained(source).get_vocab()
    (source / "vocab.txt").write_bytes(" \r\n".join(sorted(numbers, key=numbers.get)).encode())
    (source / "tokenizer.json").unlink()
    aq.quantize_checkpoint(source, older := tmp_path / "older.gguf", "fp16")
    assert llama_cpp.metadata(older) == llama_cpp.metadata(out)


@pytest.mark.parametrize(
    ("modes", "modules", "named"),
    [
        (["max_tokens"], [], "max_tokens"),
        (["mean_tokens", "cls_token"], [], "cls_token"),
        (["mean_tokens"], ["Dense"], "Dense"),
    ],
)
def test_steps_that_llama_cpp_lacks_are_refused(modes, modules, named, tmp_path, out):
    source = write_encoder(tmp_path / "model", "qwen3", modes, *modules)
    with pytest.raises(aq.CheckpointError, match=named):
        aq.quantize_checkpoint(source, out, "fp16")
