"""The newer architectures, in each layout that their checkpoints have, run by llama.cpp."""

import json
import types

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import anyquant as aq
import gguf_models
import llama_cpp
from anyquant import extend as ax
from anyquant_plugins.models.checkpoint.sources import pieces
from damage import ANY_LOSS, assert_faithful, assert_passes, command
from gguf_checks import assert_agrees, assert_same_tokens, divergences, write_variant
from gguf_variants import WRITTEN_ONLY, YARN
from gpt_oss import write_gpt_oss

pytestmark = [
    pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers"),
    pytest.mark.llama_cpp,
]

# Two of these heads fill a block of 256, so the blocks cannot be moved once they are quantized.
WIDE_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
WIDE_HEADS |= {"linear_num_value_heads": 4, "num_hidden_layers": 2, "full_attention_interval": 2}


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def contents(path):
    tensors = {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
    settings = llama_cpp.metadata(path).items()
    return tensors, {key: value for key, value in settings if not key.startswith("general.")}


def assert_same_file(source, out):
    """Check that the source, which has been changed, still gives what ``out`` holds."""
    report = aq.quantize_checkpoint(source, again := out.with_name("again.gguf"), "fp16")
    assert contents(again) == contents(out)
    return report


@pytest.mark.parametrize("name", WRITTEN_ONLY)
def test_each_family_tokenizes_and_scores_as_its_source(name, tmp_path, out, text):
    source = write_variant(tmp_path / "model", name)
    aq.quantize_checkpoint(source, out, "fp16")
    assert_same_tokens(source, out)
    assert_agrees(source, out, text)
    with pytest.raises(aq.CheckpointError, match="cannot be read as a model: its architecture"):
        aq.load_pretrained(out)


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5-moe", "deepseek-v3", "lfm2-moe"])
def test_fused_experts_give_the_same_file(name, tmp_path, out):
    source = write_variant(tmp_path / "model", name)
    assert any(".experts.0." in own for own in load_file(source / "model.safetensors"))
    aq.quantize_checkpoint(source, out, "fp16")
    fused = write_variant(tmp_path / "fused", name, fused=True)
    assert any(own.endswith("gate_up_proj") for own in load_file(fused / "model.safetensors"))
    assert_same_file(fused, out)


@pytest.mark.parametrize("name", ["qwen3.5-vl", "gemma4-vl"])
def test_a_wrapper_gives_its_language_model(name, tmp_path, out, text):
    source = write_variant(tmp_path / "model", name)
    aq.quantize_checkpoint(source, out, "fp16")
    assert_agrees(source, out, text)


def test_experts_may_be_stored_either_way_round(tmp_path, out, text):
    source = write_variant(tmp_path / "model", "qwen3-vl-moe")
    aq.quantize_checkpoint(source, out, "fp16")
    assert_agrees(source, out, text)
    edit_tensors(
        source, lambda own: own.update({n: own[n].mT.contiguous() for n in own if "experts" in n})
    )
    assert_same_file(source, out)


def test_gemma_3n_as_it_was_released(tmp_path, out):
    """It has towers, and keys and values in the layers that use those of others."""
    source = write_variant(tmp_path / "model", "gemma3n")
    aq.quantize_checkpoint(source, out, "fp16")

    def release(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)
        for name in ("language_model.layers.24.self_attn.k_proj", "embed_audio.embedding"):
            tensors[f"model.{name}.weight"] = torch.ones(32, 64)
        tensors["model.audio_tower.conformer.0.norm.weight"] = torch.ones(8)

    edit_tensors(source, release)
    settings = json.loads((path := source / "config.json").read_text())
    del settings["rope_parameters"]
    path.write_text(json.dumps({"model_type": "gemma3n", "text_config": settings}))
    assert_same_file(source, out)


def test_gemma_4s_config_as_it_was_released(tmp_path, out):
    source = write_variant(tmp_path / "model", "gemma4-moe")
    aq.quantize_checkpoint(source, out, "fp16")
    settings = json.loads((path := source / "config.json").read_text())
    del settings["per_layer_config"]
    path.write_text(json.dumps(settings | {"global_head_dim": 32, "num_global_key_value_heads": 1}))
    assert_same_file(source, out)


def test_gemma_4s_thoughts_stay_in_its_text(tmp_path, out):
    source = write_variant(tmp_path / "model", "gemma4")
    words = hf.AutoTokenizer.from_pretrained(source)
    words.add_tokens(["<|channel>", "<|turn>"], special_tokens=True)
    words.save_pretrained(source)
    aq.quantize_checkpoint(source, out, "fp16")
    kinds = llama_cpp.metadata(out)["tokenizer.ggml.token_type"][len(words) - 2 : len(words)]
    assert kinds == [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    sample = "<|turn>the river<|channel>\n\n rises"
    assert llama_cpp.tokenize(out, sample) == words.encode(sample)


def test_qwen2_vls_config_as_it_was_released(tmp_path, out):
    source = write_variant(tmp_path / "model", "qwen2-vl")
    aq.quantize_checkpoint(source, out, "fp16")
    settings = json.loads((path := source / "config.json").read_text())
    settings = settings.pop("text_config") | settings
    rope = settings.pop("rope_parameters")
    scaling = {"type": "mrope", "mrope_section": rope["mrope_section"]}
    path.write_text(json.dumps(settings | {"rope_scaling": scaling, "rope_theta": 300.0}))
    assert_same_file(source, out)


def test_lfm2s_config_as_it_was_released(tmp_path, out):
    source = write_variant(tmp_path / "model", "lfm2")
    aq.quantize_checkpoint(source, out, "fp16")
    older = dict.fromkeys(("layer_types", "intermediate_size", "rope_parameters"))
    older |= {"full_attn_idxs": [1], "block_ff_dim": 128, "rope_theta": 1e6}
    gguf_models.edit_json(source / "config.json", **older)
    assert_same_file(source, out)


@pytest.mark.parametrize(
    ("name", "block"), [("qwen3-next", "mtp.layers.0"), ("glm4-moe", "model.layers.3")]
)
def test_the_layers_that_predict_further_tokens_are_left_out(name, block, tmp_path, out, text):
    source = write_variant(tmp_path / "model", name)
    aq.quantize_checkpoint(source, out, "fp16")
    added = [f"{block}.{own}.weight" for own in ("eh_proj", "embed_tokens", "self_attn.q_proj")]
    edit_tensors(source, lambda own: own.update({name: torch.ones(64, 64) for name in added}))
    report = assert_same_file(source, out)
    assert all("one token at a time" in report.skipped[name] for name in added)
    aq.quantize_checkpoint(source, out, "q8_0", calibration=text, samples=2, seq_len=32, force=True)
    assert_faithful(source, out)


@pytest.mark.parametrize("scheme", [None, "MXFP4_MOE"])
def test_gpt_oss_keeps_its_mxfp4_codes(scheme, tmp_path, out, text):
    source, floats = write_gpt_oss(tmp_path / "model"), tmp_path / "floats"
    for path in source.glob("tokenizer*"):
        path.unlink()
    size = len(gguf_models.write_byte_level(source, "gpt4o"))
    tables = {name: torch.randn(size, 64) / 8 for name in ("model.embed_tokens", "lm_head")}
    edit_tensors(source, lambda own: own.update({f"{n}.weight": x for n, x in tables.items()}))
    gguf_models.edit_json(source / "config.json", vocab_size=size)
    aq.quantize_checkpoint(source, out, scheme)
    aq.dequantize_checkpoint(source, floats)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(out).tensors}
    fused = load_file(floats / "model.safetensors")["model.layers.1.mlp.experts.gate_up_proj"]
    for start, part in enumerate(("gate", "up")):
        tensor = stored[f"blk.1.ffn_{part}_exps.weight"]
        assert tensor.tensor_type.name == "MXFP4"
        expected = fused.mT[:, start::2].float()
        assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected)
    assert divergences(floats, out, text).mean() < 1e-3
    assert_passes(source, out, *ANY_LOSS)
    with pytest.raises(aq.CheckpointError, match="--requantize"):
        aq.quantize_checkpoint(source, tmp_path / "again.gguf", "Q4_K_M")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3.5", WIDE_HEADS),
        ("qwen3-next", {"fused": True}),
        ("gpt-oss", {}),
        ("deepseek-v3", {}),
        ("gemma3n", {}),
    ],
)
def test_rearranged_tensors_are_quantized_as_their_floats_would_be(
    name, changes, tmp_path, out, monkeypatch
):
    source, floats = write_variant(tmp_path / "model", name, **changes), tmp_path / "floats.gguf"
    aq.quantize_checkpoint(source, floats, "bf16")
    # Importances are estimated for each tensor of a source, and these two group them differently.
    aq.quantize_checkpoint(floats, theirs := tmp_path / "theirs.gguf", "q4_k", importance=None)
    monkeypatch.setattr(pieces, "PIECE", 2**12)
    aq.quantize_checkpoint(source, out, "q4_k", importance=None)
    ours, expected = contents(out)[0], contents(theirs)[0]
    for own in (own for own in ours if "attn_k_b" not in own and "attn_v_b" not in own):
        held = (
            len(ours[own].rstrip(b"\0")) if own.startswith("per_layer") else None
        )  # It is padded.
        assert ours[own][:held] == expected[own][:held], own
    aq.quantize_checkpoint(source, out, "q4_k", force=True)
    assert_faithful(source, out)
    assert command("compare", source, out).exit_code == 0


