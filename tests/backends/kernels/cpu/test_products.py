"""The kernels that multiply by packed weights, against products in float64."""

import dataclasses
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from anyquant.dispatch.lookup import kernel_product
from anyquant.dispatch.threads import use_threads
from anyquant.extend import Kernels
from anyquant.registry.entries import use_plugin
from anyquant.search import scan
from anyquant.storage.layout import arrays_of
from anyquant_backends.kernels.cpu.numba_internals import has_feature
from anyquant_backends.kernels.cpu.products.float_inputs import Rotation
from anyquant_backends.kernels.cpu.products.inputs import plan_inputs
from anyquant_backends.kernels.cpu.products.product import plan_product
from anyquant_backends.kernels.cpu.products.teams import Team
from example_plugins import Trits
from nearest import assert_nearest, embeddings, values_of
from one_bit import Sign
from samples import weights

pytestmark = pytest.mark.versions

WHOLE_BLOCKS = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "q4_k", "q5_k", "q6_k"]
WHOLE_BLOCKS += ["iq4_xs", "q2_k", "q3_k"]
ANY_WIDTH = [
    *["int8-row", "uint8-g32", "int4-g128", "int4-asym-g16", "uint4-g48", "int2-g64", "int3-g32"],
    *["int5-asym-row", "int6-g64", "int7-row", "int16", "int4-ch1", "fp8-24x50", "fp8_e5m2-row"],
    *["fp8_e4m3fnuz", "nvfp4", "mxfp4", "mxfp8", "mxfp6_e3m2", "nf4", "bf16", "fp16"],
]
CODECS = [*(f"tcq{bits}" for bits in range(1, 7)), "trellis3", "tcq2-g128-h64"]
CASES = [(name, 768) for name in WHOLE_BLOCKS + ANY_WIDTH] + [
    (name, columns) for name in ("int8-row", "int3-g32", "nvfp4", "nf4") for columns in (1, 333)
]
CASES += [(name, 384) for name in CODECS]


class Eager(Team):
    grain = 1


@pytest.fixture(autouse=True)
def by_the_definition():
    with aq.use_backend("reference"):
        yield


@cache
def plain_tensor(scheme, columns):
    x = weights((37, columns))
    x[9] = 0
    return aq.quantize(x, scheme, backend="numpy")._plain()


def addresses_of(q):
    arrays = [np.ascontiguousarray(array) for _, array in arrays_of("", q)]
    return arrays, [array.ctypes.data for array in arrays]


def assert_rounded(found, x, matrix):
    """Allow what float32 loses in a sum of these terms."""
    x, matrix = x.astype(np.float64), matrix.astype(np.float64)
    np.testing.assert_array_less(abs(found - x @ matrix.T), 2e-6 * abs(x) @ abs(matrix).T + 1e-30)


@pytest.mark.parametrize(("scheme", "columns"), CASES)
def test_floats_are_multiplied_by_the_decoded_weights(scheme, columns):
    q = plain_tensor(scheme, columns)
    product, (_kept, addresses) = plan_product(q.scheme, q.shape), addresses_of(q)
    for batch in (1, 2, 5):
        x, out = weights((batch, columns), seed=1), np.full((batch, 37), np.nan, np.float32)
        product.multiply(addresses, x.ctypes.data, batch, out.ctypes.data, Eager(lambda: 3))
        assert_rounded(out, x, q.dequantize())


@pytest.mark.parametrize(("scheme", "columns"), CASES)
def test_decoded_rows_have_the_definition_s_bits(scheme, columns):
    q = plain_tensor(scheme, columns)
    product, (_kept, addresses) = plan_product(q.scheme, q.shape), addresses_of(q)
    for dtype in (np.float32, ml_dtypes.bfloat16):
        out = np.empty((30, product.decoded_width), dtype)
        product.decode(addresses, range(7, 37), out.ctypes.data, out.itemsize, Eager(lambda: 2))
        np.testing.assert_array_equal(out[:, :columns], q.dequantize(dtype)[7:])


@pytest.mark.parametrize("scheme", ["fp8_e4m3", "fp8_e5m2", "fp8_e5m2fnuz", "fp16", "fp4_e2m1"])
def test_every_finite_code_has_its_level(scheme):
    element = aq.get_scheme(scheme).element
    codes = np.arange(2**element.bits)
    codes = codes[np.isfinite(element.decode(codes))].astype(f"uint{max(element.bits, 8)}")
    q = aq.QuantizedTensor.from_codes(codes[:, None], aq.Scheme(element, scale_dtype=None))
    found = aq.matmul(np.ones(1, np.float32), q, backend="numpy")
    np.testing.assert_array_equal(found, q.dequantize()[:, 0])


