import numpy as np
import pytest

import anyquant as aq
from anyquant.ops import products
from samples import assert_same_bits, weights


@pytest.mark.parametrize(
    "scheme",
    [
        *["int8-row", "uint8-g32", "int4-g64", "int4-asym-g16", "uint4-g48", "int2-g64"],
        *["int4-g8", "int3-g32", "int8", "int4-ch1", "fp8-24x50", "nvfp4", "nf4", "bf16"],
    ],
)
@pytest.mark.parametrize("shape", [(400,), (3, 400), (2, 70, 400), (2, 333), (0, 400)], ids=str)
def test_it_multiplies_by_the_decoded_weights(xp, monkeypatch, scheme, shape):
    monkeypatch.setattr(products, "_PANEL", 8000)
    x, q = weights(shape, seed=1), aq.quantize(xp(weights((53, shape[-1]))), scheme)
    expected = x.astype(np.float64) @ xp.numpy(q.dequantize()).T
    product = xp.numpy(aq.matmul(xp(x), q))
    assert (product.dtype, product.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(product, expected, atol=2e-4, rtol=0)


def test_misfits_are_named(xp):
    q = aq.quantize(xp(weights((3, 8))), "int8")
    with pytest.raises(aq.ShapeError, match=r"\(outputs, inputs\)"):
        aq.matmul(xp(weights((2, 3))), q)
    with pytest.raises(aq.DTypeError, match="QuantizedTensor"):
        aq.matmul(xp(weights(8)), q.dequantize())


@pytest.mark.eager
@pytest.mark.parametrize(("scheme", "columns"), [("int4-g16", 32), ("int3", 5)])
def test_taken_rows_are_indexed_as_in_an_array(xp, scheme, columns):
    q = aq.quantize(xp(weights((6, columns))), scheme)
    found = products.take_rows(q, xp([5, -6, -1], "int32"), q.dequantize().dtype)
    assert_same_bits(xp.numpy(found), xp.numpy(q.dequantize())[[5, -6, -1]])
    for outside in (6, -7):
        with pytest.raises(IndexError, match=f"index {outside} is outside"):
            products.take_rows(q, xp([0, outside], "int32"), found.dtype)
