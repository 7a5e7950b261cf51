"""A model is never written with a value that is broken, or that its format silently clipped."""

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from samples import model_tensors, weights, write_model

DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@pytest.fixture
def refusal(command, tmp_path):
    """The error of a command that fails part-way, and writes no output."""

    def run(line):
        result = command(line)
        assert result.code == 1
        assert not list(tmp_path.glob("out*"))
        return result.err.splitlines()[-1]

    return run


def with_value(name, value, dtype=np.float32):
    tensors = model_tensors(dtype=dtype)
    tensors[name].flat[3] = value
    return tensors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_broken_norm_is_named(refusal, tmp_path, dtype, value):
    write_model(tmp_path / "broken", with_value("model.norm.weight", value, dtype))
    error = refusal("quantize broken out --scheme int8-row")
    assert "model.norm.weight: 1 value is NaN or infinite" in error
    assert "at index (3,)" in error


def test_a_broken_embedding_that_is_kept_is_named(refusal, tmp_path):
    write_model(tmp_path / "broken", with_value("model.embed_tokens.weight", np.nan))
    assert "model.embed_tokens.weight" in refusal("quantize broken out --scheme int4-g32")


def test_a_broken_scale_is_not_exported(tmp_path):
    x = np.full((64, 64), np.nan, np.float32)
    q = aq.quantize(x, "int4-g32", nonfinite="propagate")
    aq.save(tmp_path / "in.safetensors", {"fc.weight": q})
    with pytest.raises(aq.NonFiniteError, match=r"fc\.weight: its scales"):
        aq.quantize_checkpoint(tmp_path / "in.safetensors", tmp_path / "out", "int8-g32")


def test_masks_and_bounds_may_be_infinite_but_not_nan(tmp_path):
    mask = np.triu(np.full((1, 1, 4, 4), -np.inf, np.float16), 1)
    kept = {"attn.bias": mask, "mask": mask, "observer.min_val": np.array(np.inf, np.float32)}
    aq.save(tmp_path / "in.safetensors", {"fc.weight": weights((64, 64)), **kept})
    aq.quantize_checkpoint(tmp_path / "in.safetensors", tmp_path / "out.safetensors", "int8-row")
    stored = aq.load(tmp_path / "out.safetensors")
    for name, array in kept.items():
        np.testing.assert_array_equal(stored[name], array)

    for name, array in [("mask", mask * np.float16(np.nan)), ("fc.bias", -mask)]:
        aq.save(tmp_path / "in.safetensors", {"fc.weight": weights((64, 64)), name: array})
        with pytest.raises(aq.NonFiniteError, match=f"^{name}"):
            aq.quantize_checkpoint(tmp_path / "in.safetensors", tmp_path / "other", "int8-row")


@pytest.mark.parametrize(
    ("scheme", "value"), [("fp16", 1e6), ("fp16", -65520), ("bf16", 3.4e38), ("q8_0", 1e8)]
)
def test_a_weight_that_the_scheme_cannot_hold_is_refused(refusal, tmp_path, scheme, value):
    name = "model.layers.1.self_attn.q_proj.weight"
    write_model(tmp_path / "large", with_value(name, value))
    assert name in refusal(f"quantize large out --scheme {scheme} --format anyquant")


def test_a_weight_that_rounds_to_the_largest_value_is_stored(tmp_path):
    name = "model.layers.1.self_attn.q_proj.weight"
    source = write_model(tmp_path / "large", with_value(name, 65519))
    aq.quantize_checkpoint(source, tmp_path / "out", "fp16", format="anyquant")
    assert aq.load(tmp_path / "out")[name].dequantize()[0, 3] == 65504


def test_a_tree_is_not_clipped_either():
    with pytest.raises(aq.ScaleError, match=r"leaf 'kernel'.*1e\+06 lies outside fp16"):
        aq.quantize_tree({"kernel": np.full((64, 64), 1e6, np.float32)}, "fp16")


def test_dequantizing_to_a_dtype_that_is_too_narrow_is_refused(command, refusal, tmp_path):
    q = aq.quantize(np.float32([[1e6, 1]]), "int8")
    aq.save(tmp_path / "q.safetensors", {"w": q, "norm.weight": np.float32([np.nan])})
    error = refusal("dequantize q.safetensors out.safetensors --dtype float16")
    assert "w: the value 1e+06 lies outside fp16" in error
    assert command("dequantize q.safetensors out.safetensors --dtype bfloat16").code == 0
    assert np.isnan(aq.load(tmp_path / "out.safetensors")["norm.weight"]).all()
