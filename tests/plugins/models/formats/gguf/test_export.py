"""What an exported file holds, as the gguf package reads it, and what is refused."""

import subprocess
import sys

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import anyquant as aq
import gguf_models
from anyquant.extend import Plan
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.formats.gguf.writer import GgufExporter
from llama_cpp import metadata, tensor_types

pytestmark = [
    pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers"),
    pytest.mark.versions,
]

QUERY = "model.layers.0.self_attn.q_proj.weight"


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_the_command_needs_neither_torch_nor_transformers(wide_model, out):
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None, tokenizers=None)\n"
        "from anyquant_plugins.models.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "quantize", wide_model, out, "--format", "gguf"]
    subprocess.run([*command, "--scheme", "q4_k"], check=True, capture_output=True)
    assert [path.name for path in out.parent.iterdir()] == [out.name]
    assert tensor_types(out)["blk.0.attn_q.weight"] == "q4_k"


def test_the_tables_and_fallbacks_of_a_single_type(wide_model, out):
    report = aq.quantize_checkpoint(wide_model, out, "q4_k")
    types = tensor_types(out)
    assert types["token_embd.weight"] == types["output.weight"] == "q8_0"
    assert (types["blk.1.ffn_up.weight"], types["blk.1.ffn_down.weight"]) == ("q4_k", "q5_0")
    assert types["blk.0.attn_q.bias"] == types["output_norm.weight"] == "f32"
    assert any("q5_0" in each and "layers.1.mlp.down_proj" in each for each in report.notices)
    assert report.output_bytes == out.stat().st_size
    assert "lm_head.weight" not in report.skipped


def test_a_width_that_fits_no_block_is_fp16(tmp_path, out):
    aq.quantize_checkpoint(
        gguf_models.write_model(tmp_path / "model", intermediate_size=80), out, "q6_k"
    )
    types = tensor_types(out)
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("q8_0", "f16")


def test_the_users_choices_win_over_the_defaults(wide_model, out):
    recipe = aq.Recipe("q4_0", {"lm_head": "q6_k"})
    aq.quantize_checkpoint(wide_model, out, recipe, ignore="*embed_tokens")
    types = tensor_types(out)
    assert (types["output.weight"], types["token_embd.weight"]) == ("q6_k", "bf16")
    aq.quantize_checkpoint(wide_model, out, "q4_0", include="lm_head", force=True)
    assert tensor_types(out)["output.weight"] == "q4_0"


@pytest.mark.parametrize("scheme", ["q4_k", "fp16", None])
def test_rows_in_pieces_give_the_same_bytes(scheme, wide_model):
    checkpoint, exporter = open_checkpoint(wide_model), GgufExporter()
    name = QUERY if scheme else QUERY.replace("weight", "bias")
    info, x = checkpoint.tensors[name], checkpoint.read(name)
    plan = Plan(checkpoint, aq.get_scheme("q4_k"), None, [info], {}, {}, [])

    def written(rows):
        return exporter.arrays(plan, info, aq.quantize(rows, scheme) if scheme else rows)[
            0
        ].tobytes()

    step = exporter.row_multiple(plan, info)
    assert step == 64
    assert b"".join(written(x[at : at + step]) for at in range(0, len(x), step)) == written(x)


def test_old_checkpoints_lose_their_masks_and_need_no_prefix(tmp_path, out):
    folder = gguf_models.write_model(tmp_path / "model", "gpt2", "gpt2")
    aq.quantize_checkpoint(folder, out, "q8_0")

    def age(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)

    edit_tensors(folder, age)
    report = aq.quantize_checkpoint(folder, tmp_path / "old.gguf", "q8_0")
    assert "left out" in report.skipped["h.0.attn.bias"]
    assert tensor_types(tmp_path / "old.gguf") == tensor_types(out)
    assert tensor_types(out)["position_embd.weight"] == "bf16"
    assert "output.weight" not in tensor_types(out)


def test_a_sliding_window_limits_the_context(tmp_path, out):
    folder = gguf_models.write_model(tmp_path / "model", "mistral", sliding_window=48)
    report = aq.quantize_checkpoint(folder, out, "fp16")
    assert metadata(out)["llama.context_length"] == 48
    assert any("sliding window" in notice for notice in report.notices)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "olmo"}, "type 'olmo'.*llama, mistral"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 8}}, "beta_fast"),
        ({"rope_scaling": {"type": "linear"}}, "lacks factor"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks original_max"),
        ({"num_hidden_layers": 1000}, "lacks the tensor layers.2"),
        ({"num_hidden_layers": 10**9}, "must be at most"),
        ({"num_hidden_layers": 1}, "layers.1.*no place"),
        ({"num_key_value_heads": 4}, "k_proj.(weight|bias) has shape"),
        ({"num_attention_heads": "4"}, "num_attention_heads must be a positive integer"),
    ],
)
def test_configs_that_llama_cpp_would_run_wrongly_are_refused(changes, message, folder, out):
    gguf_models.edit_json(folder / "config.json", **changes)
    with pytest.raises(aq.AnyquantError, match=message):
        aq.quantize_checkpoint(folder, out, progress=lambda *_: pytest.fail("work started"))
    assert not out.exists()


