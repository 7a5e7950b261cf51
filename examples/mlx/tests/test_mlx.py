import os
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

import anyquant as aq
from anyquant.testing import check_backend, check_format, check_method, check_observer

WEIGHT = np.random.default_rng(0).standard_normal((8, 256), np.float32)


def test_it_conforms():
    check_backend("mlx")


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "nf4", "q4_0"])
def test_it_conforms_under_block_formats(scheme):
    check_backend("mlx", scheme)


def test_formats_methods_and_observers_conform_on_it():
    check_format("fp8_e5m2", backend="mlx")
    check_method("mse", "int4-g16", backend="mlx")
    check_observer("percentile", "int8", backend="mlx")


def test_an_mlx_array_is_quantized_in_mlx():
    q = aq.quantize(mx.array(WEIGHT), "int4-g64")
    assert isinstance(q.dequantize(), mx.array)
    np.testing.assert_array_equal(q, aq.quantize(WEIGHT, "int4-g64"))


def test_mlx_decodes_our_codes_alike():
    q = aq.quantize(mx.array(WEIGHT), aq.Scheme("uint4", (64,), offset_dtype="fp32"))
    words = q.data.view(mx.uint32).reshape(8, -1)
    theirs = mx.dequantize(words, q.scale, q.offset, group_size=64, bits=4)
    np.testing.assert_allclose(theirs, q, atol=1e-6, rtol=0)


def test_a_tensor_acts_as_an_mlx_array():
    x = mx.array(WEIGHT)
    q = aq.quantize(x, mx.int8)
    values = np.asarray(q)
    np.testing.assert_array_equal(aq.concat([q[mx.array([3, 1])], q[:1]]), values[[3, 1, 0]])
    np.testing.assert_allclose(q @ x.T, values @ WEIGHT.T, atol=1e-3)
    np.testing.assert_allclose(aq.matmul(x, q), WEIGHT @ values.T, atol=1e-3)


def test_tensors_move_and_are_stored(tmp_path):
    q = aq.quantize(mx.array(WEIGHT).astype(mx.bfloat16), "nvfp4")
    aq.save(tmp_path / "q.safetensors", {"w": q})
    loaded = aq.load(tmp_path / "q.safetensors")["w"].to("mlx")
    assert mx.array_equal(loaded.dequantize(), q.to("cpu").dequantize())
    assert loaded.dequantize().dtype == mx.bfloat16
    with pytest.raises(aq.BackendError, match="cuda:0"):
        q.to("cuda:0")


def test_it_is_the_plugin_that_makes_mlx_work():
    script = "import anyquant as aq, mlx.core as mx; aq.quantize(mx.ones(4), 'int8')"
    environment = {**os.environ, "ANYQUANT_DISABLE_PLUGINS": "mlx"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"astype()" in done.stderr
