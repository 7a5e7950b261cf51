"""``fake_quantize_tree`` chooses and rounds leaves as ``quantize_tree`` does."""

import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_bits, weights

SHAPES = {"kernel": (3, 3, 8, 4), "weight": (4, 32), "kept": (4, 32), "bias": (2, 8), "gain": (8,)}


def test_it_gives_the_values_of_the_quantized_tree(xp):
    tree = {name: xp(weights(shape)) for name, shape in SHAPES.items()} | {"steps": 3}
    recipe = aq.Recipe("int4-row", {"kept": None, "gain": "int8"})
    rounded = aq.fake_quantize_tree(tree, recipe, rounding="toward_zero")
    quantized = aq.quantize_tree(tree, recipe, rounding="toward_zero")
    assert [name for name in tree if rounded[name] is tree[name]] == ["kept", "bias", "steps"]
    for name in ("kernel", "weight", "gain"):
        assert_same_bits(xp.numpy(rounded[name]), xp.numpy(quantized[name].dequantize()))


def test_it_refuses_what_quantize_tree_refuses():
    with pytest.raises(aq.OptionError, match="nothing in the tree"):
        aq.fake_quantize_tree({"bias": weights((2, 8))}, "int8")
    with pytest.raises(aq.NonFiniteError, match="leaf 'weight'"):
        aq.fake_quantize_tree({"weight": np.float32([[1, np.nan]])}, "int8")
    with pytest.raises(aq.ScaleError, match="outside fp16"):
        aq.fake_quantize_tree({"weight": np.float32([[1, 1e6]])}, "fp16")


@pytest.mark.needs("torch")
def test_torch_s_gradients_are_straight_through():
    import torch

    weight = torch.tensor([[7.0, 1.25]], requires_grad=True)
    aq.fake_quantize_tree({"weight": weight}, "int4")["weight"].square().sum().backward()
    assert weight.grad.tolist() == [[14, 2]]
