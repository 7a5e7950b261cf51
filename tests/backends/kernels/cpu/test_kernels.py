"""The Numba kernels against the definition."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from samples import (
    INTEGERS,
    MINIFLOATS,
    PRESETS,
    UNNAMED_SCHEMES,
    assert_same_bits,
    assert_same_tensor,
    pick,
    random_array,
    weights,
)

DTYPES = [np.float32, ml_dtypes.bfloat16, np.float16, np.float64]


def random_call(rng):
    dtype = pick(rng, DTYPES)
    x = random_array(rng, dtype)
    blocks = [
        "",
        "-row",
        f"-ch{rng.integers(x.ndim)}",
        "-g1",
        "-g5",
        "-g32",
        "-3x20",
        "-4x1",
        "-8x16",
    ]
    name = pick(rng, INTEGERS + MINIFLOATS * 2) + pick(rng, ["", "-asym"]) + pick(rng, blocks)
    options = {"scale_dtype": pick(rng, [None, None, "bf16", "fp16", "fp8_e5m2"])}
    if not aq.get_scheme(name).asymmetric:
        options["convention"] = pick(rng, ["amax", "amax", "half_range", "signed_extreme"])
    if rng.random() < 0.1:
        name, options = pick(rng, ["fp16", "bf16"]), {}
    # On one dtype only: each pair of dtype and mode is another kernel to compile.
    if dtype in (np.float32, np.float64) and "16" not in name and rng.random() < 0.4:
        options |= {"rounding": "stochastic", "seed": int(rng.integers(99))}
    has_nan = name.startswith(("fp8", "fp16", "bf16"))
    if has_nan and rng.random() < 0.3:
        options["overflow"] = "nonsaturating"
    if rng.random() < 0.2:
        x = x.copy()
        x.flat[rng.integers(x.size, size=4)] = [np.nan, np.inf, -np.inf, -np.nan]
        options["nonfinite"] = pick(rng, ["saturate", "propagate" if has_nan else "saturate"])
    return x, name, options


def assert_same_values(actual, expected):
    """The sign and payload of a decoded NaN are not specified."""
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_same_bits(actual[~np.isnan(actual)], expected[~np.isnan(expected)])


@pytest.mark.parametrize("seed", range(30))
def test_kernels_match_the_definition(seed):
    rng = np.random.default_rng(seed)
    for _ in range(50):
        x, name, options = random_call(rng)
        print(x.shape, x.dtype, name, options)
        before = x.copy()
        assert aq.which_kernels(x, name) == "numba"
        try:
            expected = aq.quantize(x, name, backend="reference", **options)
        except aq.ScaleError:
            with pytest.raises(aq.ScaleError):
                aq.quantize(x, name, **options)
            continue
        q, values = aq.quantize(x, name, **options), expected.dequantize(backend="reference")
        assert_same_tensor(q, expected)
        assert_same_values(q.dequantize(), values)
        assert_same_values(aq.fake_quantize(x, name, **options), values)
        assert_same_bits(x, before)


@pytest.mark.parametrize("seed", range(10))
def test_the_search_matches_the_definition(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        x, name, options = random_call(rng)
        if name in ("fp16", "bf16") or "nonfinite" in options or x.size > 20_000:
            continue
        print(x.shape, x.dtype, name)
        ours, theirs = (
            aq.quantize(x, name, method="mse", backend=b) for b in ("numpy", "reference")
        )
        assert aq.error(x, ours).mse == pytest.approx(aq.error(x, theirs).mse, rel=1e-3, abs=0)


@pytest.mark.parametrize(
    "scheme", ["int3", "uint4-g64", "fp6_e2m3-row", "fp8-100x50", "int5-ch2", "int4-ch1"]
)
def test_no_result_depends_on_the_thread_count(threads, scheme):
    x, stochastic = weights((3, 331, 701)), {"rounding": "stochastic", "seed": 3}
    expected = aq.quantize(x, scheme, backend="reference", **stochastic)
    threads(1)
    searched = aq.quantize(x, scheme, method="mse")
    for count in (1, 2, 7):
        threads(count)
        assert aq.get_num_threads() == count
        q = aq.quantize(x, scheme, **stochastic)
        assert_same_tensor(q, expected)
        assert_same_bits(q.dequantize(), expected.dequantize(backend="reference"))
        assert_same_tensor(aq.quantize(x, scheme, method="mse"), searched)


def test_awkward_memory_gives_the_result_of_a_plain_copy():
    x = weights((6, 40))
    frozen = x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for twin in (frozen, unaligned, x.astype(">f4"), np.asfortranarray(x), x.view(np.memmap)):
        for backend in ("numpy", "reference"):
            q = aq.quantize(twin, "int4-g16", backend=backend)
            assert_same_tensor(q, aq.quantize(x, "int4-g16"))
    assert x.flags.writeable


@pytest.mark.parametrize("backend", ["numpy", "reference"])
def test_float16_is_computed_in_float32_and_stays_finite(backend):
    small = np.full(32, 1e-4, np.float16)
    assert_same_bits(aq.fake_quantize(small, "int8", backend=backend), small)
    large = np.float16([65504, -60000])
    assert np.isfinite(aq.fake_quantize(large, "uint2", backend=backend)).all()


@pytest.mark.parametrize("backend", ["numpy", "reference"])
def test_float64_beyond_float32_is_named(backend):
    with pytest.raises(aq.NonFiniteError, match=r"beyond float32.*1e\+300"):
        aq.quantize(np.array([1, 1e300]), "int8", backend=backend)


def test_a_mask_is_never_silently_dropped():
    with pytest.raises(aq.DTypeError, match="mask"):
        aq.quantize(np.ma.masked_greater(weights(9), 0), "int8")


def test_concurrent_calls(threads):
    threads(3)
    arrays = [weights((600, 600), seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: aq.quantize(x, "int4-g32"), arrays))
    for x, q in zip(arrays, results, strict=True):
        assert_same_tensor(q, aq.quantize(x, "int4-g32"))


def test_the_thread_count_is_checked(monkeypatch):
    with pytest.raises(aq.OptionError, match="positive"):
        aq.set_num_threads(0)
    monkeypatch.setenv("ANYQUANT_NUM_THREADS", "5")
    assert aq.get_num_threads() == 5
    monkeypatch.setenv("ANYQUANT_NUM_THREADS", "many")
    with pytest.raises(aq.OptionError, match="ANYQUANT_NUM_THREADS"):
        aq.get_num_threads()


CODEBOOKS = [aq.Codebook(np.sort(weights(count, seed=count))) for count in (3, 16, 40, 256)]
DECLARED = [
    *map(aq.get_scheme, PRESETS),
    *UNNAMED_SCHEMES[:6],
    *(aq.Scheme(codebook, (24,)) for codebook in CODEBOOKS),
    aq.Scheme(CODEBOOKS[1], axis=-1, asymmetric=True),
    aq.Scheme("uint4", (8,), scale_dtype=aq.get_scheme("fp8_e5m2")),
    aq.Scheme("int4", (2, 8), scale_dtype=aq.PowerOfTwo(5, 15)),
]


@pytest.mark.parametrize("scheme", DECLARED, ids=str)
def test_formats_declared_as_data_match_the_definition(scheme):
    rng = np.random.default_rng(0)
    for turn in range(16):
        x, options = random_array(rng, np.float32).copy(), {"nonfinite": "saturate"}
        options["method"] = "minmax" if scheme.scaled else None
        if turn % 4 == 0:
            x.flat[rng.integers(x.size, size=3)] = [np.nan, np.inf, -np.inf]
        if isinstance(scheme.scale_dtype, aq.PowerOfTwo):
            options["scale_rule"] = pick(rng, ["floor", "ceil", "even", "rceil"])
        assert aq.which_kernels(x, scheme) == "numba"
        try:
            expected = aq.quantize(x, scheme, backend="reference", **options)
        except aq.ScaleError:
            continue
        q, values = aq.quantize(x, scheme, **options), expected.dequantize(backend="reference")
        assert_same_tensor(q, expected)
        assert_same_values(q.dequantize(), values)
        assert_same_values(aq.fake_quantize(x, scheme, **options), values)
    x = weights((9, 100))
    for importance in (None, weights(100) ** 2):
        options = {"method": "mse", "importance": importance}
        ours, theirs = (
            aq.quantize(x, scheme, backend=b, **options) for b in ("numpy", "reference")
        )
        assert aq.error(x, ours).mse == pytest.approx(aq.error(x, theirs).mse, rel=1e-3)


@pytest.mark.parametrize("name", ["int8-row", "int4-asym-g32", "mxfp4", "fp8-2x16"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", ">f4"])
def test_a_repeated_call_gives_what_a_first_one_does(name, dtype):
    first, second, third = np.random.default_rng(0).standard_normal((3, 64, 64)).astype(dtype)
    results = [aq.quantize(x, name) for x in (first, second, third.T)]
    for x, q in zip((first, second, third.T), results, strict=True):
        expected = aq.quantize(x, name, backend="reference")
        assert (q.dtype, q.data.tobytes()) == (expected.dtype, expected.data.tobytes())
        np.testing.assert_array_equal(q.scale, expected.scale, strict=True)
    first[3, 5] = np.nan
    with pytest.raises(aq.NonFiniteError):
        aq.quantize(first, name)


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("blocks", [1, 15, 17, 531])
def test_each_short_block_gets_its_own_range(width, blocks):
    x = np.random.default_rng(0).standard_t(2, (blocks, width)).astype(np.float32)
    x[::3], x[::5] = np.abs(x[::3]), -np.abs(x[::5])
    q, expected = (aq.quantize(x, f"int4-asym-g{width}", backend=b) for b in (None, "reference"))
    np.testing.assert_array_equal(q.data, expected.data)
    np.testing.assert_array_equal(q.dequantize(), expected.dequantize())


@pytest.mark.parametrize("storage", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("element", ["uint2", "uint4", "int5", "uint8"])
@pytest.mark.parametrize("shift", [0, 40])
def test_offsets_match_the_definition(element, storage, shift):
    scheme = aq.Scheme(element, (48,), scale_dtype=storage, offset_dtype=storage)
    x, importance = weights((64, 240)) + np.float32(shift), np.linspace(0.1, 2, 240, dtype="f4")
    x[3] = 2.5 if shift else x[3]
    assert_same_tensor(
        *(aq.quantize(x, scheme, method="minmax", backend=own) for own in ("numpy", "reference"))
    )
    ours, defined = (
        aq.quantize(x, scheme, method="mse", importance=importance, backend=own)
        for own in ("numpy", "reference")
    )
    assert np.mean((ours.scale == defined.scale) & (ours.offset == defined.offset)) > 0.95
    errors = [np.sum((q.dequantize() - x) ** 2 * importance) for q in (ours, defined)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)
    assert_same_tensor(aq.quantize(x, scheme, params=defined.params), defined)
