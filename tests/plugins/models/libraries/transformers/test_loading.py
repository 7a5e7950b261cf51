"""Every default output loads, by transformers alone or by aq.load_pretrained and aq.load_model."""

import copy
import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import anyquant as aq
from anyquant_plugins.models.libraries.transformers import architecture
from manual import run_command
from tiny_models import load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")

TOKENS = torch.tensor([[3, 14, 15, 9, 26]])
MODELS = {
    "llama": {},
    "gpt2": {},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 96},
}


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def decoded(out):
    aq.dequantize_checkpoint(out, out.with_name("decoded"), dtype="float32")
    return load_float32(out.with_name("decoded"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def resnet(folder):
    torch.manual_seed(0)
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[1, 1])
    model = hf.ResNetForImageClassification(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("scheme", ["int4-g32", "int3-asym-row", "nf4", "nvfp4"])
@pytest.mark.parametrize("kind", MODELS)
def test_the_printed_lines_load_the_output(tmp_path, kind, scheme):
    source, out = (
        write_language_model(tmp_path / "source", kind, **MODELS[kind]),
        tmp_path / "o'\"t",
    )
    report = aq.quantize_checkpoint(source, out, scheme)
    expected = logits(decoded(out))
    torch.testing.assert_close(logits(aq.load_pretrained(out, dtype="float32")), expected)
    scope = {}
    exec(report.loading_code, scope)
    assert scope["model"].dtype == torch.bfloat16
    assert aq.error(expected, logits(scope["model"])).sqnr_db > 20


@pytest.mark.parametrize("kind", MODELS)
def test_the_float_weights_are_never_made(tmp_path, kind, monkeypatch):
    source, out = write_language_model(tmp_path / "source", kind, **MODELS[kind]), tmp_path / "out"
    report = aq.quantize_checkpoint(source, out, "int4-g32")
    with monkeypatch.context() as patch:
        patch.setattr(aq.QuantizedTensor, "dequantize", None)
        model = aq.load_pretrained(out)
    held = {id(each): each for each in (*model.parameters(), *model.buffers())}
    headers = sum(each.nbytes for name, each in model.named_buffers() if name.endswith("header"))
    assert sum(each.nbytes for each in held.values()) - headers <= report.output_bytes
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gpt2", {}, "Conv1D"),
        ("gpt_oss", {}, "fused 3-D expert weights"),
        ("llama", {"scheme": "nf4"}, "not nf4"),
        ("llama", {"scheme": "int4-g128"}, "groups of 32 fit every layer"),
    ],
)
def test_the_reason_for_our_own_format_comes_before_the_work(tmp_path, kind, options, reason):
    source, events = write_language_model(tmp_path / "source", kind, **MODELS[kind]), []
    report = aq.quantize_checkpoint(
        source,
        tmp_path / "out",
        announce=events.append,
        progress=lambda *_: events.append(0),
        **options,
    )
    assert report.format == "anyquant"
    assert reason in events[0][0]
    assert events[0][0] in report.notices


def test_the_command_prints_each_notice_once_and_the_lines_that_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_language_model("source", "gpt2")
    printed = run_command("anyquant quantize source out")
    assert printed.count("used instead of compressed-tensors") == 1
    assert printed.index("used instead of") < printed.index("Wrote")
    assert "model = aq.load_pretrained(" in printed.partition("Load it with:")[2]


@pytest.mark.parametrize(("kind", "is_needed"), [("llama", False), ("t5", True), ("bert", False)])
def test_dequantize_is_written_only_where_it_is_needed(tmp_path, kind, is_needed):
    source = write_language_model(tmp_path / "source", kind, hf.AutoModel)
    aq.quantize_checkpoint(source, tmp_path / "out", "int4-g32")
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert ("dequantize" in config) == is_needed


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_block_floats_run_in_a_model_of_any_dtype(tmp_path, scheme, dtype):
    source, out = tmp_path / "source", tmp_path / "out"
    load_float32(write_language_model(source)).to(dtype).save_pretrained(source)
    assert aq.quantize_checkpoint(source, out, scheme).format == "compressed-tensors"
    found = logits(hf.AutoModelForCausalLM.from_pretrained(out))
    assert found.dtype == dtype
    assert aq.error(logits(decoded(out)), found).sqnr_db > 30


def test_layers_that_a_budget_s_groups_do_not_fit_stay_float(tmp_path):
    source = write_language_model(tmp_path / "source", intermediate_size=72)
    data = {"calibration": write_text(tmp_path / "text.txt"), "samples": 4, "seq_len": 16}
    report = aq.quantize_checkpoint(source, tmp_path / "out", bits=5, **data)
    assert "not a multiple of 32" in report.skipped["model.layers.0.mlp.down_proj.weight"]
    assert any("keeps 21% of the weights as floats" in notice for notice in report.notices)
    assert torch.equal(logits(load_float32(tmp_path / "out")), logits(decoded(tmp_path / "out")))


