"""What a published file needs: the model card, chat templates, parts, and its evaluation."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import anyquant as aq
import gguf_models
import llama_cpp
from damage import command

pytestmark = pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers")

CARD = """---
license: other
license_name: harbour-1.0
license_link: https://example.org/licence
base_model: lighthouse/Keeper-1B
language: [en, no]
tags:
- tides
pipeline_tag: text-generation
datasets:
- lighthouse/logs
model-index:
- name: results
---
# Keeper

---
license: not this one
"""


@pytest.mark.parametrize(
    "saved",
    [CARD.encode(), CARD.replace("\n", "\r\n").encode("utf-8-sig"), CARD.encode("utf-16")],
    ids=["plain", "windows", "utf-16"],
)
def test_the_model_card_becomes_metadata(saved, folder, out):
    (folder / "README.md").write_bytes(saved)
    aq.quantize_checkpoint(folder, out, "fp16")
    found = {key.removeprefix("general."): value for key, value in llama_cpp.metadata(out).items()}
    assert (found["name"], found["license"]) == ("model", "other")
    assert found["license.name"] == "harbour-1.0"
    assert found["base_model.0.repo_url"] == "https://huggingface.co/lighthouse/Keeper-1B"
    assert found["dataset.0.repo_url"] == "https://huggingface.co/lighthouse/logs"
    assert found["languages"] == ["en", "no"]
    assert found["tags"] == ["tides", "text-generation"]


def test_a_damaged_model_card_gives_a_notice(folder, out):
    (folder / "README.md").write_text("---\nlicense: [mit\n---\n")
    notices = aq.quantize_checkpoint(folder, out, "fp16").notices
    assert any("README.md has no valid YAML" in each for each in notices)


def test_a_hub_model_brings_its_card(out):
    aq.quantize_checkpoint("sentence-transformers/all-MiniLM-L6-v2", out, "q8_0")
    found = llama_cpp.metadata(out)
    assert (found["general.name"], found["general.license"]) == ("all-MiniLM-L6-v2", "apache-2.0")


@pytest.mark.parametrize("layout", ["folder", "config"])
def test_every_chat_template_is_kept(layout, folder, out):
    templates = {
        "default": gguf_models.TEMPLATE,
        "tool_use": "{{ tools }}",
        "rag": "{{ documents }}",
    }
    if layout == "folder":
        (more := folder / "additional_chat_templates").mkdir()
        for name in ("tool_use", "rag"):
            (more / f"{name}.jinja").write_text(templates[name])
    else:
        (folder / "chat_template.jinja").unlink()
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        gguf_models.edit_json(folder / "tokenizer_config.json", chat_template=listed)
    aq.quantize_checkpoint(folder, out, "fp16")
    found = llama_cpp.metadata(out)
    assert found["tokenizer.chat_template"] == templates.pop("default")
    assert {name: found[f"tokenizer.chat_template.{name}"] for name in templates} == templates


@pytest.mark.parametrize("prefix", ["", "base_model.model.model.", "_orig_mod.model."])
@pytest.mark.parametrize("stored", ["embed_tokens", "lm_head", "both"])
def test_any_prefix_and_either_tied_tensor_give_the_same_tensors(prefix, stored, tmp_path, out):
    source = gguf_models.write_model(tmp_path / "model", tie_word_embeddings=True)
    aq.quantize_checkpoint(source, out, "q4_k_m")
    tensors = load_file(source / "model.safetensors")
    tensors = {name.replace("model.", prefix, 1): each for name, each in tensors.items()}
    table = f"{prefix}embed_tokens.weight"
    if stored != "embed_tokens":
        head = f"{prefix.removesuffix('model.')}lm_head.weight"
        tensors[head] = tensors[table].clone() if stored == "both" else tensors.pop(table)
    save_file(tensors, source / "model.safetensors")
    aq.quantize_checkpoint(source, other := tmp_path / "other.gguf", "q4_k_m")
    assert contents(other) == contents(out)


def contents(path):
    return {
        name: (each.dequantize() if isinstance(each, aq.QuantizedTensor) else each).tobytes()
        for name, each in aq.load(path).items()
    }


def test_a_single_type_spares_the_columns_that_follow_a_large_gain(folder, out):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.post_attention_layernorm.weight"][::32] = 50
    save_file(tensors, folder / "model.safetensors")
    aq.quantize_checkpoint(folder, out, "q4_0")
    weight = tensors["model.layers.0.mlp.up_proj.weight"].float().numpy()
    both = aq.load(out)["blk.0.ffn_up.weight"], aq.quantize(weight, "q4_0", method="mse")
    ours, even = (((q.dequantize("float32") - weight)[:, ::32] ** 2).mean() for q in both)
    assert ours < even / 2


def parts_in(folder):
    return sorted(path for path in folder.iterdir() if re.search(r"-of-\d+\.gguf$", path.name))


@pytest.mark.llama_cpp
def test_llama_cpp_runs_our_parts_and_we_read_its_parts(wide_model, out, text, tmp_path):
    aq.quantize_checkpoint(wide_model, out, "q4_k_m")
    (ours := tmp_path / "ours").mkdir()
    report = aq.quantize_checkpoint(wide_model, ours / "m.gguf", "q4_k_m", shard_size=250_000)
    parts = parts_in(ours)
    assert len(parts) > 2
    assert report.output == str(parts[0])
    assert report.output_bytes == sum(each.stat().st_size for each in parts)
    assert llama_cpp.score(parts[0], text).perplexity == llama_cpp.score(out, text).perplexity
    llama_cpp.run("gguf-split", "--split-max-tensors", 7, out, tmp_path / "theirs")
    assert contents(parts_in(tmp_path)[1]) == contents(parts[0]) == contents(out)


def test_parts_are_a_source_and_a_missing_one_is_named(wide_model, out, tmp_path):
    aq.quantize_checkpoint(wide_model, tmp_path / "m.gguf", "bf16", shard_size=500_000)
    parts = parts_in(tmp_path)
    aq.quantize_checkpoint(parts[0], out, "q4_k_m")
    aq.quantize_checkpoint(wide_model, direct := tmp_path / "direct.gguf", "q4_k_m")
    assert contents(out) == contents(direct)
    assert llama_cpp.metadata(out) == llama_cpp.metadata(direct)
    parts[1].unlink()
    with pytest.raises(aq.SourceNotFoundError, match=parts[1].name):
        aq.load(parts[0])


def test_parts_are_replaced_only_by_force(wide_model, out):
    aq.quantize_checkpoint(wide_model, out, "q8_0", shard_size=500_000)
    before = [each.read_bytes() for each in parts_in(out.parent)]
    with pytest.raises(aq.AnyquantError, match=r"00001-of.*force"):
        aq.quantize_checkpoint(wide_model, out, "q8_0", method="minmax", shard_size=500_000)
    assert [each.read_bytes() for each in parts_in(out.parent)] == before
    aq.quantize_checkpoint(wide_model, out, "q8_0", method="minmax", shard_size=500_000, force=True)
    assert [each.read_bytes() for each in parts_in(out.parent)] != before


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "mixtral"])
def test_evaluate_and_compare_see_a_gguf_as_they_see_our_own_format(kind, tmp_path, out, text):
    sizes = {"head_dim": 16, "query_pre_attn_scalar": 16} if kind == "gemma2" else {}
    source = gguf_models.write_model(tmp_path / "model", kind, dtype=torch.float32, **sizes)
    tables, found = ["lm_head", "embed_tokens", "wte"], []
    tables = [each for each in tables if each in str(list(load_file(source / "model.safetensors")))]
    for path, format in ((out, "gguf"), (tmp_path / "own", "anyquant")):
        aq.quantize_checkpoint(source, path, "q4_0", importance=None, format=format, ignore=tables)
        flags = "--text", text, "--samples", 2, "--seq-len", 64
        found.append(json.loads(command("evaluate", source, path, *flags, "--json").stdout)["kl"])
    assert found[0] == pytest.approx(found[1], rel=0.02)
    assert found[0] > 0
    layers = [command("compare", source, path).stdout for path in (out, tmp_path / "own")]
    stored_as = [re.findall(r"^  (\S+) +(\S+).* dB", each, re.M) for each in layers]
    assert sorted(stored_as[0]) == sorted(stored_as[1]) != []
