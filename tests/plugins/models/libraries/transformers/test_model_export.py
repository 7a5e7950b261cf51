"""transformers models, quantized in memory and loaded back by transformers."""

import copy

import pytest
import torch
import transformers as hf

import anyquant as aq

pytestmark = pytest.mark.needs("torch", "transformers")

SIZES = {
    "vocab_size": 100,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BATCHES = list(torch.randint(100, (2, 4, 24), generator=torch.Generator().manual_seed(0)))
TOKENS = BATCHES[0][:1]


def build(kind="llama", dtype=torch.float32, **config):
    torch.manual_seed(0)
    own = {"intermediate_size": 96, "num_key_value_heads": 2} if kind == "llama" else {}
    config = hf.AutoConfig.for_model(kind, **SIZES, **own, **config)
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def through_transformers(model, folder):
    aq.export_model(model, folder)
    loaded, found = hf.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    loaded(TOKENS)  # which decodes its weights
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    for name, module in model.named_modules():
        theirs = loaded.get_submodule(name) if "_quantizer" not in name else None
        if theirs is not None and hasattr(module, "weight"):
            assert torch.equal(theirs.weight, module.weight), name
    return loaded.eval()


@pytest.mark.parametrize(
    ("scheme", "dtype", "tied"),
    [
        ("int4-g32", torch.bfloat16, True),
        (
            aq.Recipe("int3-asym-g32", {"mlp": "int8-row", "lm_head": "fp8-row"}),
            torch.float32,
            False,
        ),
        (
            aq.Recipe("int4-g32", {"layers.0": None, "embed_tokens": "fp8-row"}),
            torch.float16,
            False,
        ),
    ],
)
@pytest.mark.usefixtures("float_products")
def test_weights_only(tmp_path, scheme, dtype, tied):
    model = build(dtype=dtype, tie_word_embeddings=tied)
    loaded = through_transformers(
        aq.quantize_model(model, scheme, calibration=BATCHES), tmp_path / "o"
    )
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert ("lm_head.weight" in aq.load(tmp_path / "o")) != tied


@pytest.mark.parametrize(
    ("scheme", "activations", "dtype"),
    [
        ("int8-row", "int8", torch.float32),
        ("int8-row", "int8-asym", torch.bfloat16),
        ("fp8_e4m3", "fp8_e4m3", torch.float32),
    ],
)
def test_static_activations_and_cache(tmp_path, scheme, activations, dtype):
    model = build(dtype=dtype)
    aq.quantize_model(model, scheme, activations=activations, kv_cache="fp8", calibration=BATCHES)
    loaded, compared = through_transformers(model, tmp_path / "out"), 0
    for name, scale in model.named_buffers():
        if name.endswith(("scale", "zero_point")) and "weight_quantizer" not in name:
            module, _, part = name.replace("_quantizer.", "_").rpartition(".")
            assert getattr(loaded.get_submodule(module), part).item() == scale.item(), name
            compared += 1
    assert compared == 4 + 14 * (1 + activations.endswith("asym"))
    exact = dtype == torch.float32
    assert aq.error(loaded(TOKENS).logits, model(TOKENS).logits).sqnr_db > (60 if exact else 25)


def test_a_trained_model_exports(tmp_path):
    model = aq.prepare_qat(build(tie_word_embeddings=True), "int4-g32", learn_scales=True)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(model.parameters(), 0.01).step()
    expected = model(TOKENS).logits
    loaded = through_transformers(aq.convert_model(model), tmp_path / "out")
    assert torch.equal(loaded(TOKENS).logits, expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_cache_holds_fp8_values_and_generation_survives_saving(tmp_path, kind):
    model = aq.quantize_model(build(kind), "int8-row", kv_cache="fp8", calibration=BATCHES)
    attention = next(each for each in model.modules() if hasattr(each, "k_quantizer"))
    output = model(TOKENS, use_cache=True)
    cache = next(value for value in output.values() if isinstance(value, hf.Cache))
    keys, params = cache.layers[0].keys, aq.Params(attention.k_quantizer.scale)
    assert torch.equal(aq.fake_quantize(keys, "fp8", params=params), keys)
    torch.testing.assert_close(model(TOKENS, use_cache=False).logits, output.logits)
    aq.save_model(model, tmp_path / "m.safetensors")
    twin = aq.load_model(build(kind), tmp_path / "m.safetensors")
    ours, theirs = (each.generate(TOKENS, max_new_tokens=3) for each in (model, twin))
    assert torch.equal(ours, theirs)


def test_conv1d_is_grouped_along_its_inputs_and_never_written_wrongly(tmp_path):
    model = build("gpt2")
    weight = copy.deepcopy(model.transformer.h[0].mlp.c_fc.weight).detach()
    aq.quantize_model(model, "int4-g32", method="minmax")
    expected = aq.fake_quantize(weight.T, "int4-g32").T
    assert torch.equal(model.transformer.h[0].mlp.c_fc.weight, expected)
    assert model.lm_head.weight is model.transformer.wte.weight
    with pytest.raises(aq.CheckpointError, match="Conv1D"):
        aq.export_model(model, tmp_path / "out")
    with pytest.raises(aq.CheckpointError, match="export_model"):
        model.save_pretrained(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_fused_layers_share_nvfp4_s_tensor_scale():
    attention = aq.quantize_model(build(), "nvfp4").model.layers[0].self_attn
    layers = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    q, k, v, o = (layer.weight_quantizer.tensor.params.scale_params.scale for layer in layers)
    assert q == k == v != o


def test_a_tied_embedding_is_exported_decoded(tmp_path):
    model = aq.quantize_model(build(tie_word_embeddings=True))
    assert model.lm_head.weight_quantizer is model.model.embed_tokens.weight_quantizer
    loaded = through_transformers(model, tmp_path / "out")
    assert aq.error(model(TOKENS).logits.detach(), loaded(TOKENS).logits.detach()).sqnr_db > 30


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"scheme": "int4-g64"}, "whole groups"),
        ({"scheme": "int8-row", "include": "lm_head", "activations": "int8-row"}, "share a weight"),
    ],
)
def test_what_runtimes_cannot_load_is_refused(tmp_path, options, problem):
    model = aq.quantize_model(build(tie_word_embeddings=True), **options)
    with pytest.raises(aq.CheckpointError, match=problem):
        aq.export_model(model, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("kind", "config", "notice"),
    [
        ("gpt_neox", {"intermediate_size": 64}, "will ignore"),
        ("opt", {"ffn_dim": 64}, "cannot load"),
    ],
)
def test_cache_scales_that_transformers_cannot_use_are_flagged(tmp_path, kind, config, notice):
    options = {"method": "minmax", "kv_cache": "fp8", "calibration": BATCHES}
    model = aq.quantize_model(build(kind, **config), "int8-row", **options)
    with pytest.warns(aq.AnyquantWarning, match=f"transformers {notice}.*KV-cache"):
        aq.export_model(model, tmp_path / "out")
