"""A GGUF file is not written with a value that float16 would clip, or with a broken norm."""

import pytest
from safetensors.torch import load_file, save_file

import anyquant as aq

pytestmark = pytest.mark.needs("torch", "gguf")


@pytest.mark.parametrize(
    ("scheme", "name", "value", "kind"),
    [
        ("fp16", "model.layers.0.self_attn.q_proj.weight", 1e6, aq.ScaleError),
        ("fp16", "model.embed_tokens.weight", 1e6, aq.ScaleError),
        ("q4_1", "model.layers.0.self_attn.q_proj.weight", -1e6, aq.ScaleError),
        ("q4_k", "model.layers.0.self_attn.q_proj.weight", 1e12, aq.ScaleError),
        ("q8_0", "model.norm.weight", float("nan"), aq.NonFiniteError),
    ],
)
def test_a_value_that_would_be_stored_wrongly_is_refused(folder, out, scheme, name, value, kind):
    tensors = load_file(folder / "model.safetensors")
    tensors[name].view(-1)[3] = value
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(kind, match=name):
        aq.quantize_checkpoint(folder, out, scheme)
    assert not out.exists()
