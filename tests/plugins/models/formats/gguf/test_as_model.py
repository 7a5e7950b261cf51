"""A GGUF file as a model of transformers, beside the model that it was written from."""

import json
from contextlib import suppress
from random import Random

import gguf
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

import anyquant as aq
import gguf_models
import llama_cpp
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.formats.gguf.header import parse_header, read_values
from anyquant_plugins.models.formats.gguf.model import model_in
from damage import assert_faithful, assert_passes, command
from fuzz.choices import Choices
from gguf_variants import LLAMA3, MODELS
from lora_files import write_adapter
from other_tools import distance, floats

pytestmark = pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers")

TOKENS = torch.arange(5, 53)[None]
RELEASED = LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
VARIANTS = MODELS | {"llama3.1": ("llama", "llama3", {"rope_parameters": RELEASED})}
UP = "model.layers.0.mlp.up_proj.weight"


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def float_logits(folder):
    return logits(hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize("name", VARIANTS)
def test_the_model_and_its_tokenizer_come_back(name, out, tmp_path):
    kind, tokenizer, config = VARIANTS[name]
    source, back = (
        gguf_models.write_model(tmp_path / "m", kind, tokenizer, **config),
        tmp_path / "b",
    )
    aq.quantize_checkpoint(source, out, "fp16")
    assert distance(logits(aq.load_pretrained(out)), float_logits(source)) < 2e-3

    aq.quantize_checkpoint(source, out, "q8_0", force=True)
    aq.dequantize_checkpoint(out, back)
    assert distance(logits(aq.load_pretrained(out)), float_logits(back)) < 1e-4
    ours, theirs = (hf.AutoTokenizer.from_pretrained(folder) for folder in (back, source))
    text = f"{gguf_models.PLAIN} नमस्ते"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))
    assert (ours.eos_token_id, ours.chat_template) == (theirs.eos_token_id, theirs.chat_template)

    aq.quantize_checkpoint(back, tmp_path / "again.gguf", "q8_0", method="minmax")
    assert aq.load(tmp_path / "again.gguf").keys() == aq.load(out).keys()


def test_llama_3s_own_scaling_is_recognized(out, tmp_path):
    source = gguf_models.write_model(tmp_path / "m", tokenizer="llama3", rope_parameters=RELEASED)
    aq.quantize_checkpoint(source, out, "q8_0")
    assert aq.load_pretrained(out).config.rope_parameters == RELEASED


def test_an_embedding_model_comes_back(out, tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    patterns = ["*.json", "vocab.txt", "model.safetensors"]
    source = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=patterns)
    aq.quantize_checkpoint(source, out, "q8_0")
    aq.dequantize_checkpoint(out, tmp_path / "back")
    ours, theirs = (
        sentence_transformers.SentenceTransformer(str(folder)).encode(
            "Quantizing naïve embeddings", normalize_embeddings=True
        )
        for folder in (tmp_path / "back", source)
    )
    assert ours @ theirs > 0.999


@pytest.mark.llama_cpp
def test_a_file_of_llama_quantize_computes_what_llama_cpp_does(wide_model, text, out, tmp_path):
    aq.quantize_checkpoint(wide_model, out, "fp16")
    llama_cpp.run("quantize", out, theirs := tmp_path / "theirs.gguf", "Q5_K_M")
    aq.dequantize_checkpoint(theirs, tmp_path / "back")
    scores = llama_cpp.score(theirs, text)
    perplexity, _ = gguf_models.source_scores(tmp_path / "back", scores.tokens)
    assert scores.perplexity == pytest.approx(perplexity, rel=0.01)


@pytest.mark.llama_cpp
def test_q8_0_becomes_a_mixture_without_a_flag_and_that_needs_one(wide_model, out, tmp_path):
    aq.quantize_checkpoint(wide_model, out, "q8_0")
    aq.quantize_checkpoint(out, smaller := tmp_path / "smaller.gguf", "Q4_K_M")
    llama_cpp.run("quantize", "--allow-requantize", out, tmp_path / "theirs.gguf", "Q4_K_M")
    ours, theirs = (
        {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}
        for path in (smaller, tmp_path / "theirs.gguf")
    )
    assert ours == theirs
    assert_faithful(out, smaller)
    with pytest.raises(aq.CheckpointError, match="--requantize"):
        aq.quantize_checkpoint(smaller, tmp_path / "least.gguf", "Q2_K")
    aq.quantize_checkpoint(smaller, tmp_path / "least.gguf", "Q2_K", requantize=True)
    assert_faithful(smaller, tmp_path / "least.gguf")


