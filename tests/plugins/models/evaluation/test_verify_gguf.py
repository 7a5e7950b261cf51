"""GGUF files, run by llama.cpp and damaged with the gguf package."""

import subprocess

import gguf
import numpy as np
import pytest

import anyquant as aq
import gguf_models
from anyquant_plugins.models.formats.gguf import llama_cpp
from damage import assert_fails, assert_faithful, command, verify

pytestmark = [pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers"), pytest.mark.slow]

KEYS, OTHER_KEYS = "blk.0.attn_k.weight", "blk.1.attn_k.weight"
ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
FAMILIES = {
    "llama3": ("llama", "llama3", {"rope_parameters": ROPE, "tie_word_embeddings": True}),
    "mistral": ("mistral", "sentencepiece", {}),
    "qwen2": ("qwen2", "qwen2", {}),
    "gpt2": ("gpt2", "gpt2", {}),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_models.write_model(
        tmp_path_factory.mktemp("wide"), hidden_size=256, attention_bias=True
    )


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path, "r+").tensors}


def dropped(path):
    """Copy the file without one tensor."""
    reader, copy = gguf.GGUFReader(path), path.with_name("copy.gguf")
    writer = gguf.GGUFWriter(copy, "llama")
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        if tensor.name != KEYS:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    copy.replace(path)


def swapped(path):
    first, second = (tensors_of(path)[name].data for name in (KEYS, OTHER_KEYS))
    first[...], second[...] = second.copy(), first.copy()


def doubled(path, count=None):
    """Each block of q4_0, q8_0 and q4_k starts with its float16 scale."""
    tensor = tensors_of(path)[KEYS]
    blocks = tensor.data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
    blocks.view(np.float16)[:count, 0] *= 2


def doubled_once(path):
    doubled(path, 1)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("scheme", ["q4_0", "q5_1", "q8_0", "q4_k", "q6_k", "fp16"])
def test_each_type_passes(source, out, scheme):
    aq.quantize_checkpoint(source, out, scheme)
    report = assert_faithful(source, out)
    assert (report["runtime"], report["tensors"].keys()) == ("llama.cpp", {"copied", "rounded"})
    assert report["from_decoded"]["logits"]["relative"] < 0.005


@pytest.mark.llama_cpp
@pytest.mark.parametrize("method", ["mse", "compensated"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_passes(family, method, out, tmp_path):
    kind, tokenizer, config = FAMILIES[family]
    source = gguf_models.write_model(tmp_path / "model", kind, tokenizer, **config)
    text = {
        "calibration": gguf_models.write_text(tmp_path / "text.txt"),
        "samples": 4,
        "seq_len": 64,
    }
    aq.quantize_checkpoint(source, out, "q4_0", **text if method == "compensated" else {})
    assert assert_faithful(source, out)["from_decoded"]["logits"]["relative"] < 0.005


@pytest.mark.llama_cpp
def test_a_gguf_source_is_run_by_llama_cpp_too(source, out, tmp_path):
    aq.quantize_checkpoint(source, floats := tmp_path / "floats.gguf", "bf16")
    aq.quantize_checkpoint(floats, out, "q4_k")
    assert 0.01 < assert_faithful(floats, out)["from_source"]["logits"]["relative"] < 0.5
    swapped(out)
    assert_fails(floats, out, KEYS, OTHER_KEYS)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("scheme", ["q4_0", "q8_0", "q4_k"])
@pytest.mark.parametrize("damage", [dropped, swapped, doubled, doubled_once])
def test_a_damaged_file_fails(source, out, scheme, damage):
    aq.quantize_checkpoint(source, out, scheme)
    damage(out)
    report = assert_fails(source, out, KEYS)
    assert any("does not run in llama.cpp" in each for each in report["problems"]) == (
        damage is dropped
    )


@pytest.mark.llama_cpp
def test_a_wrong_setting_fails_though_every_tensor_is_right(source, out):
    aq.quantize_checkpoint(source, out, "q4_0")
    field = gguf.GGUFReader(out, "r+").fields["llama.rope.freq_base"]
    field.parts[field.data[0]][0] = 100
    assert not assert_fails(source, out, "away from what the stored weights give")["damaged"]


@pytest.mark.parametrize("key", ["eos_token_id", "tokens"])
@pytest.mark.parametrize("is_converted", [True, False])
def test_another_tokenizer_fails(source, out, tmp_path, key, is_converted, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP_PREFIX", raising=False)
    if not is_converted:
        aq.quantize_checkpoint(source, source := tmp_path / "floats.gguf", "bf16")
    aq.quantize_checkpoint(source, out, "q8_0")
    field = gguf.GGUFReader(out, "r+").fields[f"tokenizer.ggml.{key}"]
    field.parts[field.data[-1]][0] ^= 1
    assert not assert_fails(source, out, f"tokenizer.ggml.{key}")["damaged"]


@pytest.mark.llama_cpp
def test_the_record_that_llama_quantize_copies_is_not_believed(source, out, tmp_path):
    aq.quantize_checkpoint(source, floats := tmp_path / "floats.gguf", "fp16")
    program = llama_cpp.find_program(llama_cpp.QUANTIZE)
    subprocess.run([program, floats, out, "Q8_0"], check=True, capture_output=True)
    assert "anyquant.record" in gguf.GGUFReader(out).fields
    report = verify(source, out)
    assert (report["status"], report["recorded"]) == ("passed", False)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("kind", "config"), [("mixtral", {}), ("gemma2", {"head_dim": 16, "query_pre_attn_scalar": 16})]
)
def test_stacked_experts_and_shifted_norms_match_their_record(kind, config, out, tmp_path):
    source = gguf_models.write_model(tmp_path / "model", kind, "sentencepiece", **config)
    text = {
        "calibration": gguf_models.write_text(tmp_path / "text.txt"),
        "samples": 4,
        "seq_len": 64,
    }
    aq.quantize_checkpoint(source, out, "q4_0", **text, shard_size=20_000)
    assert_faithful(source, min(tmp_path.glob("out*.gguf")))


def test_without_llama_cpp_nothing_passes_and_no_work_starts(source, out, tmp_path, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP_PREFIX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = command("quantize", source, out, "--verify")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "llama-perplexity is not on PATH" in result.stderr
    aq.quantize_checkpoint(source, out)
    assert verify(source, out)["status"] == "not run"
    swapped(out)
    assert_fails(source, out, KEYS)