def test_calibration_improves_reordered_columns(tmp_path, out, text):
    source, found = write_variant(tmp_path / "model", "qwen3.5", **WIDE_HEADS), []
    recipe = aq.Recipe("fp16", {"linear_attn.out_proj": "q3_k"})
    for options in ({}, {"calibration": text, "samples": 12, "seq_len": 64}):
        aq.quantize_checkpoint(source, out, recipe, force=True, **options)
        assert llama_cpp.tensor_types(out)["blk.0.ssm_out.weight"] == "q3_k"
        found.append(divergences(source, out, text).mean())
    assert found[1] < 0.75 * found[0]


@pytest.mark.parametrize("scheme", ["q4_0", "q4_k"])  # Only the smaller blocks fit in a head.
def test_an_importance_matrix_follows_reordered_columns(scheme, tmp_path, out, text):
    source = write_variant(tmp_path / "model", "qwen3.5", **WIDE_HEADS)
    aq.quantize_checkpoint(source, floats := tmp_path / "floats.gguf", "bf16")
    matrix, name = tmp_path / "imatrix.gguf", "blk.0.ssm_out.weight"
    llama_cpp.over_text("imatrix", floats, text, 64, 4, "--no-ppl", "-o", matrix)
    aq.quantize_checkpoint(floats, theirs := tmp_path / "theirs.gguf", scheme, imatrix=matrix)
    aq.quantize_checkpoint(source, out, scheme, imatrix=matrix)
    assert llama_cpp.tensor_types(out)[name] == scheme
    assert contents(out)[0][name] == contents(theirs)[0][name]


