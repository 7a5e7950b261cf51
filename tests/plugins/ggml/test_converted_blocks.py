"""Converted tensors beside the gguf package's blocks."""

import gguf
import numpy as np
import pytest

import anyquant as aq
from anyquant.ops.conversion import convert
from anyquant_plugins.ggml import from_bytes, to_bytes
from libggml import gguf_type
from samples import weights

pytestmark = pytest.mark.needs("gguf")


@pytest.mark.parametrize(
    ("source", "target"),
    [("int4-g128", "q4_0"), ("int5-g32", "q5_0"), ("int8-row", "q8_0"), ("int4-g32", "q8_0")],
)
def test_gguf_decodes_our_values(source, target):
    scheme = aq.get_scheme(source, scale_dtype="fp16")
    q = aq.quantize(weights((8, 256)), scheme, convention="signed_extreme")
    assert q.scale.min() < 0 < q.scale.max()
    blocks = to_bytes(convert(q, aq.get_scheme(target))[0])
    np.testing.assert_array_equal(gguf.dequantize(blocks, gguf_type(target)), q.dequantize())


@pytest.mark.parametrize(
    ("source", "target"), [("q4_0", "int4-g32"), ("q5_0", "uint5-g32"), ("q8_0", "int8-g32")]
)
def test_we_keep_the_values_of_gguf(source, target):
    x = weights((8, 256))
    x[0] = 0
    blocks = gguf.quantize(x, gguf_type(source))
    converted, rounded = convert(from_bytes(blocks, source, x.shape), aq.get_scheme(target))
    assert not rounded
    np.testing.assert_array_equal(
        converted.dequantize(), gguf.dequantize(blocks, gguf_type(source))
    )
