"""Exported checkpoints, loaded by transformers with compressed-tensors."""

import json

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import anyquant as aq

pytestmark = [pytest.mark.needs("torch", "transformers"), pytest.mark.versions]

SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENS = torch.tensor([[3, 14, 15, 92, 65]])


def tiny(folder, kind="llama", dtype=torch.bfloat16, auto=hf.AutoModelForCausalLM, **config):
    torch.manual_seed(0)
    auto.from_config(hf.AutoConfig.for_model(kind, **SIZES | config)).to(dtype).save_pretrained(
        folder
    )
    return folder


def load(folder, auto, **options):
    model, found = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    return model.eval()


def check_against_our_decoding(
    out, auto=hf.AutoModelForCausalLM, same_outputs=True, packed_too=True
):
    """Decoded at load time, or left packed until the first call: the weights are ours."""
    aq.dequantize_checkpoint(out, out.with_name("decoded"))
    ours = load(out.with_name("decoded"), auto)
    decoding = {"quantization_config": hf.CompressedTensorsConfig(dequantize=True)}
    for options in [decoding, {}] if packed_too else [decoding]:
        theirs = load(out, auto, **options)
        with torch.no_grad():
            same = torch.equal(theirs(TOKENS).logits, ours(TOKENS).logits)
        assert same or not same_outputs
        loaded = dict(theirs.named_parameters())
        for name, weight in ours.named_parameters():
            assert torch.equal(loaded[name], weight), name


@pytest.mark.parametrize(
    ("scheme", "storage"),
    [
        *[(f"int{bits}-g32", "pack-quantized") for bits in range(2, 9)],
        *[(f"int{bits}-asym-g16", "pack-quantized") for bits in (3, 4, 8)],
        ("uint4-g32", "pack-quantized"),
        ("uint8-row", "pack-quantized"),
        ("int5-asym", "pack-quantized"),
        ("int4-asym-8x16", "pack-quantized"),
        ("int8-row", "pack-quantized"),
        ("int8", "int-quantized"),
        ("uint8", "int-quantized"),
        ("int8-32x32", "int-quantized"),
        *[(f"fp8_e4m3{suffix}", "float-quantized") for suffix in ("", "-row", "-g32", "-32x32")],
    ],
)
def test_each_scheme_family(tmp_path, scheme, storage):
    aq.quantize_checkpoint(tiny(tmp_path / "source"), tmp_path / "out", scheme)
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["quantization_config"]["format"] == storage
    check_against_our_decoding(tmp_path / "out")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_dtypes_and_rows_that_end_within_a_word(tmp_path, dtype):
    source = tiny(tmp_path / "source", dtype=dtype, intermediate_size=50, tie_word_embeddings=True)
    aq.quantize_checkpoint(source, tmp_path / "out", "int3-asym-row")
    check_against_our_decoding(tmp_path / "out")


@pytest.mark.parametrize("scheme", ["int8-row", "fp8_e4m3-row"])
def test_dynamic_activations(tmp_path, scheme):
    source = tiny(tmp_path / "source")
    aq.quantize_checkpoint(source, tmp_path / "out", scheme, activations=scheme)
    check_against_our_decoding(tmp_path / "out", same_outputs=False)
    layer = load(tmp_path / "out", hf.AutoModelForCausalLM).model.layers[0].mlp.up_proj
    assert layer.quantization_scheme.input_activations.strategy == "token"


def test_included_and_ignored_layers(tmp_path):
    options = {"include": "lm_head", "ignore": "layers.1.mlp"}
    aq.quantize_checkpoint(tiny(tmp_path / "source"), tmp_path / "out", **options)
    check_against_our_decoding(tmp_path / "out")


@pytest.mark.parametrize(("scheme", "packed"), [("int4-g32", True), ("fp8-row", False)])
def test_an_included_embedding(tmp_path, scheme, packed):
    source = tiny(tmp_path / "source")
    aq.quantize_checkpoint(source, tmp_path / "out", scheme, include="embed_tokens")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["quantization_config"].get("dequantize", False) == packed
    check_against_our_decoding(tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("qwen2", {}),
        ("phi3", {}),
        ("gpt_neox", {}),
        ("starcoder2", {}),
        ("opt", {"ffn_dim": 96}),
        ("mixtral", {"num_local_experts": 4}),
        (
            "qwen2_moe",
            {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
        ),
    ],
)
@pytest.mark.parametrize("scheme", ["int4-g32", "int3-row", "fp8-row"])
def test_other_architectures(tmp_path, kind, config, scheme):
    aq.quantize_checkpoint(tiny(tmp_path / "source", kind, **config), tmp_path / "out", scheme)
    check_against_our_decoding(tmp_path / "out")


