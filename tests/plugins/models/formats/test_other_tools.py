"""Checkpoints of GPTQModel and ModelOpt, beside those tools' own decoding of them."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from other_tools import CASES, STORED, UP, altered, assert_same_values, stored_arrays
from paths import FIXTURES
from pieces import assert_rows_match

SCHEMES = {
    "awq": "uint4-g32 (fp16 scale)",
    "gptq-3-asym-ordered": "uint3-g32-p64 (fp16 scale)",
    "gptq-4": "int4-g32 (fp16 scale)",
    "gptq-8-row": "int8-row (fp16 scale)",
    "modelopt-fp8": "fp8_e4m3",
    "modelopt-nvfp4": "nvfp4",
}


def digests(tensors, case):
    expected = json.loads((STORED / case / "expected.json").read_text())
    values = {name: tensors[name].dequantize("float16") + np.float16(0) for name in expected}
    return {name: hashlib.sha256(x).hexdigest() for name, x in values.items()}, expected


@pytest.mark.parametrize("case", CASES)
def test_the_values_are_the_tools_own(case):
    tensors = aq.load(STORED / case)
    actual, expected = digests(tensors, case)
    assert actual == expected
    assert len(expected) == 7
    if case in SCHEMES:
        assert str(tensors[f"{UP}.weight"].scheme) == SCHEMES[case]
    assert_rows_match(STORED / case)


@pytest.mark.parametrize("case", CASES)
def test_the_commands_read_it(case, command, tmp_path):
    assert f"{UP}.weight" in command(f"inspect {STORED / case}").out
    assert command(f"dequantize {STORED / case} floats --dtype float32").code == 0
    assert {path.name for path in (tmp_path / "floats").glob("[!.]*")} == {
        "config.json",
        "model.safetensors",
    }
    assert "quantization" not in (tmp_path / "floats/config.json").read_text()
    assert len(aq.load(tmp_path / "floats")) == 12
    compared = json.loads(command(f"compare floats {STORED / case} --json").out)
    assert json.dumps(compared).count('"max_error": 0.0') >= 7


def test_an_activation_order_takes_no_more_room(tmp_path):
    name = f"{UP}.weight"
    ordered, plain = (aq.load(STORED / case)[name] for case in ("gptq-4-ordered", "gptq-4"))
    assert ordered.nbytes == plain.nbytes
    groups = stored_arrays(STORED / "gptq-4-ordered")[f"{UP}.g_idx"]
    assert groups[ordered.scheme.transform.order].tolist() == [0] * 32 + [1] * 32


def test_a_stored_activation_order_opens():
    actual, expected = digests(aq.load(FIXTURES / "version-3.safetensors"), "gptq-4-ordered")
    assert actual == expected


@pytest.mark.parametrize(
    ("case", "file", "keys"),
    [
        ("gptq-4", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("modelopt-nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_may_be_in_a_file_of_their_own(case, file, keys, tmp_path):
    folder = shutil.copytree(STORED / case, tmp_path / "old")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / file).write_text(json.dumps(keys), encoding="utf-8-sig")
    assert_same_values(aq.load(folder), aq.load(STORED / case))


def test_the_zero_biases_of_autogptq_are_left_out(tmp_path):
    folder = altered(STORED / "gptq-4", tmp_path, {f"{UP}.bias": np.zeros(64, np.float16)})
    assert aq.load(folder).keys() == aq.load(STORED / "gptq-4").keys()
    folder = altered(STORED / "gptq-4", tmp_path, {f"{UP}.bias": np.ones(64, np.float16)})
    assert f"{UP}.bias" in aq.load(folder)


@pytest.mark.parametrize(
    ("case", "scheme"), [("modelopt-fp8", "fp8_e4m3"), ("modelopt-nvfp4", "nvfp4")]
)
def test_modelopts_static_scales_are_read(case, scheme):
    checkpoint, stored = open_checkpoint(STORED / case), stored_arrays(STORED / case)
    assert checkpoint.activations[UP] == aq.get_scheme(scheme)
    assert checkpoint.kv_cache == {"model.layers.0.self_attn": aq.get_scheme("fp8_e4m3")}
    cached = checkpoint.read("model.layers.0.self_attn.k_scale")
    assert cached == stored["model.layers.0.self_attn.k_proj.k_scale"]
    if scheme == "nvfp4":
        assert checkpoint.read(f"{UP}.input_global_scale") == 1 / stored[f"{UP}.input_scale"]


@pytest.mark.parametrize(
    ("case", "arrays", "settings", "cause"),
    [
        ("gptq-4", {"qzeros": None}, {}, "qzeros is missing"),
        ("gptq-4", {"qweight": None}, {}, "qweight is missing"),
        ("gptq-4", {"scales": np.ones((3, 64), "f2")}, {}, "the config implies"),
        ("gptq-4", {"scales": np.full((2, 64), np.inf, "f2")}, {}, "NaN or infinite"),
        ("gptq-4", {"qzeros": np.zeros((2, 8), "i4")}, {}, "says that it is symmetric"),
        ("gptq-4", {"g_idx": np.zeros(64, "i4")}, {}, "32 columns in each group"),
        ("gptq-4", {"weight": np.ones((64, 64), "f2")}, {}, "both as floats and quantized"),
        ("gptq-4", {}, {"bits": 8}, "the config implies"),
        ("gptq-4", {}, {"bits": 9}, "codes of 9 bits"),
        ("gptq-4", {}, {"group_size": 0}, "group_size is 0"),
        ("gptq-4", {}, {"checkpoint_format": "marlin"}, "layout 'marlin'"),
        ("awq", {}, {"version": "gemv"}, "layout 'gemv'"),
        ("awq", {"qweight": np.zeros((64, 4), "i4")}, {}, "the config implies"),
        ("modelopt-fp8", {"weight_scale": None}, {}, "weight_scale is missing"),
        ("modelopt-fp8", {"weight": None}, {}, "weight is missing"),
        ("modelopt-fp8", {}, {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, {}, "weight_scale_2 is missing"),
        ("modelopt-nvfp4", {"pre_quant_scale": np.ones(64, "f2")}, {}, "pre_quant_scale"),
    ],
)
def test_an_inconsistent_checkpoint_is_named(case, arrays, settings, cause, tmp_path):
    arrays = {f"{UP}.{name}": array for name, array in arrays.items()}
    with pytest.raises(aq.AnyquantError, match=f"{tmp_path.name}.*{cause}"):
        aq.load(altered(STORED / case, tmp_path, arrays, **settings))


@pytest.mark.needs("torch", "transformers")
@pytest.mark.parametrize("case", [case for case in CASES if "modelopt" not in case])
def test_the_packed_model_computes_what_its_floats_do(case, tmp_path):
    import torch
    import transformers

    aq.dequantize_checkpoint(STORED / case, tmp_path / "floats", dtype="float32")
    floats = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "floats", dtype="float32")
    packed, tokens = aq.load_pretrained(STORED / case, dtype="float32"), torch.arange(20)[None]
    torch.testing.assert_close(packed(tokens).logits, floats(tokens).logits, rtol=1e-4, atol=1e-4)
    aq.save_model(packed, tmp_path / "again.safetensors")
    again = aq.load_model(floats, tmp_path / "again.safetensors")
    assert torch.equal(again(tokens).logits, packed(tokens).logits)
