"""Moving codes and scales between schemes."""

import numpy as np
import pytest

import anyquant as aq
from anyquant.ops.conversion import convert, holds
from samples import weights

pytestmark = pytest.mark.eager

CENTRED = aq.Scheme(aq.Int(4, signed=False), (32,), zero_point=8, scale_dtype="fp16")


def half(name):
    return aq.get_scheme(name, scale_dtype="fp16")


EXACT = [
    (half("int4-g32"), "q4_0"),
    ("q4_0", "int4-g32"),
    ("q4_0", CENTRED),
    (CENTRED, "q4_0"),
    ("q4_0", "q8_0"),
    ("q8_0", "int8-g32"),
    (half("int5-g32"), "q5_0"),
    ("q5_0", "int5-asym-g32"),
    ("int4-g64", "uint4-g32"),
    ("int4-asym-g64", "uint4-g64"),
    ("uint4-row", "int8-asym-g48"),
    (half("int4-g128"), "q4_0"),
    (half("int8-row"), "q8_0"),
    (half("int8"), "q8_0"),
    ("int8-ch0", "int8-row"),
    ("fp8_e4m3-4x96", "fp8_e4m3-2x32"),
    ("fp8_e4m3", "fp8_e4m3-row"),
    ("mxfp4", "fp4_e2m1-g16"),
    ("nvfp4", "fp4_e2m1-g16"),
    ("q6_k", "int8-g16"),
    ("q4_1", aq.Scheme(aq.Int(8, signed=False), (16,), offset_dtype="fp32")),
    ("q4_k", "q4_k"),
    ("fp16", "fp16"),
]


@pytest.mark.parametrize(("source", "target"), EXACT, ids=str)
def test_values_are_kept(xp, source, target):
    x = weights((7, 256))
    x[1] = 0
    q, target = aq.quantize(xp(x), source), aq.get_scheme(target)
    assert holds(q.scheme, target)
    converted, rounded = convert(q, target)
    assert (converted.scheme, converted.dtype, rounded) == (target, q.dtype, False)
    np.testing.assert_array_equal(xp.numpy(converted.dequantize()), xp.numpy(q.dequantize()))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("int8-g32", "q4_0"),
        ("int4-asym-g32", "q4_0"),
        ("q4_1", "uint4-g32"),
        ("int4-g16", "q4_0"),
        ("int4-g48", "q4_0"),
        ("int8-ch1", "q8_0"),
        ("int8-ch3", "q8_0"),
        ("q8_0", "int8-row"),
        ("int8-row", "int8"),
        ("int8-row", aq.Scheme(aq.Int(8, narrow=True), (None,))),
        ("fp4_e2m1-g32", "mxfp4"),
        ("mxfp4", "nvfp4"),
        ("int4-g32", "q4_k"),
        ("q4_0", "iq4_nl"),
        ("q8_0", "fp16"),
        ("fp16", "bf16"),
    ],
    ids=str,
)
def test_what_would_be_quantized_again_is_refused(source, target):
    source, target = aq.get_scheme(source), aq.get_scheme(target)
    assert not holds(source, target)
    with pytest.raises(aq.SchemeError, match="cannot hold"):
        convert(aq.quantize(weights((1, 1, 2, 256)), source), target)


def with_scales(xp, scales, levels=(3, -8)):
    codes = np.repeat(np.int8(levels)[:, None], 32, axis=1)
    return aq.QuantizedTensor.from_codes(xp(codes), "int4-g32", aq.Params(xp(scales)))


@pytest.mark.parametrize(
    ("scales", "rounded"), [([0.1, -0.3], True), ([0, -0.5], False), ([-1e-7, 65504], True)]
)
def test_rounding_is_told(xp, scales, rounded):
    q = with_scales(xp, scales)
    converted, told = convert(q, aq.get_scheme("q4_0"))
    assert told is rounded
    assert xp.list(converted.codes) == xp.list(q.codes)
    assert xp.numpy(converted.scale).ravel().tolist() == np.float16(scales).tolist()


@pytest.mark.parametrize(("scale", "cause"), [(-1e5, "outside fp16"), (-1e-9, "zero in fp16")])
def test_a_scale_that_is_lost_is_an_error(xp, scale, cause):
    with pytest.raises(aq.ScaleError, match=cause):
        convert(with_scales(xp, [1, scale]), aq.get_scheme("q4_0"))


def test_a_block_of_zeros_needs_no_scale(xp):
    converted, rounded = convert(with_scales(xp, [1, 1e-30], (2, 0)), aq.get_scheme("q4_0"))
    assert not rounded
    assert xp.list(converted.dequantize()) == [[2] * 32, [0] * 32]


def test_zero_points_become_offsets(xp):
    q = aq.quantize(xp(weights((4, 64))), half("int4-asym-g32"))
    converted, rounded = convert(q, aq.get_scheme("q4_1"))
    scale, zero_point = xp.numpy(q.scale), xp.numpy(q.zero_point)
    assert rounded
    assert xp.list(converted.codes) == (xp.numpy(q.codes) + 8).tolist()
    assert xp.list(converted.offset) == np.float16(-(zero_point + 8) * scale).tolist()


@pytest.mark.parametrize("shape", [(0, 64), (64,), (2, 3, 70)])
def test_any_shape(xp, shape):
    q = aq.quantize(xp(np.random.default_rng(0).normal(size=shape), np.float32), "int4-row")
    converted, _ = convert(q, aq.get_scheme("uint5-g32"))
    assert xp.list(converted.dequantize()) == xp.list(q.dequantize())


def test_blocks_that_nest_only_in_a_matrix():
    with pytest.raises(aq.ShapeError, match="straddle"):
        convert(aq.quantize(weights((1, 64))[0], "int8-ch0"), aq.get_scheme("q8_0"))
