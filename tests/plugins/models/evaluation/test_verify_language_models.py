"""Coarse and calibrated outputs of a language model pass, and damaged ones fail."""

import gc
import json
import shutil
import weakref

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file

import anyquant as aq
import gguf_models
from damage import (
    assert_fails,
    assert_faithful,
    assert_passes,
    command,
    drop,
    edit_arrays,
    multiply_scales,
    swap,
    verify,
)

pytestmark = [pytest.mark.needs("torch", "sentencepiece", "transformers"), pytest.mark.slow]

FIRST, SECOND = "model.layers.0.", "model.layers.1."
DOWN, UP, KEYS, NORM = "mlp.down_proj", "mlp.up_proj", "self_attn.k_proj", "input_layernorm"
OWN = {"format": "anyquant"}
DAMAGED_OUTPUTS = {
    "int4": ("int4-g32", {}),
    "int8, own format": ("int8-row", OWN),
    "int2, own format": ("int2-g32", OWN),
    "int3, gptq": ("int3-g32", {"method": "gptq"}),
    "int4, awq": ("int4-asym-g32", {"method": "awq"}),
    "int4, compensated, own format": ("int4-g32", {"method": "compensated", **OWN}),
    "int2, compensated": ("int2-g32", {"method": "compensated"}),
    "int8, smoothquant": ("int8-row", {"method": "smoothquant", "activations": "int8-row"}),
}
OTHER_OUTPUTS = {
    "int2 by tensor": ("int2", {"method": "minmax", **OWN}),
    "nf4": ("nf4", {}),
    "nvfp4": ("nvfp4", {}),
    "mxfp4": ("mxfp4", {}),
    "q4_k": ("q4_k", OWN),
    "a cast": ("fp16", OWN),
    "hqq": ("int3-asym-g32", {"method": "hqq"}),
    "clipped": ("int4", {"method": "percentile", "percentile": 90}),
    "embeddings": ("int4-g32", {"include": ["embed_tokens", "lm_head"]}),
    "static fp8": ("fp8_e4m3", {"method": "smoothquant", "activations": "fp8_e4m3"}),
    "static int8": ("int8", {"method": "smoothquant", "activations": "int8"}),
    "kv cache": ("int8-row", {"method": "gptq", "kv_cache": "fp8_e4m3"}),
    "a budget": ("int4-g32", {"method": "compensated", "bits": 3.5}),
}
DAMAGES = {
    "a layer dropped": (drop(SECOND + DOWN), SECOND + DOWN),
    "a norm dropped": (drop(SECOND + NORM), SECOND + NORM),
    "layers swapped": (swap(FIRST + KEYS, SECOND + KEYS), FIRST + KEYS),
    "norms swapped": (swap(FIRST + NORM, SECOND + NORM), "model.layers."),
    "a consumer's scales doubled": (multiply_scales(FIRST + DOWN), FIRST + DOWN),
    "a producer's scales doubled": (multiply_scales(FIRST + UP), FIRST + "mlp"),
    "scales halved": (multiply_scales(FIRST + KEYS, 0.5), FIRST + KEYS),
    "scales zeroed": (multiply_scales(FIRST + KEYS, 0), FIRST + KEYS),
    "one scale doubled": (multiply_scales(SECOND + KEYS, count=1), SECOND + KEYS),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_models.write_model(tmp_path_factory.mktemp("source"), attention_bias=True)


@pytest.fixture(scope="module")
def quantized(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    text = {"calibration": gguf_models.write_text(folder / "text.txt"), "samples": 8, "seq_len": 64}

    def output(name):
        scheme, options = (DAMAGED_OUTPUTS | OTHER_OUTPUTS)[name]
        if options.get("method") in ("gptq", "awq", "smoothquant", "compensated"):
            options = options | text
        if not (folder / name).exists():
            aq.quantize_checkpoint(source, folder / name, scheme, **options)
        return folder / name

    return output


@pytest.fixture
def out(quantized, tmp_path):
    return shutil.copytree(quantized("int4"), tmp_path / "out")


@pytest.mark.parametrize("name", DAMAGED_OUTPUTS | OTHER_OUTPUTS)
def test_an_output_that_is_only_quantized_passes(source, quantized, name):
    report = assert_faithful(source, quantized(name))
    assert report["inputs"] == "4 sentences"
    assert report["from_decoded"].keys() == {"logits"}


def test_the_report_tells_rounded_layers_from_calibrated_ones(source, quantized):
    counts = verify(source, quantized("int4"))["tensors"]
    assert counts == {"copied": 15, "rounded": 14}
    counts = verify(source, quantized("int8, smoothquant"))["tensors"]
    assert counts["calibrated"] == 14
    assert counts["rescaled"] >= 4


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", DAMAGED_OUTPUTS)
def test_a_damaged_output_fails(source, quantized, name, damage, tmp_path):
    change, tensor = DAMAGES[damage]
    output = shutil.copytree(quantized(name), tmp_path / "out")
    edit_arrays(output, change)
    assert_fails(source, output, tensor)


def test_the_distance_is_that_of_the_logits(source, out):
    from anyquant_plugins.models.data.sample_inputs import SENTENCES

    tokenizer = hf.AutoTokenizer.from_pretrained(source)

    def logits(folder):
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
        model(
            torch.tensor([[1]])
        )  # This decodes the weights, to the dtype that they were saved in.
        torch.nn.Module.float(model)
        batches = (tokenizer(text, return_tensors="pt").input_ids for text in SENTENCES)
        return torch.cat([model(ids).logits.detach().flatten() for ids in batches])

    before, after = logits(source), logits(out)
    distance = verify(source, out)["from_source"]["logits"]
    expected = ((after - before).norm() / before.norm()).item()
    assert distance["relative"] == pytest.approx(expected, 1e-4)
    assert distance["cosine"] == pytest.approx(
        torch.cosine_similarity(before, after, 0).item(), 1e-4
    )


def test_nearly_equal_layers_that_are_swapped_fail_though_the_outputs_stay(source, tmp_path):
    def make_alike(tensors):
        first = tensors[f"{FIRST}{KEYS}.weight"]
        tensors[f"{SECOND}{KEYS}.weight"] = first + 0.02 * tensors[f"{SECOND}{KEYS}.weight"]

    alike, out = shutil.copytree(source, tmp_path / "alike"), tmp_path / "out"
    edit_arrays(alike, make_alike)
    aq.quantize_checkpoint(alike, out, "int8-row")
    edit_arrays(out, swap(f"{FIRST}{KEYS}.weight", f"{SECOND}{KEYS}.weight"))
    report = assert_fails(alike, out, FIRST + KEYS, SECOND + KEYS)
    assert report["from_source"]["logits"]["relative"] < 0.05


@pytest.mark.parametrize("name", ["int8, own format", "int4, compensated, own format"])
def test_a_source_with_one_other_channel_fails(source, quantized, name, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    edit_arrays(other, lambda tensors: tensors[f"{FIRST}{DOWN}.weight"][:, 5].mul_(1.5))
    assert list(assert_fails(other, quantized(name))["damaged"]) == [f"{FIRST}{DOWN}.weight"]


def test_a_static_scale_is_checked_against_the_record(source, quantized, tmp_path):
    out = shutil.copytree(quantized("static int8"), tmp_path / "out")
    edit_arrays(out, lambda tensors: tensors[f"{FIRST}{KEYS}.input_scale"].mul_(1.01))
    assert list(assert_fails(source, out)["damaged"]) == [f"{FIRST}{KEYS}.input_scale"]


def test_a_config_that_changes_the_computation_fails(source, out):
    gguf_models.edit_json(out / "config.json", hidden_act="relu")
    assert not assert_fails(source, out, "away from what the stored weights give")["damaged"]


def test_a_layer_that_only_the_runtime_misses_fails(source, out):
    gguf_models.edit_json(out / "config.json", mlp_bias=True)
    assert f"{FIRST}{UP}.bias" in assert_fails(source, out)["missing"]


def test_stray_and_misshapen_tensors_are_named(source, out):
    edit_arrays(
        out, lambda t: t.update({"stray": torch.ones(3), "model.norm.weight": torch.ones(3)})
    )
    report = assert_fails(source, out)
    assert (report["unexpected"], report["misshapen"]) == (["stray"], ["model.norm.weight"])


def test_the_tensors_that_the_source_itself_lacks_or_adds_are_not_blamed(source, tmp_path):
    odd = shutil.copytree(source, tmp_path / "odd")
    edit_arrays(odd, lambda tensors: tensors.update(stray=tensors.pop("model.norm.weight")))
    aq.quantize_checkpoint(odd, tmp_path / "out", "int8-row")
    assert_passes(odd, tmp_path / "out")


def test_a_stored_copy_of_a_tied_head_may_be_left_out(tmp_path):
    tied = gguf_models.write_model(tmp_path / "tied", tie_word_embeddings=True)
    edit_arrays(
        tied, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    )
    aq.quantize_checkpoint(tied, tmp_path / "out")
    assert_passes(tied, tmp_path / "out")


@pytest.mark.parametrize("kind", ["gpt2", "gemma"])
def test_equalized_conv1d_layers_and_shifted_norms_pass(kind, tmp_path):
    model = (
        gguf_models.write_model(tmp_path / "model", kind, head_dim=16)
        if kind == "gemma"
        else gguf_models.write_model(tmp_path / "model", kind)
    )
    text = {
        "calibration": gguf_models.write_text(tmp_path / "text.txt"),
        "samples": 4,
        "seq_len": 64,
    }
    aq.quantize_checkpoint(model, tmp_path / "out", "int4-g32", method="smoothquant", **text)
    assert assert_faithful(model, tmp_path / "out")["tensors"]["rescaled"]


def test_a_single_file_is_loaded_with_the_source_s_config(source, tmp_path):
    aq.quantize_checkpoint(source, tmp_path / "out.safetensors")
    assert assert_passes(source, tmp_path / "out.safetensors")["runtime"] == "aq.load_pretrained"


def test_quantize_verifies_after_its_summary(source, tmp_path):
    result = command("quantize", source, tmp_path / "out", "--verify")
    assert result.exit_code == 0
    assert result.stdout.index("Load it with") < result.stdout.index("from decoded weights")
    assert result.stdout.splitlines()[-1].startswith(f"Verified: {tmp_path / 'out'} is faithful")
    result = command("quantize", source, tmp_path / "again", "--verify", "--json")
    assert json.loads(result.stdout)["verification"]["status"] == "passed"


def test_the_text_names_the_problem(source, out):
    edit_arrays(out, multiply_scales(FIRST + KEYS))
    result = command("verify", source, out)
    assert result.exit_code == 1
    assert f"Problem: {FIRST}{KEYS}.weight is up to" in result.stdout
    assert result.stdout.splitlines()[-1].startswith(f"Broken: {out}")


def test_every_command_merges_an_adapter_into_its_source(source, tmp_path):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["k_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    shapes = {"A": (4, 64), "B": (32, 4)}
    factors = {
        f"base_model.model.{layer}{KEYS}.lora_{side}.weight": torch.randn(shape) / 2
        for layer in (FIRST, SECOND)
        for side, shape in shapes.items()
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    merging = ("--adapter", adapter)
    assert (
        command("quantize", source, out, "--scheme", "int8-row", "--verify", *merging).exit_code
        == 0
    )
    assert assert_passes(source, out, *merging)["from_source"]["logits"]["relative"] < 0.1
    assert_fails(source, out, FIRST + KEYS)

    def result(*arguments):
        return [json.loads(command(*arguments, "--json", *each).stdout) for each in (merging, ())]

    merged, plain = (
        each["results"][0]["error"]["sqnr_db"] for each in result("compare", source, out)
    )
    assert merged > 35 > 10 > plain
    merged, plain = (each["results"] for each in result("compare", source, "--schemes", "int4"))
    assert merged[0]["error"]["max_error"] > 2 * plain[0]["error"]["max_error"]
    text = (
        "--text",
        gguf_models.write_text(tmp_path / "text.txt"),
        "--samples",
        2,
        "--seq-len",
        32,
    )
    merged, plain = (each["kl"] for each in result("evaluate", source, out, *text))
    assert merged < plain / 10


@pytest.mark.parametrize("format", ["compressed-tensors", "anyquant"])
def test_the_floats_in_memory_do_not_grow_with_depth(format, tmp_path):
    def note(module, inputs, output):
        if isinstance(module, hf.LlamaModel) and module not in seen:
            seen.add(module)
            tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)]
            floats = [x.untyped_storage() for x in tensors if x.dtype == torch.float32 and x.is_cpu]
            peaks[-1] = max(peaks[-1], sum({x.data_ptr(): x.nbytes() for x in floats}.values()))

    peaks, weights, seen = [], [], weakref.WeakSet()
    for depth in (2, 6):
        sizes = {"num_hidden_layers": depth, "intermediate_size": 1024}
        source = gguf_models.write_model(tmp_path / f"model{depth}", **sizes)
        report = aq.quantize_checkpoint(source, tmp_path / f"out{depth}", "int8-row", format=format)
        peaks.append(0)
        weights.append(report.source_bytes / 2)
        with torch.nn.modules.module.register_module_forward_hook(note):
            assert_faithful(source, report.output)
    assert peaks[0] > 0
    assert peaks[1] - peaks[0] < 0.5 * (weights[1] - weights[0])  # It would be 4 for a whole model.