@pytest.mark.parametrize(
    ("scheme", "columns"),
    [("tcq3", 576), ("tcq3", 64), ("int4-g32-w32", 96), ("int4-row-h96", 192)],
)
def test_inputs_are_rotated_inside_the_product(scheme, columns):
    q = aq.quantize(weights((9, columns)), scheme, backend="numpy")
    product, (_kept, addresses) = plan_product(q.scheme.plain, q.shape), addresses_of(q)
    rotation, x = Rotation.of(q.scheme.transform, columns), weights((3, columns), seed=1)
    out = np.empty((3, 9), np.float32)
    product.multiply(addresses, x.ctypes.data, 3, out.ctypes.data, Eager(lambda: 2), rotation)
    assert_rounded(out, x, q.dequantize())


@pytest.mark.parametrize(
    ("scheme", "columns", "metric", "queries"),
    [
        ("tcq2", 192, "dot", None),
        ("tcq2", 192, "cosine", "int8-row"),
        ("tcq1", 128, "cosine", None),
        ("tcq4", 64, "dot", None),
        ("tcq5", 64, "euclidean", None),
        ("fp4_e2m1-row", 70, "dot", None),
        ("trellis2", 128, "dot", None),
        ("int8", 200, "dot", None),
        ("int3-row", 333, "euclidean", None),
        ("binary-row", 77, "dot", "binary-row"),
        ("binary-row-hrow", 600, "dot", "binary-row-hrow"),
        ("q4_k", 256, "cosine", None),
        ("nvfp4", 80, "euclidean", None),
    ],
)
def test_a_search_finds_the_best_decoded_rows(monkeypatch, scheme, columns, metric, queries):
    monkeypatch.setattr(scan, "_LEAST_COMPILED", 0)
    monkeypatch.setattr(scan, "_panels", None)
    monkeypatch.setattr(Team, "grain", 1)
    q = aq.quantize_vectors(embeddings(203, columns), scheme, backend="numpy")
    x, allowed = embeddings(5, columns, seed=1), np.arange(203) // 32 != 2
    x = aq.quantize(x, queries, backend="numpy") if queries else x
    for k, mask in ((7, allowed), (203, None)):
        with use_threads(3):
            found = aq.topk(x, q, k, metric=metric, allowed=mask, backend="numpy")
        assert_nearest(*found, np.asarray(x), values_of(q), metric, mask)
    alone = aq.topk(x[:1], q, 7, metric=metric, backend="numpy")
    assert_nearest(*alone, np.asarray(x[:1]), values_of(q), metric)


@pytest.mark.parametrize("scheme", ["tcq1", "tcq2", "tcq4", "int2-row", "int6-row", "binary-row"])
def test_rounded_sums_rule_out_no_row_that_wins_narrowly(monkeypatch, scheme):
    """Each row gets a scale that makes its score beat the one before it by 0.01%."""
    monkeypatch.setattr(scan, "_LEAST_COMPILED", 0)
    random = np.random.default_rng(0)
    rows = 1 + random.standard_normal((100, 64), np.float32)
    q = aq.quantize(rows, scheme, scale_dtype="fp32")._plain()
    x = np.linalg.lstsq(q.dequantize(), np.ones(100))[0].astype(np.float32)
    gains = 1.0001 ** np.arange(100) / (q.dequantize() @ x)
    q = dataclasses.replace(q, parts={"scale": np.float32(q.scale * gains[:, None])})
    assert aq.topk(x, q, 20, backend="numpy")[1].tolist() == list(range(99, 79, -1))


def test_a_search_in_16_bits_misses_no_close_row(monkeypatch):
    """The rows differ only where the query is too small for 16 bits. Some scales are negative."""
    monkeypatch.setattr(scan, "_LEAST_COMPILED", 0)
    codes = np.random.default_rng(0).integers(-128, 128, (300, 256)).astype(np.int8)
    codes[:, 0], x = 0, np.abs(weights((2, 256))) * np.float32([1e6] + [1] * 255)
    params = aq.Params(np.float32([[1], [-1]] * 150))
    q = aq.QuantizedTensor.from_codes(codes, "int8-row", params)
    assert_nearest(*aq.topk(x, q, 3, backend="numpy"), x, values_of(q), "dot")
    largest = aq.QuantizedTensor.from_codes(np.full_like(codes, -128), "int8-row", params)
    rows = aq.topk(np.ones(256, np.float32), largest, 3, backend="numpy")[1]
    assert rows.tolist() == [1, 3, 5]


def test_a_search_puts_a_nan_first(monkeypatch):
    monkeypatch.setattr(scan, "_LEAST_COMPILED", 0)
    vectors = np.ones((50, 64), np.float32)
    vectors[40, 0] = np.nan
    q = aq.quantize(vectors, "int8-row", nonfinite="propagate")
    scores, rows = aq.topk(vectors[0], q, 3, backend="numpy")
    assert (np.isnan(scores).tolist(), rows.tolist()) == ([True, False, False], [40, 0, 1])


