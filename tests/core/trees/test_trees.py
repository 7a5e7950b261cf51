import json
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import anyquant as aq
from samples import assert_same_bits, assert_same_tensor, weights

Layer = namedtuple("Layer", ["weight", "bias"])
MATRIX = weights((4, 32))


def model(xp):
    layers = [Layer(xp(MATRIX), xp(MATRIX[0])), Layer(xp(MATRIX * 2), None)]
    heads = OrderedDict(z=(xp(MATRIX), {7: xp(MATRIX)}), bias=xp(MATRIX), empty=[])
    return {"layers": layers, "heads": heads, "ids": xp([[1, 2]], np.int32)}


def test_weights_are_quantized_and_the_rest_is_kept(xp):
    tree = {**model(xp), "name": "tiny", "sizes": (4, 32)}
    found = aq.quantize_tree(tree, "int4-g16", scale_dtype="fp16")
    expected = aq.quantize(MATRIX, "int4-g16", scale_dtype="fp16")
    for q in (found["layers"][0].weight, found["heads"]["z"][0], found["heads"]["z"][1][7]):
        assert_same_tensor(q, expected)
    assert not isinstance(tree["layers"][0].weight, aq.QuantizedTensor)
    back = aq.dequantize_tree(found)
    assert_same_bits(xp.numpy(back["layers"][0].weight), expected.dequantize())
    for result in (found, back):
        assert list(result) == list(tree)
        assert (type(result["heads"]), type(result["heads"]["z"])) == (OrderedDict, tuple)
        assert all(result[key] is tree[key] for key in ("ids", "name", "sizes"))
        assert result["layers"][0].bias is tree["layers"][0].bias
        assert result["heads"]["bias"] is tree["heads"]["bias"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"layers.0": "int4", "layers.1": None}, ["int4", None, None]),
        ({"layers.*.bias": "fp16"}, ["int8", "fp16", "int8"]),
        ({"layers": "int4", "bias": None, "ids": None}, ["int4", None, "int4"]),
    ],
)
def test_a_recipe_matches_paths(xp, rules, expected):
    first, second = aq.quantize_tree(model(xp), aq.Recipe("int8", rules))["layers"]
    found = [getattr(leaf, "scheme", None) for leaf in (*first, second.weight)]
    assert [scheme and scheme.name for scheme in found] == expected


def test_a_saved_tree_comes_back(xp, tmp_path):
    path, tree = tmp_path / "tree.safetensors", aq.quantize_tree(model(xp), "int4-asym-row")
    aq.save(path, tree)
    plain, typed = aq.load_tree(path), aq.load_tree(path, like=model(xp))
    expected = tree["layers"][1].weight
    for q in (
        aq.load(path)["layers.1.weight"],
        plain["layers"][1]["weight"],
        typed["layers"][1][0],
    ):
        assert_same_tensor(q, expected)
    assert (plain["layers"][1]["bias"], plain["heads"]["empty"]) == (None, [])
    assert (type(plain["heads"]["z"]), list(plain["heads"]["z"][1])) == (tuple, [7])
    assert (type(typed["layers"][0]), type(typed["heads"])) == (Layer, OrderedDict)
    assert plain["ids"].tolist() == [[1, 2]]


def test_a_flat_mapping_is_stored_as_before(tmp_path):
    aq.save(path := tmp_path / "flat.safetensors", {"a.b": MATRIX})
    with safe_open(path, "numpy") as file:
        assert list(file.metadata()) == ["anyquant"]
    assert list(aq.load_tree(path)) == ["a.b"]


def test_mistakes_name_the_leaf(tmp_path):
    path, loop = tmp_path / "tree.safetensors", []
    loop.append(loop)
    with pytest.raises(aq.OptionError, match="'wieght' matches no layer"):
        aq.quantize_tree({"weight": MATRIX}, aq.Recipe("int8", {"wieght": None}))
    with pytest.raises(aq.OptionError, match="nothing in the tree"):
        aq.quantize_tree([MATRIX[0]], "int8")
    with pytest.raises(aq.NonFiniteError, match=r"leaf 'a\.1'"):
        aq.quantize_tree({"a": [MATRIX, MATRIX * np.nan]}, "int8")
    with pytest.raises(aq.OptionError, match="contains itself"):
        aq.dequantize_tree(loop)
    with pytest.raises(aq.OptionError, match=r"two leaves .* 'a\.b'"):
        aq.save(path, {"a": {"b": MATRIX}, "a.b": MATRIX})
    with pytest.raises(aq.DTypeError, match=r"'a\.step': expected an array"):
        aq.save(path, {"a": {"step": 3}})
    aq.save(path, {"a": [MATRIX]})
    with pytest.raises(aq.ShapeError, match=r"only the tree has 'a\.1'"):
        aq.load_tree(path, like={"a": [MATRIX, MATRIX]})
    with pytest.raises(aq.ShapeError, match=r"a\.0 has shape"):
        aq.load_tree(path, like={"a": [MATRIX.T]})


@pytest.mark.parametrize(
    "outline", [{"list": [True, True]}, {"list": 3}, {"keys": [[]], "dict": [True]}, [True]]
)
def test_a_damaged_outline_is_refused(outline, tmp_path):
    save_file({"0": MATRIX}, path := tmp_path / "tree", {"anyquant.tree": json.dumps(outline)})
    with pytest.raises(aq.FileFormatError):
        aq.load_tree(path)
