"""The GGUF plugin's kernels against its definition."""

import subprocess
import sys
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.ggml import to_bytes
from samples import assert_same_tensor, random_array, weights, write_model

pytestmark = pytest.mark.needs("numba")

SPANNED = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
SEARCHED = ["iq4_nl", "iq4_xs", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]


def outcome(x, name, **options):
    try:
        return aq.quantize(x, name, **options)
    except aq.ScaleError:
        return None


@pytest.mark.parametrize("name", SPANNED + SEARCHED)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.float64])
def test_minmax_gives_the_same_bits(name, dtype):
    rng = np.random.default_rng(0)
    for _ in range(25 if name in SPANNED else 8):
        x = random_array(rng, dtype)
        actual, expected = outcome(x, name), outcome(x, name, backend="reference")
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert_same_tensor(actual, expected)


def test_scales_round_to_fp16_as_the_definition_does():
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    scales = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), -ties])
    x = np.zeros((scales.size, 32), np.float32)
    x[:, 5] = scales * -8
    np.testing.assert_array_equal(aq.quantize(x, "q4_0").scale[:, 0], scales.astype(np.float16))
    searched = partial(aq.quantize, x / 2, "q4_0", method="balanced")
    assert_same_tensor(searched(), searched(backend="reference"))


@pytest.mark.parametrize("name", SPANNED[1:] + SEARCHED)
@pytest.mark.parametrize("importance", [None, weights(600, seed=1) ** 2], ids=["even", "uneven"])
@pytest.mark.parametrize("columns", [512, 600])
@pytest.mark.parametrize("method", ["mse", "balanced", "thorough"])
def test_searches_give_the_same_bits(name, importance, columns, method):
    x = weights((9, columns))
    x[0], x[1], x[2], x[3] = 0, np.round(x[1]), np.abs(x[2]), 0.3
    options = {} if importance is None else {"importance": importance[:columns]}
    expected = aq.quantize(x, name, method=method, backend="reference", **options)
    assert_same_tensor(aq.quantize(x, name, method=method, **options), expected)


@pytest.mark.parametrize("name", ["q4_k", "q6_k"])
def test_the_same_bits_when_the_definition_takes_candidates_in_batches(name):
    x = weights((300, 1024))
    assert_same_tensor(aq.quantize(x, name), aq.quantize(x, name, backend="reference"))


@pytest.mark.parametrize("name", SPANNED + SEARCHED)
def test_no_thread_count_changes_the_result(name, threads):
    x = weights((521, 768))
    threads(1)
    expected = aq.quantize(x, name)
    threads(3)
    assert_same_tensor(aq.quantize(x, name), expected)


@pytest.mark.parametrize("name", ["q4_1", "iq4_nl", "q4_k", "q6_k"])
def test_saved_tensors_keep_their_bytes(name, tmp_path):
    q = aq.quantize(weights((2, 256)), name)
    aq.save(tmp_path / "w.safetensors", {"w": q})
    loaded = aq.load(tmp_path / "w.safetensors")["w"]
    np.testing.assert_array_equal(to_bytes(loaded), to_bytes(q))


@pytest.mark.needs("anyquant_plugins.models", "filelock")
def test_a_scale_beyond_fp16_names_the_tensor(tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    source = write_model(tmp_path / "model", {name: np.full((32, 32), 1e7, np.float32)})
    with pytest.raises(aq.ScaleError, match=name):
        aq.quantize_checkpoint(source, tmp_path / "out", "q8_0", format="anyquant")


def run_python(code):
    command = [sys.executable, "-c", f"import sys, numpy as np, anyquant as aq\n{code}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)


def test_numba_is_imported_only_for_an_operation_of_the_plugin():
    result = run_python(
        "from anyquant.extend import accelerated\n"
        "print(aq.get_scheme('q4_k'), accelerated('other', np.ones(1)), 'numba' in sys.modules)"
    )
    assert result.stdout.split() == ["q4_k", "None", "False"]


def test_with_a_broken_numba_the_definition_runs_and_says_so(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('numba needs another NumPy')")
    result = run_python(
        f"sys.path.insert(0, {str(tmp_path)!r})\n"
        "print(aq.quantize(np.linspace(-8, 7, 32), 'q4_0').codes.tolist())"
    )
    assert result.stdout.strip() == str(aq.quantize(np.linspace(-8, 7, 32), "q4_0").codes.tolist())
    assert "CPU kernels cannot be loaded" in result.stderr