def test_a_tied_embedding_is_packed_once_and_serves_as_the_head(tmp_path):
    source = write_language_model(tmp_path / "source", tie_word_embeddings=True)
    out = tmp_path / "out"
    assert aq.quantize_checkpoint(source, out, include="embed_tokens").format == "anyquant"
    model = aq.load_pretrained(out, dtype=torch.float32)
    assert model.lm_head.weight_quantizer is model.model.embed_tokens.weight_quantizer
    torch.testing.assert_close(logits(model), logits(decoded(out)))


def test_the_embedding_of_a_model_without_a_head_is_not_tied(tmp_path):
    source, out = write_language_model(tmp_path / "source", "bert", hf.AutoModel), tmp_path / "out"
    report = aq.quantize_checkpoint(source, out, include="word_embeddings")
    assert report.format == "compressed-tensors"
    weight = hf.AutoModel.from_pretrained(out).embeddings.word_embeddings.weight
    ours = aq.load(out, backend="torch")["embeddings.word_embeddings.weight"]
    assert torch.equal(weight, ours.dequantize())


@pytest.mark.usefixtures("float_products")
def test_split_tensors_stay_float_if_compressed_tensors_is_asked_for(tmp_path):
    source = write_language_model(tmp_path / "source", "nomic_bert", hf.AutoModel, pad_token_id=0)
    report = aq.quantize_checkpoint(source, tmp_path / "out", format="compressed-tensors")
    assert "splits" in report.skipped["encoder.layers.0.attn.Wqkv.weight"]
    model, found = hf.AutoModel.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not found["missing_keys"]
    assert torch.equal(model(TOKENS)[0], aq.load_pretrained(tmp_path / "out")(TOKENS)[0])


def test_transposed_experts_are_grouped_along_their_inputs(tmp_path):
    source = write_language_model(tmp_path / "source", "gpt_oss", **MODELS["gpt_oss"])
    aq.quantize_checkpoint(source, tmp_path / "out", "int4-g32", method="minmax")
    name = "model.layers.0.mlp.experts.down_proj"
    weight = load_file(source / "model.safetensors")[name]
    expected = aq.fake_quantize(weight.mT, "int4-g32", scale_dtype="bf16").mT
    assert torch.equal(aq.load(tmp_path / "out", backend="torch")[name].dequantize(), expected)
    with pytest.raises(aq.CheckpointError, match=r"experts\.\w+ is assembled"):
        aq.save_model(aq.load_pretrained(tmp_path / "out"), tmp_path / "state.safetensors")


@pytest.mark.parametrize("scheme", ["int4-g32", "int8-row", "nf4"])
def test_convolutions_are_quantized_as_in_memory(tmp_path, scheme):
    source, out, images = tmp_path / "source", tmp_path / "out", torch.randn(2, 3, 32, 32)
    model = resnet(source)
    report = aq.quantize_checkpoint(source, out, scheme)
    assert len(report.layers) == 9
    expected = aq.quantize_model(model, scheme)
    for loaded in (aq.load_pretrained(out), aq.load_model(resnet(tmp_path / "again"), out)):
        assert torch.equal(loaded(images).logits, expected(images).logits)
        aq.save_model(loaded, tmp_path / "state.safetensors")
        restored = aq.load_model(resnet(tmp_path / "again"), tmp_path / "state.safetensors")
        assert torch.equal(restored(images).logits, expected(images).logits)
    aq.dequantize_checkpoint(out, tmp_path / "decoded")
    floats = hf.ResNetForImageClassification.from_pretrained(tmp_path / "decoded")
    torch.testing.assert_close(floats(images).logits, expected(images).logits)
    printed = run_command(f"anyquant compare {source} {out} --json")
    assert len(json.loads(printed)["results"][0]["layers"]) == 9