def test_linear_layers_with_conv1d_s_names(tmp_path):
    aq.quantize_checkpoint(tiny(tmp_path / "source", "gpt_bigcode"), tmp_path / "out")
    # transformers cannot build this architecture around packed weights.
    check_against_our_decoding(tmp_path / "out", packed_too=False)


def test_experts_are_never_written_in_a_scheme_that_loads_wrongly(tmp_path):
    source, out = tiny(tmp_path / "source", "mixtral", num_local_experts=4), tmp_path / "out"
    with pytest.raises(aq.CheckpointError, match=r"load experts .* wrongly"):
        aq.quantize_checkpoint(source, out, "int4-asym-g32", format="compressed-tensors")
    with pytest.raises(aq.CheckpointError, match=r"with activations, int8-row is stored unpacked"):
        aq.quantize_checkpoint(source, out, "int8-row", activations="int8-row")
    assert aq.quantize_checkpoint(source, out, "int4-asym-g32").format == "anyquant"


def test_unquantized_experts_load_beside_fp8_and_are_flagged_beside_integers(tmp_path):
    source, out = tiny(tmp_path / "source", "mixtral", num_local_experts=4), tmp_path / "out"
    assert not aq.quantize_checkpoint(source, out, "fp8-row", ignore="experts").notices
    check_against_our_decoding(out)
    options = {"ignore": "experts", "force": True}
    assert aq.quantize_checkpoint(source, out, "int4-g32", **options).format == "anyquant"
    report = aq.quantize_checkpoint(source, out, "int4-g32", format="compressed-tensors", **options)
    assert "aq.load_pretrained" in report.loading_code
    assert "cannot load unquantized experts" in report.notices[0]
    with pytest.raises(RuntimeError, match="conversion"):
        hf.AutoModelForCausalLM.from_pretrained(out)


def test_an_encoder_with_a_tied_head(tmp_path):
    source = tiny(tmp_path / "source", "bert", auto=hf.AutoModelForMaskedLM)
    aq.quantize_checkpoint(source, tmp_path / "out")
    check_against_our_decoding(tmp_path / "out", hf.AutoModelForMaskedLM)


def test_our_own_format_is_not_mistaken_for_a_model(tmp_path):
    aq.quantize_checkpoint(tiny(tmp_path / "source"), tmp_path / "out", format="anyquant")
    with pytest.raises(OSError, match="no file named"):
        hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")


@pytest.mark.parametrize(
    ("scheme", "activations"), [("mxfp4", None), ("mxfp8", None), ("mxfp8", "mxfp8")]
)
def test_mx_layers_load(tmp_path, scheme, activations):
    aq.quantize_checkpoint(
        tiny(tmp_path / "source"), tmp_path / "out", scheme, activations=activations
    )
    check_against_our_decoding(tmp_path / "out", same_outputs=activations is None)


def test_nvfp4_loads_and_fused_layers_share_a_scale_across_shards(tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(tiny(tmp_path / "whole"))
    model.save_pretrained(tmp_path / "source", max_shard_size="10KB")
    aq.quantize_checkpoint(tmp_path / "source", tmp_path / "out", "nvfp4", method="minmax")
    stored = load_file(tmp_path / "out" / "model.safetensors")
    for group in (
        ["self_attn.q", "self_attn.k", "self_attn.v"],
        ["mlp.gate", "mlp.up"],
        ["mlp.down"],
    ):
        names = [f"model.layers.1.{name}_proj.weight" for name in group]
        amax = max(model.get_parameter(name).abs().max().item() for name in names)
        (scale,) = {stored[f"{name}_global_scale"].item() for name in names}
        assert scale == pytest.approx(2688 / amax)

    # transformers rounds each block's scale to bfloat16 before it multiplies.
    decoding = hf.CompressedTensorsConfig(dequantize=True)
    theirs = load(tmp_path / "out", hf.AutoModelForCausalLM, quantization_config=decoding)
    for name, q in aq.load(tmp_path / "out", backend="torch").items():
        if isinstance(q, aq.QuantizedTensor):
            weight = theirs.get_parameter(name).float()
            torch.testing.assert_close(weight, q.dequantize("float32"), rtol=2**-7, atol=0)
            assert torch.equal(aq.quantize(weight, "nvfp4", params=q.params).codes, q.codes)
