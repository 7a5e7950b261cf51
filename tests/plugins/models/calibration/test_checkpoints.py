"""Calibrating and evaluating checkpoints, judged by transformers."""

import dataclasses
import json
import shutil
import sys
import weakref

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import anyquant as aq
from anyquant.extend import TensorInfo
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.checkpoint.plan.planner import make_plan, reviewed
from anyquant_plugins.models.checkpoint.sources.language_model import load_model
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.cli import main
from anyquant_plugins.models.data.corpus import read_corpus, windows_of
from anyquant_plugins.models.evaluation.predictions import evaluate_checkpoint
from anyquant_plugins.models.formats.compressed_tensors.exporter import EXPORTER
from anyquant_plugins.models.libraries import streamed_weights as weights
from anyquant_plugins.models.policy.problems import Problems
from anyquant_plugins.models.policy.settings import Settings
from tiny_models import WORDS, load_float32, write_language_model, write_text

pytestmark = [pytest.mark.needs("torch", "transformers"), pytest.mark.versions]

SAMPLES, LENGTH = 8, 32


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_language_model(tmp_path_factory.mktemp("source"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def calibrated(source, out, scheme, text, **options):
    sizes = {"samples": SAMPLES, "seq_len": LENGTH}
    return aq.quantize_checkpoint(source, out, scheme, calibration=text, **sizes | options)


def evaluated(source, out, text):
    return evaluate_checkpoint(source, out, text, SAMPLES, LENGTH, None, lambda *_: None)


def tokens_of(text):
    words = text.read_text(encoding="utf-8").split()[: SAMPLES * LENGTH]
    return torch.tensor(list(map(WORDS.index, words))).view(SAMPLES, LENGTH)


@torch.no_grad()
def judged(source, out, text):
    tokens = tokens_of(text)
    p, q = (load_float32(f)(tokens, use_cache=True).logits[:, :-1] for f in (source, out))
    p, q = p.log_softmax(-1), q.log_softmax(-1)
    return {
        "perplexity": (-q.gather(2, tokens[:, 1:, None])).mean().exp().item(),
        "kl": (p.exp() * (p - q)).sum(-1).mean().item(),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean().item(),
    }


def test_the_command_calibrates_and_evaluates(source, out, text, capsys, monkeypatch, threads):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["anyquant", *line.split(), "--seq-len", "32"])
        with pytest.raises(SystemExit, match="0"):
            main()
        return capsys.readouterr().out

    shown = run(f"quantize {source} {out} --scheme int3-g16 --calibration {text} --samples 8")
    assert "14 layers in int3-g16" in shown
    assert [path.name for path in out.parent.iterdir()] == ["out"]
    result = json.loads(run(f"evaluate {source} {out} --text {text} --samples 8 --json"))
    for key, value in judged(source, out, text).items():
        assert result[key] == pytest.approx(value, rel=1e-4)
    assert f"{result['kl']:.5f} nats" in run(f"evaluate {source} {out} --text {text} --samples 8")
    aq.quantize_checkpoint(source, out, "int3-g16", force=True)
    assert result["kl"] < 0.7 * evaluated(source, out, text).kl


@pytest.mark.parametrize("activations", ["int8", "int8-asym", "fp8_e4m3", "int8-row"])
def test_activations_are_rounded_as_transformers_does(source, out, text, activations):
    scheme = activations.partition("-")[0] + "-row"
    calibrated(source, out, scheme, text, activations=activations, method="smoothquant")
    ours = evaluated(source, out, text).kl
    # Per token, transformers divides by 127.5 where we and vLLM divide by 127.
    tolerance = 0.2 if "row" in activations else 0.02
    assert ours == pytest.approx(judged(source, out, text)["kl"], rel=tolerance)
    aq.dequantize_checkpoint(out, out.with_name("floats"))
    assert judged(source, out.with_name("floats"), text)["kl"] < 0.9 * ours


def test_the_observer_sets_static_scales(source, out, text):
    name, scales = "model.layers.0.mlp.down_proj.input_scale", []
    for observer in (None, "percentile"):
        options = {"activations": "int8", "method": "minmax", "observer": observer, "force": True}
        calibrated(source, out, "int8-row", text, **options)
        scales.append(aq.load(out)[name].item())
    assert scales[1] < scales[0]


def test_a_file_with_other_names_cannot_be_evaluated(source, tmp_path, text):
    aq.save(renamed := tmp_path / "w.safetensors", {"blk.0.attn_q.weight": torch.ones(2, 2)})
    with pytest.raises(aq.CheckpointError, match="none of the tensor names"):
        evaluated(source, renamed, text)


def test_calibration_that_nothing_uses_is_reported(source, out, text):
    assert "had no effect" in calibrated(source, out, "int8-row", text, method="minmax").notices[0]


def test_kv_cache_scales_are_exported_and_evaluated(source, out, text):
    checkpoint = open_checkpoint(source)
    job = Job("compressed-tensors", as_file=False, settings=Settings(aq.Recipe("int8-row")))
    plan = make_plan(checkpoint, job, Problems())
    plan = dataclasses.replace(plan, kv_cache=aq.get_scheme("fp8_e4m3"))
    with pytest.raises(aq.CheckpointError, match="k_scale"):
        reviewed(plan, EXPORTER)
    values = {}
    for info in plan.tensors:
        value = checkpoint.read(info.name)
        values[info.name] = aq.quantize(value, info.scheme) if info.scheme else value
    names = [f"model.layers.{index}.self_attn.{end}_scale" for index in (0, 1) for end in "kv"]
    plan.tensors.extend(TensorInfo(name, (1,), "float32") for name in names)
    values.update(dict.fromkeys(names, torch.tensor([0.004])))
    EXPORTER.write(reviewed(plan, EXPORTER), iter(values.items()), out, False)
    theirs = judged(source, out, text)["kl"]
    assert theirs > 0.005
    assert evaluated(source, out, text).kl == pytest.approx(theirs, rel=0.02)


def test_a_recipe_s_mixed_schemes_load(tmp_path, out, text):
    source = write_language_model(tmp_path / "source")
    rules = {"layers.1.mlp": None, "down_proj": "fp8-row", "o_proj": "int3-asym-g16"}
    recipe = aq.Recipe("int4-g32", rules | {"lm_head": "int8-row"})
    assert "Do not load" in aq.quantize_checkpoint(source, out, recipe).notices[0]
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert (config["format"], len(config["config_groups"])) == ("mixed-precision", 4)
    theirs = hf.AutoModelForCausalLM.from_pretrained(out)
    theirs(tokens_of(text))
    for name, value in aq.load(out, backend="torch").items():
        if isinstance(value, aq.QuantizedTensor):
            assert torch.equal(theirs.get_parameter(name), value.dequantize()), name


def test_a_size_budget_on_the_model_s_own_text(source, out, text):
    report = calibrated(source, out, "int4-g32", "self", bits=5, method="mse")
    assert 4.8 < report.bits_per_weight <= 5
    assert len({layer.scheme for layer in report.layers}) > 1
    assert evaluated(source, out, text).kl == pytest.approx(judged(source, out, text)["kl"], 1e-4)
    model = load_model(open_checkpoint(source), None)
    written = model.generate(34, 6)
    assert written == model.generate(34, 6)
    assert len(set(map(tuple, written))) == 34


@pytest.mark.parametrize("scheme", ["int3-asym-g16", "nvfp4"])
def test_conv1d_layers_stored_without_the_model_s_prefix(tmp_path, text, scheme):
    source = write_language_model(tmp_path / "source", "gpt2")
    stored = load_file(source / "model.safetensors")
    bare = {name.removeprefix("transformer."): value for name, value in stored.items()}
    save_file(bare, source / "model.safetensors", {"format": "pt"})
    out, plain = tmp_path / "out.safetensors", tmp_path / "plain"
    calibrated(source, out, scheme, text, format="anyquant")
    aq.quantize_checkpoint(source, plain, scheme, format="anyquant")
    assert evaluated(source, out, text).kl < 0.8 * evaluated(source, plain, text).kl


@pytest.mark.parametrize("kind", ["gpt_neox", "opt"])
def test_other_architectures(tmp_path, out, text, kind):
    source = write_language_model(tmp_path / "source", kind, ffn_dim=64, init_std=0.15)
    calibrated(source, out, "int4-g16", text, method="awq")
    assert evaluated(source, out, text).kl == pytest.approx(judged(source, out, text)["kl"], 1e-3)


def test_one_block_is_held_at_a_time(tmp_path, out, text, monkeypatch):
    source = write_language_model(tmp_path / "source", num_hidden_layers=4)
    held, counts, read = weakref.WeakKeyDictionary(), [], weights.read_tensor

    def watched(checkpoint, name, device):
        tensor = read(checkpoint, name, device)
        if ".layers." in name:
            held[tensor.untyped_storage()] = name.split(".")[2]
            counts.append(len(set(held.values())))
        return tensor

    monkeypatch.setattr(weights, "read_tensor", watched)
    calibrated(source, out, "int4-g32", text, samples=2)
    assert max(counts) == 1


def test_records_end_as_documents_and_chats_use_the_template(source, tmp_path):
    chat = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "é"}]
    file = tmp_path / "data.jsonl"
    file.write_text(f'{{"text": "w0 w5"}}\n\n{json.dumps({"messages": chat})}\n', "utf-16")
    windows = windows_of(read_corpus(file), load_model(open_checkpoint(source), None), 3, 3)
    words = [" ".join(WORDS[token] for token in window) for window in windows]
    assert words == ["w0 w5 <end>", "user w1 <end>", "assistant é <end>"]


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({"samples": 50}, {}, "has 600 tokens.* 1,600.*--samples 18"),
        ({"seq_len": 65}, {}, "at most 64 tokens"),
        ({"bits": 2.1}, {}, "the least is 2.50"),
        ({"device": "abacus"}, {}, "cannot move to device"),
        ({}, {"model_type": "novel", "auto_map": {"AutoConfig": "a.B"}}, "runs no code"),
        ({}, {"model_type": "vit", "architectures": ["ViTModel"]}, "no tensor holds it"),
        ({}, {"intermediate_size": 96}, "the config implies"),
        ({}, {"num_hidden_layers": 3}, "no tensor holds it"),
    ],
)
def test_what_cannot_work_is_refused(source, tmp_path, out, text, options, config, message):
    file = shutil.copytree(source, tmp_path / "source") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(aq.AnyquantError, match=message):
        calibrated(file.parent, out, "int4-g32", text, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_layers_that_the_config_lacks_get_a_notice(source, tmp_path, out, text):
    file = shutil.copytree(source, tmp_path / "source") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_hidden_layers": 1}))
    notices = calibrated(file.parent, out, "int4-g32", text).notices
    assert any("does not reach" in each and "layers.1." in each for each in notices)


def test_a_missing_tokenizer_is_refused(source, tmp_path, out, text):
    bare = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(aq.CheckpointError, match="has no tokenizer"):
        calibrated(bare, out, "int8-row", text)