def test_calibration_runs_beside_transposed_experts_in_a_codec(tmp_path, out, text):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    source = write_variant(tmp_path / "model", "gpt-oss", **sizes)
    recipe = aq.Recipe("q8_0", {"experts": "iq3_s"})
    report = aq.quantize_checkpoint(source, out, recipe, calibration=text, samples=4, seq_len=64)
    assert llama_cpp.tensor_types(out)["blk.0.ffn_up_exps.weight"] == "iq3_s"
    assert report.loss / 2 < divergences(source, out, text).mean() < min(2 * report.loss, 0.1)


def test_the_parts_of_one_tensor_stay_in_one_shard(tmp_path, out, text):
    source = write_variant(tmp_path / "model", "qwen3-next", fused=True)
    aq.quantize_checkpoint(source, out, "fp16", shard_size=40_000)
    assert_agrees(source, min(tmp_path.glob("out-*.gguf")), text)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5", {"layer_types": ["linear_attention"] + ["full_attention"] * 3}, "layer_types"),
        ("qwen3.5", {"linear_value_head_dim": 16}, "linear_value_head_dim"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("deepseek-v3", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek-v3", {"rope_parameters": YARN}, "mscale"),
        ("deepseek-v3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "linear"),
        ("gemma4", {"num_kv_shared_layers": 1}, "shared keys"),
        ("gemma3n", {"num_kv_shared_layers": 10}, "num_kv_shared_layers"),
        ("lfm2-moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(name, changes, message, tmp_path, out):
    source = write_variant(tmp_path / "model", name, **changes)
    with pytest.raises(aq.CheckpointError, match=message):
        aq.quantize_checkpoint(source, out, progress=lambda *_: pytest.fail("work started"))


def test_a_plugin_adds_an_architecture(tmp_path, out, text):
    @aq.hookimpl
    def anyquant_gguf_families(register):
        register("seed_oss", lambda: family)

    family = ax.GgufFamily(
        "seed_oss",
        {
            "": "{input,post_attention}_layernorm.weight self_attn.{q,k,v,o}_proj.weight "
            "mlp.{gate,up,down}_proj.weight",
            "attention_bias": "self_attn.{q,k,v}_proj.bias",
        },
        defaults={"head_dim": 128, "attention_bias": True},
    )
    plugin = types.ModuleType("seed")
    plugin.anyquant_gguf_families = anyquant_gguf_families
    source = gguf_models.write_model(tmp_path / "model", "seed_oss", head_dim=32)
    with pytest.raises(aq.CheckpointError, match="of type 'seed_oss'"):
        aq.quantize_checkpoint(source, out, "fp16")
    with ax.use_plugin(plugin, "seed"):
        aq.quantize_checkpoint(source, out, "fp16")
    assert_agrees(source, out, text)