def test_it_converts_to_a_folder_and_is_compared_and_evaluated(wide_model, text, out, tmp_path):
    aq.quantize_checkpoint(wide_model, out, "q4_0")
    report = aq.quantize_checkpoint(out, folder := tmp_path / "folder")
    assert report.format == "compressed-tensors"
    assert distance(logits(aq.load_pretrained(folder)), logits(aq.load_pretrained(out))) < 1e-5
    flags = "--text", text, "--samples", 2, "--seq-len", 32, "--json"
    assert json.loads(command("evaluate", out, folder, *flags).stdout)["loss"] < 1e-6
    assert command("compare", out, folder).exit_code == 0
    assert_passes(out, folder)


def test_it_takes_calibration_and_adapters(wide_model, text, out, tmp_path):
    aq.quantize_checkpoint(wide_model, out, "q8_0")
    options = {"calibration": text, "samples": 4, "seq_len": 32}
    assert aq.quantize_checkpoint(out, tmp_path / "a.gguf", "q5_0", **options).loss < 0.05
    adapter = write_adapter(tmp_path / "lora", {UP[:-7]: aq.load(wide_model)[UP].shape})
    for name, source in [("b", out), ("c", wide_model)]:
        aq.quantize_checkpoint(source, tmp_path / f"{name}.gguf", "q8_0", adapter=adapter)
    ours, theirs = (aq.load(tmp_path / f"{name}.gguf")["blk.0.ffn_up.weight"] for name in "bc")
    assert aq.error(floats(theirs), ours).sqnr_db > 40


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"llama", b"other", "its architecture is 'other'"),
        (b"llama.vocab_size", b"llama.clamp_kqv2", "no config gives its llama.clamp_kqv2"),
        (b"blk.1.ffn_up.weight", b"blk.1.ffn_xx.weight", "it has no blk.1.ffn_up.weight"),
        (b"output.weight", b"outxxx.weight", "no "),
    ],
)
def test_what_is_no_known_model_keeps_its_names(wide_model, old, new, cause, out, tmp_path):
    aq.quantize_checkpoint(wide_model, out, "q8_0")
    out.write_bytes(out.read_bytes().replace(old, new))
    with pytest.raises(aq.CheckpointError, match=f"out.gguf cannot be read as a model: .*{cause}"):
        aq.load_pretrained(out)
    with pytest.warns(aq.AnyquantWarning, match="keep their own names"):
        aq.dequantize_checkpoint(out, tmp_path / "floats")
    assert "token_embd.weight" in aq.load(tmp_path / "floats")


def test_an_unknown_tokenizer_is_left_out(wide_model, out, tmp_path):
    aq.quantize_checkpoint(wide_model, out, "q8_0")
    out.write_bytes(out.read_bytes().replace(b"smollm", b"newest"))
    with pytest.warns(aq.AnyquantWarning, match="pre-tokenizer 'newest'"):
        aq.dequantize_checkpoint(out, tmp_path / "floats")
    assert not list((tmp_path / "floats").glob("tokenizer*"))
    assert UP in aq.load(tmp_path / "floats")


@pytest.mark.filterwarnings("ignore::anyquant.AnyquantWarning")
@pytest.mark.parametrize("name", ["yarn", "phi3-long", "qwen2-moe", "gemma3", "llama3", "gpt2"])
def test_any_metadata_gives_a_model_or_an_anyquant_error(name, out, tmp_path):
    kind, tokenizer, config = VARIANTS[name]
    source = gguf_models.write_model(tmp_path / "m", kind, tokenizer, **config)
    aq.quantize_checkpoint(source, out, "q8_0")
    stored, metadata = open_checkpoint(out), read_values(out, parse_header(out))
    long = {key: value for key, value in metadata.items() if isinstance(value, list)}
    short, rng, accepted = (
        {key: 0 if key in long else x for key, x in metadata.items()},
        Random(0),
        0,
    )
    for _ in range(150):
        changed = Choices(rng.randbytes(60)).changed(short, ["llama", "bert", "gpt2", "yarn"])
        with suppress(aq.AnyquantError):
            if isinstance(changed, dict):
                model = model_in(
                    stored, changed | {k: x for k, x in long.items() if changed.get(k) == 0}
                )
                assert all(model.read(own).shape == x.shape for own, x in model.tensors.items())
                accepted += 1
    assert 10 < accepted < 150
