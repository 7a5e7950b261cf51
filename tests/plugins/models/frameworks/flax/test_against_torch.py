"""One transformer is quantized alike in Flax and in Torch."""

import numpy as np
import pytest
import torch
from torch import nn

import anyquant as aq
from anyquant_plugins.models.frameworks.adapter import Phase, adapter_for
from flax_models import HEADS, TOKENS, WIDTH, WORDS, Transformer, error, filled

pytestmark = pytest.mark.needs("jax", "flax", "torch")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        layers = self.query, self.key, self.value
        heads = [layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for layer in layers]
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.attention = Attention()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.up(self.norm2(x)).relu())


class Twin(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(Block(), Block())
        self.norm, self.head = nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, WORDS)
        for name, parameter in self.requires_grad_(False).named_parameters():
            *path, key = name.split(".")
            module = source
            for part in path:
                module = module[int(part)] if part.isdigit() else getattr(module, part)
            keys = ("kernel", "scale", "embedding") if key == "weight" else (key,)
            key = next(key for key in keys if hasattr(module, key))
            values = np.array(getattr(module, key)[...])
            values = values.reshape(WIDTH, -1).T if key == "kernel" else values
            parameter.copy_(torch.tensor(values).reshape(parameter.shape))

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


@pytest.mark.parametrize("scheme", [None, "int4-g16"])
def test_the_codes_are_equal_without_data(scheme):
    model = filled(Transformer)
    ours, theirs = (
        adapter_for(aq.quantize_model(own, scheme), "read", Phase.QUANTIZED).quantization().weights
        for own in (model, Twin(filled(Transformer)))
    )
    assert ours.keys() == theirs.keys()
    for name, q in ours.items():
        np.testing.assert_array_equal(q.to("numpy").codes, theirs[name].to("numpy").codes)


@pytest.mark.parametrize(
    "options", [{}, {"method": "rotate,gptq", "activations": "int8"}], ids=["default", "rotate"]
)
def test_the_loss_is_within_a_tenth_with_data(options):
    model, tokens = filled(Transformer), list(map(torch.tensor, TOKENS))
    twin = Twin(model)
    expected = [twin(x) for x in tokens]
    assert error(model(TOKENS[0]), expected[0]) < 1e-9
    aq.quantize_model(model, "int4-row", calibration=TOKENS, **options)
    aq.quantize_model(twin, "int4-row", calibration=tokens, **options)
    ours = error([model(x) for x in TOKENS], torch.stack(expected))
    theirs = error(torch.stack([twin(x) for x in tokens]), torch.stack(expected))
    assert ours == pytest.approx(theirs, rel=0.1)
