"""Block-FP8 checkpoints, beside ml_dtypes' decoding."""

import json

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from pieces import assert_rows_match

FP8 = ml_dtypes.float8_e4m3fn
ONES = np.ones((40, 40), FP8)


@pytest.fixture(autouse=True)
def without_compiling():
    with aq.use_backend("reference"):
        yield


def write(folder, arrays, **config):
    folder.mkdir(exist_ok=True)
    config = {"quant_method": "fp8", "weight_block_size": [32, 16], **config}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    aq.save(folder / "model.safetensors", arrays)
    return folder


def layer(shape, grid, element=FP8):
    random = np.random.default_rng(0)
    codes = random.uniform(-200, 200, shape).astype(element)
    return codes, random.uniform(0.01, 1, grid).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e8m0fnu", "uint8"])
@pytest.mark.parametrize(
    ("shape", "grid"), [((70, 40), (3, 3)), ((5, 7), (1, 1)), ((3, 64, 40), (3, 2, 3))]
)
def test_tiles_with_short_ends(tmp_path, shape, grid, dtype):
    codes, scale = layer(shape, grid)
    scale = scale.astype("float8_e8m0fnu" if dtype == "uint8" else dtype)
    write(tmp_path, {"w.weight": codes, "w.weight_scale_inv": scale.view(dtype)})
    spread = scale.astype(np.float32).repeat(32, -2).repeat(16, -1)[..., : shape[-2], : shape[-1]]
    (q,) = aq.load(tmp_path).values()
    assert (q.dtype, q.scheme.block) == ("bfloat16", (32, 16))
    np.testing.assert_array_equal(q.dequantize("float32"), codes.astype(np.float32) * spread)
    assert_rows_match(tmp_path)


@pytest.mark.parametrize("name", ["w.weight_scale_inv", "w.weight_scale", "w.scale"])
@pytest.mark.parametrize(
    ("shape", "grid", "element"),
    [
        ((70, 40), (), FP8),
        ((70, 40), (1, 1), ml_dtypes.float8_e5m2),
        ((70, 40), (70, 1), ml_dtypes.float8_e4m3fnuz),
        ((3, 32, 40), (3, 1, 1), FP8),
    ],
)
def test_a_scale_per_tensor_row_or_expert(tmp_path, name, shape, grid, element):
    codes, scale = layer(shape, grid, element)
    write(tmp_path, {"w.weight": codes, name: scale}, weight_block_size=None)
    values = aq.load(tmp_path)["w.weight"].dequantize("float32")
    np.testing.assert_array_equal(values, codes.astype(np.float32) * scale)
    assert_rows_match(tmp_path)


def test_experts_with_short_tiles_are_read_whole(tmp_path):
    codes, scale = layer((2, 40, 16), (2, 2, 1))
    checkpoint = open_checkpoint(write(tmp_path, {"experts": codes, "experts_scale_inv": scale}))
    assert checkpoint.read_rows is None
    wanted = codes.astype(np.float32) * scale.repeat(32, 1)[:, :40]
    np.testing.assert_array_equal(checkpoint.read("experts").dequantize("float32"), wanted)


@pytest.mark.parametrize(("kind", "scheme"), [("static", "fp8_e4m3"), ("dynamic", "fp8_e4m3-g16")])
def test_input_scales_do_not_reach_a_float_model(tmp_path, kind, scheme):
    codes, scale = layer((40, 40), (2, 3))
    one = np.ones((), np.float32)
    arrays = {"w.weight": codes, "w.weight_scale_inv": scale, "w.bias": scale[0]}
    arrays |= {"w.input_scale": one, "attention.k_scale": one, "attention.v_scale": one}
    source = write(tmp_path / "in", arrays, activation_scheme=kind)
    assert open_checkpoint(source).activations == {"w": aq.get_scheme(scheme)}
    aq.dequantize_checkpoint(source, tmp_path / "out")
    assert aq.load(tmp_path / "out").keys() == {"w.weight", "w.bias"}
    aq.quantize_checkpoint(source, tmp_path / "again", "int4-row")
    assert aq.load(tmp_path / "again").keys() == {"w.weight", "w.bias"}


@pytest.mark.parametrize(
    ("weight", "scale", "config", "cause"),
    [
        (ONES, None, {}, "weight_scale_inv is missing"),
        (None, np.ones((2, 3), np.float32), {}, "scale of a missing weight"),
        (ONES, np.ones((3, 2), np.float32), {}, r"imply \(2, 3\)"),
        (ONES, np.ones((2, 3), np.int32), {}, "scales of dtype int32"),
        (ONES, np.full((2, 3), np.nan, np.float32), {}, "NaN"),
        (ONES, np.full((2, 3), 255, np.uint8), {}, "NaN"),
        (ONES.view(np.int8), np.ones((2, 3), np.float32), {}, "not int8"),
        (ONES, np.ones((2, 3), np.float32), {"weight_block_size": [0, 1]}, "weight_block_size"),
    ],
)
def test_an_inconsistent_checkpoint_is_named(tmp_path, weight, scale, config, cause):
    arrays = {"w.weight": weight, "w.weight_scale_inv": scale}
    write(tmp_path, {name: x for name, x in arrays.items() if x is not None}, **config)
    with pytest.raises(aq.AnyquantError, match=f"{tmp_path.name}.*{cause}"):
        aq.load(tmp_path)
