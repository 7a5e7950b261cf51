"""A packed RWKV cannot halve its weights, so it must not compute in float16."""

import pytest
import torch
import transformers as hf

import anyquant as aq

pytestmark = pytest.mark.needs("torch", "transformers")


def test_float16_is_widened_by_default_and_refused_if_asked_for(tmp_path):
    config = hf.RwkvConfig(vocab_size=32, hidden_size=64, num_hidden_layers=2)
    hf.RwkvForCausalLM(config).half().save_pretrained(tmp_path / "source")
    aq.quantize_checkpoint(tmp_path / "source", tmp_path / "out", "int8-row", format="anyquant")
    assert (
        aq.load_pretrained(tmp_path / "out")(torch.tensor([[1, 2]])).logits.dtype == torch.float32
    )
    with pytest.raises(aq.OptionError, match="overflow in float16"):
        aq.load_pretrained(tmp_path / "out", dtype="float16")
