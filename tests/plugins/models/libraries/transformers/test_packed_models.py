"""transformers models generate and train on their packed weights, without decoding them."""

import copy

import peft
import pytest
import torch
import transformers as hf

import anyquant as aq
from anyquant_plugins.models.frameworks.torch import operators
from tiny_models import load_float32, write_language_model

pytestmark = pytest.mark.needs("torch", "peft", "transformers")

TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5, 35, 8]])
MODELS = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 96},
    "granitemoe": {"num_local_experts": 4},
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_loaded_model_generates_without_decoding_a_parameter(tmp_path, kind, dtype, monkeypatch):
    source = write_language_model(tmp_path / "source", kind, **MODELS[kind])
    aq.quantize_checkpoint(source, tmp_path / "out", "int4-g32")
    aq.dequantize_checkpoint(tmp_path / "out", tmp_path / "decoded", dtype="float32")
    model = aq.load_pretrained(tmp_path / "out", dtype=dtype)
    monkeypatch.setattr(operators, "decode", None)
    found = model.generate(
        TOKENS, max_new_tokens=3, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    with torch.no_grad():
        expected = load_float32(tmp_path / "decoded")(found.sequences[:, :-1]).logits
    expected = expected[0, TOKENS.shape[1] - 1 :]
    least = 100 if dtype == "float32" else 20
    assert aq.error(expected, torch.cat(found.logits)).sqnr_db > least


def test_t5_asks_for_its_weights_dtype_without_decoding_them(monkeypatch):
    torch.manual_seed(0)
    config = hf.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    model = aq.quantize_model(hf.T5ForConditionalGeneration(config).eval(), "int8-row")
    monkeypatch.setattr(operators, "decode", None)
    assert model(TOKENS, decoder_input_ids=TOKENS).logits.isfinite().all()


def loss_of(model):
    return model(TOKENS, labels=TOKENS).loss


def test_a_fine_tune_on_an_nf4_base_survives_merging_saving_and_loading(tmp_path):
    source = write_language_model(tmp_path / "source", hidden_size=64)
    aq.quantize_checkpoint(source, tmp_path / "base", "nf4")
    config = peft.LoraConfig(target_modules="all-linear", r=4, lora_alpha=16)
    model = peft.get_peft_model(aq.load_pretrained(tmp_path / "base", dtype="float32"), config)
    model.gradient_checkpointing_enable()
    model.train()
    base, before = copy.deepcopy(model.base_model.state_dict()), loss_of(model).item()
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3)
    for _ in range(20):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    gain = before - loss_of(model).item()
    assert gain > before / 2
    state = model.base_model.state_dict()
    assert all(torch.equal(state[name], base[name]) for name in base if "lora" not in name)

    model.save_pretrained(tmp_path / "adapter")
    aq.quantize_checkpoint(source, tmp_path / "merged", "nf4", adapter=tmp_path / "adapter")
    merged = aq.load_pretrained(tmp_path / "merged", dtype="float32")
    assert before - loss_of(merged).item() > 0.9 * gain