def test_a_codec_s_own_product_is_used():
    class Doubling(Kernels):
        def accepts(self, x, scheme):
            return False

        def custom(self, operation, x, *arguments):
            return x[:, :2] * 2 if operation == "multiply_blocks" else None

    class Plugin:
        @aq.hookimpl
        def anyquant_kernels(self, register):
            register("doubling", Doubling, library="numpy")

    q, x = aq.quantize(weights((2, 15)), aq.Scheme(Trits())), weights((1, 15))
    with use_plugin(Plugin(), "doubling"):
        np.testing.assert_array_equal(aq.matmul(x, q, backend="numpy"), x[:, :2] * 2)


def test_a_plugin_s_format_needs_no_kernel_of_its_own():
    q, x = aq.quantize(weights((9, 70)), aq.Scheme(Sign(), block=(32,))), weights((3, 70), seed=1)
    with aq.use_backend("numpy"):
        out = kernel_product(x, q.data, q.shape, q.scheme, q.params)
    assert_rounded(out, x, q.dequantize())


needs_integers = pytest.mark.skipif(
    not (has_feature("avx2") or has_feature("dotprod")),
    reason="the integer kernels need AVX2, or Arm's dot product",
)


def by_bytes(product, addresses, x, scheme, rows):
    """Return the product, and the inputs as the definition rounds them."""
    rounded = aq.quantize(x, scheme)
    planned = plan_inputs(rounded.scheme, rounded.params if rounded.scheme.per_tensor else None)
    out = np.full((len(x), rows), np.nan, np.float32)
    operands = x.ctypes.data, len(x), planned, out.ctypes.data, Eager(lambda: 2)
    assert product.multiply_bytes(addresses, *operands)
    return out, rounded


@needs_integers
@pytest.mark.parametrize("inputs", ["int8-row", "int8-asym", "uint8-row"])
@pytest.mark.parametrize(
    ("scheme", "batches"),
    [
        *[(name, (1, 7, 8, 17, 70)) for name in ("int8-row", "uint8-row", "int8-asym", "int8")],
        *[(name, (8, 70)) for name in ("int4-g128", "uint4-g64", "int3-row", "int8-asym-g64")],
    ],
)
def test_sums_of_codes_are_exact(scheme, batches, inputs):
    # Values at both ends of the range would saturate a sum of two products in 16 bits.
    q = aq.quantize(np.clip(weights((37, 333)), -0.5, 0.5), scheme)
    product, (_kept, addresses) = plan_product(q.scheme, q.shape), addresses_of(q)
    for batch in batches:
        x = np.clip(weights((batch, 333), seed=1), -0.4, 0.5)
        assert product.takes_bytes(batch)
        out, rounded = by_bytes(product, addresses, x, inputs, 37)
        assert_rounded(out, rounded.dequantize(), q.dequantize())


@needs_integers
@pytest.mark.parametrize("inputs", ["int8-row", "int8-asym-row", "uint8-row", "int8", "uint8"])
@pytest.mark.parametrize("batch", [7, 40])
def test_inputs_get_the_definition_s_codes_and_scales(inputs, batch):
    identity = aq.quantize(np.eye(333, dtype=np.float32), "int8", params=aq.Params(1))
    product, (_kept, addresses) = plan_product(identity.scheme, (333, 333)), addresses_of(identity)
    x = weights((batch, 333))
    x[0], x[1], x[2], x[3] = 0, abs(x[1]), -abs(x[2]), np.arange(333) % 255 / 2 - 63.5
    x[3, 0] = 127  # The scale is then 1, so half of the row's values are ties.
    if inputs.endswith("row"):
        x[4], x[5] = x[4] * 1e-40, x[5] * 1e37
    out, rounded = by_bytes(product, addresses, x, inputs, 333)
    np.testing.assert_array_equal(out, rounded.dequantize())
    for value in (np.nan, -np.inf):
        x[-1, -1] = value
        planned = plan_inputs(rounded.scheme, rounded.params if rounded.scheme.per_tensor else None)
        operands = x.ctypes.data, batch, planned, out.ctypes.data, Eager(lambda: 2)
        assert not product.multiply_bytes(addresses, *operands)


@pytest.mark.skipif(not has_feature("avx512bw"), reason="this needs a processor with AVX-512")
@pytest.mark.parametrize("processor", ["haswell", "skylake-avx512", "x86-64"])
def test_the_kernels_for_older_processors_agree(processor):
    features = {
        "haswell": "+avx,+avx2,+fma",
        "skylake-avx512": "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512dq,+avx512vl",
        "x86-64": "+sse2",
    }
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features[processor]}
    few = "exact and int8-row-batches0 or codes_and or (multiplied and (q4_k or 333 or mxfp8))"
    few += " or tcq5 or tcq2-192-dot or tcq3-576 or binary"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", Path(__file__), "-k", few],
        env=os.environ | target,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
