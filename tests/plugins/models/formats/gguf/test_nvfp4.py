"""Models in NVFP4, whose tensor scales are tensors of their own."""

import shutil

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import anyquant as aq
import gguf_checks
import gguf_models
import llama_cpp
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.evaluation.tensor_pairs import errors_of, in_names_of, pairs_of
from anyquant_plugins.models.evaluation.verification.verdict import verify_output
from other_tools import STORED

pytestmark = pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers")

WIDE = {"intermediate_size": 128}
EXPERTS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
CHANGES = {
    "llama3": {},
    "mixtral": {},
    "qwen3": {},
    "qwen3-moe": EXPERTS,
    "qwen3.5-even": {},
    "qwen3.5-moe": EXPERTS | {"fused": True},
}


def mean_kl(first, second):
    return float((np.exp(first) * (first - second)).sum(-1).mean())


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", CHANGES)
def test_llama_cpp_has_the_loss_of_our_decoded_weights(name, tmp_path, out, text):
    source = gguf_checks.write_variant(tmp_path / name, name, **WIDE | CHANGES[name])
    aq.quantize_checkpoint(source, out, "nvfp4", include=["lm_head"])
    types = llama_cpp.tensor_types(out)
    assert {types["output.weight"], types["blk.0.attn_norm.weight"]} == {"nvfp4", "f32"}
    aq.quantize_checkpoint(out, floats := tmp_path / "floats.gguf", "fp16", requantize=True)
    packed, decoded = (llama_cpp.score(path, text) for path in (out, floats))
    _, logs = gguf_models.source_scores(source, packed.tokens)
    expected = mean_kl(logs, decoded.log_probabilities)
    assert mean_kl(logs, packed.log_probabilities) == pytest.approx(expected, rel=0.02)
    original = open_checkpoint(source)
    restored = in_names_of(original, open_checkpoint(out))
    assert (
        min(errors_of(pairs_of(original, restored, x)).report().sqnr_db for x in restored.tensors)
        > 19
    )


@pytest.mark.llama_cpp
def test_a_split_file_of_experts_verifies_and_is_a_model(tmp_path, out, text):
    source = gguf_checks.write_variant(tmp_path / "model", "mixtral", **WIDE)
    first = aq.quantize_checkpoint(source, out, "nvfp4", shard_size=100_000).output
    assert first != str(out)
    verdict = verify_output(open_checkpoint(source), first, lambda *_: None)
    assert verdict.status == "passed", verdict.problems
    aq.dequantize_checkpoint(first, tmp_path / "floats")
    assert gguf_checks.divergences(tmp_path / "floats", tmp_path / first, text).mean() < 1e-3


def test_a_checkpoint_keeps_its_codes_there_and_back(tmp_path, out, monkeypatch):
    source = gguf_checks.write_variant(tmp_path / "model", "llama3", **WIDE)
    aq.quantize_checkpoint(source, packed := tmp_path / "packed", "nvfp4")
    monkeypatch.setattr("anyquant_plugins.models.checkpoint.sources.pieces.PIECE", 500)
    for path, output in ((packed, out), (out, tmp_path / "back")):
        notices = aq.quantize_checkpoint(path, output).notices
        assert "14 layers were quantized already, and keep their codes." in notices
    before, after = aq.load(packed), aq.load(tmp_path / "back")
    for name in (name for name in before if name.endswith("proj.weight")):
        np.testing.assert_array_equal(after[name].codes, before[name].codes)
        np.testing.assert_allclose(after[name].scale, before[name].scale, rtol=1e-6)


def test_the_gguf_package_finds_the_values_of_modelopt_s_checkpoint(tmp_path, out):
    source = shutil.copytree(STORED / "modelopt-nvfp4", tmp_path / "model")
    words = len(gguf_models.write_byte_level(source, "smollm"))
    gguf_models.edit_json(source / "config.json", vocab_size=words)
    tensors = load_file(path := source / "model.safetensors")
    tables = ("lm_head.weight", "model.embed_tokens.weight")
    save_file(tensors | {name: tensors[name][:1].repeat(words, 1) for name in tables}, path)
    aq.quantize_checkpoint(source, out)
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(out).tensors}
    values = gguf.dequantize(stored["blk.0.ffn_up.weight"], gguf.GGMLQuantizationType.NVFP4)
    expected = aq.load(source)["model.layers.0.mlp.up_proj.weight"].dequantize("float32")
    np.testing.assert_allclose(values * stored["blk.0.ffn_up.scale"], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen2", {}, "not in qwen2"),
        ("biases", {}, "bias"),
        ("tied", {"include": ["embed_tokens"]}, "token_embd"),
    ],
)
def test_a_scale_that_llama_cpp_would_not_apply_is_refused(name, options, cause, tmp_path, out):
    source = gguf_checks.write_variant(tmp_path / name, name)
    with pytest.raises(aq.SchemeError, match=cause):
        aq.quantize_checkpoint(source, out, "nvfp4", **options)


def test_rows_that_are_not_whole_blocks_get_another_type(tmp_path, out):
    aq.quantize_checkpoint(gguf_checks.write_variant(tmp_path / "model", "llama3"), out, "nvfp4")
    types = llama_cpp.tensor_types(out)
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("nvfp4", "q5_0")
    assert "blk.0.ffn_down.scale" not in types