def test_an_untied_model_needs_its_head(folder, out):
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(aq.CheckpointError, match="lacks the tensor lm_head"):
        aq.quantize_checkpoint(folder, out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "nf4"}, "cannot hold nf4"),
        ({"activations": "int8-row"}, "activations"),
        ({"include": "model.norm"}, "needs it as floats"),
    ],
)
def test_options_that_gguf_cannot_hold(options, message, wide_model, out):
    with pytest.raises(aq.AnyquantError, match=message):
        aq.quantize_checkpoint(wide_model, out, **options)


def test_special_tokens_padding_and_templates(folder, out):
    aq.quantize_checkpoint(folder, out, "fp16")
    found = metadata(out)
    tokens = found["tokenizer.ggml.tokens"]
    kinds = dict(zip(tokens, found["tokenizer.ggml.token_type"], strict=True))
    assert found["tokenizer.chat_template"] == gguf_models.TEMPLATE
    assert tokens[found["tokenizer.ggml.eos_token_id"]] == "<|im_end|>"
    assert kinds["<|endoftext|>"] == gguf.TokenType.CONTROL
    assert kinds["<think>"] == gguf.TokenType.USER_DEFINED
    assert list(kinds.values())[-5:] == [gguf.TokenType.UNUSED] * 5

    (folder / "chat_template.jinja").unlink()
    templates = [{"name": name, "template": name * 2} for name in ("rag", "default", "tools")]
    gguf_models.edit_json(folder / "tokenizer_config.json", chat_template=templates)
    gguf_models.edit_json(folder / "generation_config.json", eos_token_id=[tokens.index("<think>")])
    aq.quantize_checkpoint(folder, out, "fp16", force=True)
    found = metadata(out)
    assert found["tokenizer.chat_template"] == "defaultdefault"
    assert found["tokenizer.chat_template.rag"] == "ragrag"
    assert found["tokenizer.chat_templates"] == ["rag", "tools"]
    assert tokens[found["tokenizer.ggml.eot_token_id"]] == "<think>"


@pytest.mark.parametrize("default", ["chat_template.jinja", "chat_template.json"])
def test_every_chat_template_is_written(folder, out, default):
    (folder / "chat_template.jinja").unlink()
    (folder / default).write_text("main" if "jinja" in default else '{"chat_template": "main"}')
    (folder / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (folder / "additional_chat_templates" / f"{name}.jinja").write_text(name * 2)
    aq.quantize_checkpoint(folder, out, "fp16")
    found = metadata(out)
    assert found["tokenizer.chat_template"] == "main"
    assert found["tokenizer.chat_template.rag"] == "ragrag"
    assert found["tokenizer.chat_templates"] == ["rag", "tool_use"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase.*tokenize differently"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "add_prefix_space"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "neither works on bytes"),
        ({"model": {"type": "WordPiece"}}, "WordPiece"),
        ({"model": {"vocab": {"aa": 10**12}, "merges": ["a a"]}}, "another model's tokenizer"),
        ({"model": {"vocab": {"a": "0"}}}, "the id '0'"),
        ({"model": {"vocab": {"\ud800": 0, "ab": 1}, "merges": ["a b"]}}, "not Unicode"),
        ({"model": {"merges": [["a"]]}}, "not two tokens"),
        ({"added_tokens": [{"id": 700, "content": "a"}]}, "several ids"),
        ({"model": {"merges": ["a b"]}}, "lacks the token of the merge"),
        ({"added_tokens": 3}, "must be a list"),
    ],
)
def test_tokenizers_that_llama_cpp_would_run_wrongly_are_refused(changes, message, folder, out):
    gguf_models.edit_json(folder / "tokenizer.json", **changes)
    with pytest.raises(aq.AnyquantError, match=message) as caught:
        aq.quantize_checkpoint(folder, out)
    assert str(folder) in str(caught.value)


def test_a_model_needs_its_tokenizer(folder, out):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(aq.CheckpointError, match=r"no tokenizer\.json"):
        aq.quantize_checkpoint(folder, out)
    gguf_models.write_sentence_piece(folder, model_type="unigram")
    with pytest.raises(aq.CheckpointError, match="not BPE"):
        aq.quantize_checkpoint(folder, out)
    (folder / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(aq.FileFormatError, match="not a SentencePiece model"):
        aq.quantize_checkpoint(folder, out)
