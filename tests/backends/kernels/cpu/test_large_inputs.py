"""Inputs long enough to be taken in pieces, by the kernels and by the definition."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from anyquant.dispatch import piecewise
from anyquant_backends.kernels.cpu import order_statistics
from samples import UNNAMED_SCHEMES, assert_same_bits, assert_same_tensor, weights

SCHEMES = ["int3", "uint4-g50", "fp6_e2m3-row", "fp8-7x50", "int5-ch-1", "int4-ch1", "nvfp4"]


@pytest.mark.parametrize("scheme", [*SCHEMES, UNNAMED_SCHEMES[4]], ids=str)
@pytest.mark.parametrize("piece", [37, 300, 2500])
def test_the_definition_gives_the_same_bits_in_pieces(monkeypatch, scheme, piece):
    x = weights((3, 11, 61))
    x[1, 2, 3] = np.inf
    calls = [
        {"rounding": "stochastic", "seed": 1},
        {"method": "mse", "importance": weights(61) ** 2},
    ][: 1 if piece == 37 else 2]
    with aq.use_backend("reference"):
        whole = [aq.quantize(x, scheme, nonfinite="saturate", **options) for options in calls]
        values = whole[0].dequantize()
        for module in (piecewise, order_statistics):
            monkeypatch.setattr(module, "PIECE", piece)
        for options, expected in zip(calls, whole, strict=True):
            assert_same_tensor(aq.quantize(x, scheme, nonfinite="saturate", **options), expected)
        assert_same_bits(whole[0].dequantize(), values)
        with pytest.raises(aq.NonFiniteError, match=r"\(1, 2, 3\)"):
            aq.quantize(x, scheme)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64])
def test_any_strides_give_the_result_of_a_plain_copy(threads, scheme, dtype):
    threads(3)
    x = weights((2, 701, 531), dtype)
    for view in (x[0].T, x[1, 3:, 5:-9].T, x.swapaxes(1, 2), x[:, ::-1, ::2], x.reshape(2, -1).T):
        expected = aq.quantize(np.ascontiguousarray(view), scheme)
        assert_same_tensor(aq.quantize(view, scheme), expected)
    assert aq.error(view, expected).mse == pytest.approx(aq.error(view.copy(), expected).mse)


@pytest.mark.parametrize("backend", ["numpy", "reference"])
@pytest.mark.parametrize("scheme", ["int8", "uint4-g128", "fp8-128x128", "int8-ch1"])
def test_extra_memory_is_the_output_and_a_tenth_of_the_input(threads, backend, scheme):
    threads(2)
    x = np.tile(weights((64, 4096)), (64, 1))
    for view in (x, x.T) if backend == "numpy" else (x,):
        aq.quantize(view[:256], scheme, backend=backend).dequantize(backend=backend)
        tracemalloc.start()
        q = aq.quantize(view, scheme, backend=backend)
        quantizing = tracemalloc.get_traced_memory()[1]
        q.dequantize(backend=backend)
        both = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert quantizing <= q.nbytes + x.nbytes / 10
        assert both <= q.nbytes + 1.1 * x.nbytes


def test_a_product_never_holds_the_whole_weights():
    q, x = aq.quantize(np.tile(weights((64, 4096)), (64, 1)), "int4-g64"), weights((32, 4096))
    for batch, share in ((x[:1], 0.05), (x, 0.3)):
        aq.matmul(batch, q)
        tracemalloc.start()
        aq.matmul(batch, q)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < share * 4 * q.size


@pytest.mark.parametrize("shape", [(517, 1031), (24, 30001), (4099, 131), (1024, 512)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_transposed_matrix_gives_the_codes_of_its_copy(shape, dtype):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype).T
    actual, expected = (aq.quantize(each, "int8-row") for each in (x, x.copy()))
    np.testing.assert_array_equal(actual.data, expected.data)