def test_a_checkpoint_that_does_not_fit_leaves_the_model_as_it_was(tmp_path):
    resnet(tmp_path / "source")
    aq.quantize_checkpoint(tmp_path / "source", tmp_path / "out")
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[128, 512], depths=[1, 1])
    model = hf.ResNetForImageClassification(config)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(aq.CheckpointError, match=r"stages\.1.* in the model"):
        aq.load_model(model, tmp_path / "out")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"activations": "fp8_e4m3-row"}, {"activations": "fp8_e4m3"}, {"kv_cache": "fp8_e4m3"}],
    ids=str,
)
def test_activations_are_rounded_as_in_transformers(tmp_path, options):
    source, out = write_language_model(tmp_path / "source"), tmp_path / "out"
    data = {"calibration": write_text(tmp_path / "text.txt"), "samples": 4, "seq_len": 16}
    aq.quantize_checkpoint(source, out, "fp8_e4m3-row", method="minmax", **options, **data)
    ours, theirs = logits(aq.load_pretrained(out, dtype="float32")), logits(load_float32(out))
    assert (ours - theirs).norm() < 0.1 * (logits(decoded(out)) - theirs).norm()


def test_generation_follows_the_folder_s_settings(tmp_path):
    source, out = write_language_model(tmp_path / "source", "gpt2"), tmp_path / "out"
    hf.GenerationConfig(max_new_tokens=3, min_new_tokens=3, eos_token_id=0).save_pretrained(source)
    aq.quantize_checkpoint(source, out)
    tokens = aq.load_pretrained(out, dtype="float32").generate(TOKENS)
    assert tokens.shape == (1, 8)
    assert torch.equal(tokens, decoded(out).generate(TOKENS))


def test_a_config_may_give_a_dtype_for_each_module(tmp_path):
    source, out = write_language_model(tmp_path / "source"), tmp_path / "out"
    aq.quantize_checkpoint(source, out)
    expected = logits(aq.load_pretrained(out))
    edit_config(out, dtype={"": str(expected.dtype).removeprefix("torch.")})
    assert torch.equal(logits(aq.load_pretrained(out)), expected)


def test_a_missing_tensor_is_an_error_unless_the_user_chose_the_class(tmp_path):
    source, out = write_language_model(tmp_path / "source"), tmp_path / "out"
    aq.quantize_checkpoint(source, out)
    with pytest.warns(aq.AnyquantWarning, match="no tensor for score.weight"):
        model = aq.load_pretrained(out, model_class=hf.LlamaForSequenceClassification)
    assert logits(model).shape == (1, 2)
    with pytest.raises(aq.OptionError, match="model_class"):
        aq.load_pretrained(out, model_class=hf.AutoModel)
    tensors = load_file(out / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, out / "model.safetensors")
    with pytest.raises(aq.CheckpointError, match=r"no tensor for model\.norm\.weight"):
        aq.load_pretrained(out)


def test_a_config_that_does_not_fit_the_tensors_is_refused(tmp_path):
    source, out = write_language_model(tmp_path / "source"), tmp_path / "out"
    aq.quantize_checkpoint(source, out)
    edit_config(out, intermediate_size=128)
    with pytest.raises(aq.CheckpointError, match=r"mlp\.\w+\.weight has shape"):
        aq.load_pretrained(out)


def test_a_known_architecture_needs_neither_torch_nor_transformers(tmp_path):
    source = write_language_model(tmp_path / "source", "t5", hf.AutoModel)
    code = (
        "import sys, anyquant as aq; report = aq.quantize_checkpoint(*sys.argv[1:]);"
        "assert not {'torch', 'transformers'} & sys.modules.keys();"
        "assert not any('unverified' in notice for notice in report.notices)"
    )
    subprocess.run([sys.executable, "-c", code, source, tmp_path / "out"], check=True)


@pytest.mark.parametrize("kind", ["gpt2", "t5", "nomic_bert", "mixtral"])
def test_transformers_gives_the_table_s_answers(tmp_path, kind, monkeypatch):
    source = write_language_model(tmp_path / "source", kind, hf.AutoModel, pad_token_id=0)
    by_table = aq.quantize_checkpoint(source, tmp_path / "first")
    monkeypatch.setattr(architecture, "_table", dict)
    asked = aq.quantize_checkpoint(source, tmp_path / "second")
    assert (asked.format, asked.layers, asked.notices) == (
        by_table.format,
        by_table.layers,
        by_table.notices,
    )
    first, second = (
        json.loads((tmp_path / n / "config.json").read_text()) for n in ("first", "second")
    )
    decodes = [each.get("quantization_config", {}).get("dequantize") for each in (first, second)]
    assert decodes[0] == decodes[1]


def test_an_unknown_architecture_is_unverified(tmp_path):
    source, out = write_language_model(tmp_path / "source"), tmp_path / "out"
    edit_config(source, model_type="home_made")
    report = aq.quantize_checkpoint(source, out)
    assert (report.format, report.loading_code) == ("compressed-tensors", None)
    assert any("unverified" in notice and "home_made" in notice for notice in report.notices)
    with pytest.raises(aq.CheckpointError, match="does not know the model type 'home_made'"):
        aq.load_pretrained(out)
