"""The CUDA kernels against the definition run on NumPy: through the shim, and on a GPU if any."""

import math
from dataclasses import replace
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import Binning, Kernels, Rounding, pack_codes
from samples import (
    INTEGERS,
    MINIFLOATS,
    ML_DTYPES,
    TABLE,
    assert_same_bits,
    assert_same_tensor,
    pick,
    random_array,
    weights,
)

pytestmark = pytest.mark.needs("cupy")

DEFINITION = Kernels()
DTYPES = [np.float32, ml_dtypes.bfloat16, np.float16, np.float64]
MODES = ["nearest_away", "toward_zero", "up", "down", "stochastic", "stochastic"]
BLOCKS = [None, (None,), 1, 5, 8, 16, 32, (3, 20), (4, 1), (8, 16), (2, None)]
CODEBOOKS = [
    TABLE,
    aq.Codebook((-0.25, 0.5)),
    aq.Codebook((0, 0.1, 0.2, 0.4, 0.8)),
    *(aq.Codebook(tuple(np.sinh(np.linspace(-2, 2.5, count)))) for count in (16, 200, 256)),
]
POWERS = [aq.PowerOfTwo(), aq.PowerOfTwo(4, 9)]
ELEMENTS = [*INTEGERS, *MINIFLOATS * 2, *CODEBOOKS, aq.Int(4, narrow=True), aq.Float(3, 1, 3)]


def random_case(rng, symmetric=False):
    x = random_array(rng, pick(rng, DTYPES))
    while x.size > 12_000:
        x = x[: len(x) // 2] if len(x) > 1 else x[0]
    if rng.random() < 0.25:
        x = x.copy()
        x.flat[rng.integers(x.size, size=4)] = [np.nan, np.inf, -np.inf, -np.nan]
    blocks = {"axis": rng.integers(x.ndim)} if rng.random() < 0.2 else {"block": pick(rng, BLOCKS)}
    element = pick(rng, ELEMENTS)
    shift = {"asymmetric": not symmetric and rng.random() < 0.4}
    if element in INTEGERS and element[0] == "u" and (symmetric or rng.random() < 0.3):
        shift = {"zero_point": pick(rng, [0, 1, 2])}
    storage = pick(rng, ["fp32", "fp32", "fp32", "bf16", "fp16", "fp8_e5m2", *POWERS])
    return x, aq.Scheme(element, **blocks, **shift, scale_dtype=storage)


def random_rounding(rng, element):
    options = {}
    if not isinstance(element, aq.Codebook) and rng.random() < 0.4:
        options["rounding"] = pick(rng, MODES)
        options["seed"] = int(rng.integers(99)) if options["rounding"] == "stochastic" else None
    if getattr(element, "nan_code", None) and rng.random() < 0.3:
        options["overflow"] = "nonsaturating"
    return options


def rounding_of(options):
    mode, overflow = options.get("rounding", "nearest_even"), options.get("overflow", "saturate")
    return Rounding(mode, overflow, options.get("seed"))


def assert_same_values(actual, expected):
    """The sign and payload of a decoded NaN are not specified."""
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_same_bits(actual[~np.isnan(actual)], expected[~np.isnan(expected)])


def assert_quantizes_alike(place, x, scheme, **options):
    print(x.shape, x.dtype, scheme, options)
    before, there = x.copy(), place.put(x)
    assert aq.which_kernels(there, scheme) == place.name
    try:
        expected = aq.quantize(x, scheme, backend="reference", **options)
    except aq.ScaleError:
        if place.name == "cuda" and options.get("nonfinite") == "propagate":  # It cannot raise.
            spoiled = place.get(aq.quantize(there, scheme, **options).dequantize())
            assert not np.isfinite(spoiled[np.isfinite(x)]).all()
            return
        with pytest.raises(aq.ScaleError):
            aq.quantize(there, scheme, **options)
        return
    q, values = aq.quantize(there, scheme, **options), expected.dequantize(backend="reference")
    assert_same_tensor(q, expected)
    assert_same_values(place.get(q.dequantize()), values)
    assert_same_values(place.get(aq.fake_quantize(there, scheme, **options)), values)
    assert_same_bits(place.get(there), before)


@pytest.mark.parametrize("seed", range(12))
def test_quantizing_matches_the_definition(place, seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        x, scheme = random_case(rng)
        options = random_rounding(rng, scheme.element)
        can_propagate = getattr(scheme.element, "nan_code", None) and rng.random() < 0.5
        options["nonfinite"] = "propagate" if can_propagate else "saturate"
        balanced = not scheme.asymmetric and scheme.zero_point is None
        if scheme.scale_dtype in POWERS and not scheme.asymmetric:
            options["scale_rule"] = pick(rng, ["floor", "ceil", "even", "rceil"])
        elif balanced and -scheme.element.min >= scheme.element.max:
            options["convention"] = pick(rng, ["amax", "half_range", "signed_extreme"])
        assert_quantizes_alike(place, x, scheme, method="minmax", **options)


@pytest.mark.parametrize("seed", range(4))
def test_given_params_and_tallies_match_the_definition(place, seed):
    rng = np.random.default_rng(100 + seed)
    for _ in range(30):
        x, scheme = random_case(rng, symmetric=True)
        rounding = rounding_of(random_rounding(rng, scheme.element))
        shape, size = scheme.scale_shape(x.shape), pick(rng, [1, 0.01, 1e-37, 1e30, 2**-6])
        scale = np.asarray(rng.choice([1, 0.3, -1, 7], shape) * size, np.float32)
        zero = None if scheme.zero_point is None else np.full_like(scale, scheme.zero_point)
        params = aq.Params(scale, zero)
        print(x.shape, x.dtype, scheme, rounding, size)
        call = (place.put(x), scheme, params.map(place.put), rounding)
        expected, totals = DEFINITION.encode_tallied(x, scheme, params, rounding)
        data, tally = place.kernels.encode_tallied(*call)
        for actual, wanted in zip((data, *tally), (expected, *totals), strict=True):
            assert_same_bits(place.get(actual), wanted)
        values, finite = place.kernels.round_trip(*call)
        wanted, all_finite = DEFINITION.round_trip(x, scheme, params, rounding)
        assert_same_values(place.get(values), wanted)
        assert bool(finite) == bool(all_finite)


def assert_same_statistics(place, x, scheme, binning):
    print(x.shape, x.dtype, scheme)
    there = place.put(x)
    (ends, finite), (wanted, all_finite) = (
        place.kernels.block_range(there, scheme),
        DEFINITION.block_range(x, scheme),
    )
    for actual, expected in zip(ends, wanted, strict=True):
        # The definition leaves the sign of a zero bound open.
        assert_same_bits(place.get(actual), expected + np.float32(0))
    assert bool(finite) == bool(all_finite)
    moved = binning._replace(slots=None if binning.slots is None else place.put(binning.slots))
    counts = place.kernels.count_bins(there, scheme, moved)
    assert_same_bits(place.get(counts), DEFINITION.count_bins(x, scheme, binning))


@pytest.mark.parametrize("seed", range(3))
def test_statistics_match_the_definition(place, seed):
    rng = np.random.default_rng(200 + seed)
    for _ in range(20):
        x, scheme = random_case(rng)
        blocks = math.prod(scheme.scale_shape(x.shape))
        slots = rng.integers(5, size=(pick(rng, [1, blocks]), 256), dtype=np.int32)
        binning = Binning(3) if blocks < 50 and rng.random() < 0.5 else Binning(2, slots, 5)
        assert_same_statistics(place, x, scheme, binning)


def assert_same_errors(place, x, scheme, rng):
    blocks = math.prod(scheme.scale_shape(x.shape))
    scale = np.float32(rng.uniform(1, 4, (3, blocks)) / scheme.element.max)
    tried = aq.Params(scale, np.ones_like(scale) if scheme.asymmetric else None)
    factors = np.float32(rng.uniform(1, 2, blocks))
    extra = [np.float32(rng.random(x.shape[-rng.integers(1, 3) :]))] * int(rng.integers(2))
    errors = place.kernels.squared_errors(
        place.put(x), scheme, tried.map(place.put), *map(place.put, (factors, *extra))
    )
    expected = DEFINITION.squared_errors(x, scheme, tried, factors, *extra)
    np.testing.assert_allclose(place.get(errors), expected, rtol=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_squared_errors_match_the_definition(place, seed):
    rng = np.random.default_rng(300 + seed)
    for _ in range(15):
        x, scheme = random_case(rng)
        x = np.where(np.isfinite(x), weights(x.shape, x.dtype), x)
        assert_same_errors(place, x, scheme, rng)


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((70_001,), "fp8_e4m3"),
        ((3, 2048), "int8-row"),
        ((3, 11_008), "fp8_e4m3-row"),
        ((3, 32_768), "uint4-row"),
        ((2, 40_000), "int3-row"),
        ((2, 35_001), "int8-asym-row"),
        ((130, 264), "fp8_e4m3-128x128"),
        ((300, 40), "int4-ch1"),
        ((70, 2, 512), "fp6_e2m3-ch1"),
    ],
)
def test_blocks_that_take_several_warps_or_teams(place, shape, name):
    x, scheme = weights(shape), aq.get_scheme(name)
    assert_quantizes_alike(place, x, scheme)
    assert_same_statistics(place, x, scheme, Binning(10 if scheme.per_tensor else 5))
    assert_same_errors(place, x, scheme, np.random.default_rng(0))
    if not scheme.asymmetric:
        params = aq.Params(np.full(scheme.scale_shape(shape), 0.01, np.float32))
        tally = place.kernels.encode_tallied(
            place.put(x), scheme, params.map(place.put), Rounding()
        )
        wanted = DEFINITION.encode_tallied(x, scheme, params, Rounding())
        for ours, theirs in zip((tally[0], *tally[1]), (wanted[0], *wanted[1]), strict=True):
            assert_same_bits(place.get(ours), theirs)


@pytest.mark.parametrize("name", [*ML_DTYPES, *POWERS], ids=str)
def test_every_16_bit_value_is_cast_alike(place, name):
    scheme = aq.Scheme(name, scale_dtype=None)
    for dtype in (np.float16, ml_dtypes.bfloat16):
        x = np.arange(2**16, dtype=np.uint16).view(dtype)
        with np.errstate(invalid="ignore"):  # some of them are signalling NaNs
            assert_quantizes_alike(place, x, scheme, nonfinite="saturate")


@pytest.mark.parametrize("element", [*INTEGERS, *ML_DTYPES, *POWERS, *CODEBOOKS[:3]], ids=str)
def test_every_code_is_packed_and_decoded_alike(place, element):
    scheme = aq.Scheme(element, scale_dtype=None)
    lowest = scheme.element.min if element in INTEGERS else 0
    codes = np.resize(np.arange(2**scheme.element.bits) + lowest, 2**scheme.element.bits + 11)

    def stored(codes):
        """A file can hold codes beyond a codebook's end, which ``from_codes`` refuses."""
        if not isinstance(element, aq.Codebook):
            return aq.QuantizedTensor.from_codes(codes, scheme)
        blank = aq.QuantizedTensor.from_codes(codes * 0, scheme)
        return replace(blank, data=pack_codes(codes.astype(np.uint8), element))

    q = stored(place.put(codes))
    with aq.use_backend("reference"):
        expected = stored(codes)
        unpacked, values = expected.codes, expected.dequantize()
    assert_same_tensor(q, expected)
    assert_same_bits(place.get(q.codes), unpacked)
    assert_same_values(place.get(q.dequantize()), values)


@pytest.mark.parametrize("element", [*POWERS, "bf16", "fp8_e5m2fnuz"], ids=str)
def test_bare_casts_match_in_every_mode(place, element):
    rng, scheme = np.random.default_rng(0), aq.Scheme(element, scale_dtype=None)
    x = np.float32(rng.uniform(-2, 2, 999) * 2.0 ** rng.integers(-140, 128, 999))
    x[:5] = [np.inf, -np.inf, np.nan, -0.0, np.finfo(np.float32).max]
    for mode in ["nearest_even", *MODES[:-1]]:
        rounding = {"rounding": mode, "seed": 1 if mode == "stochastic" else None}
        for overflow, nonfinite in product(
            ["saturate", "nonsaturating"], ["saturate", "propagate"]
        ):
            assert_quantizes_alike(
                place, x, scheme, **rounding, overflow=overflow, nonfinite=nonfinite
            )


def test_the_search_finds_the_definitions_error(place):
    x = weights((8, 96))
    found = aq.quantize(place.put(x), "uint4-g32", method="mse").to("numpy")
    with aq.use_backend("reference"):
        expected = aq.quantize(x, "uint4-g32", method="mse")
        assert aq.error(x, found).mse == pytest.approx(aq.error(x, expected).mse, rel=1e-3)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp6", "mxfp4", "mxint8", "nvfp4", "nf4"])
def test_the_block_presets_go_through_the_kernels(place, name):
    assert_quantizes_alike(place, weights((9, 192), ml_dtypes.bfloat16), name)


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize("block", [16, 64, 256, 96, (None,), (4, 16)], ids=str)
def test_ordinary_and_extreme_blocks_side_by_side(place, block, dtype):
    """Neighbouring threads take the fast and the general path in one launch."""
    rng = np.random.default_rng(0)
    largest = float(ml_dtypes.finfo(dtype).max)
    sizes = rng.choice([1, 1, 0, 1e-7, 1e-28, 1e-37, largest / 64], (12, 1))
    x = (weights((12, 768), np.float64) * sizes).clip(-largest, largest).astype(dtype)
    x.flat[rng.integers(x.size, size=5)] = [np.nan, np.inf, -np.inf, -np.nan, -0.0]
    for element in ("uint4", "fp8_e4m3", "nf4"):
        assert_quantizes_alike(place, x, aq.Scheme(element, block), nonfinite="saturate")


@pytest.mark.parametrize("element", ["int8", "int16", "fp8_e4m3", "fp4_e2m1", "fp16", "nf4"])
def test_quotients_next_to_a_tie_round_alike(place, element):
    """The kernels divide by a reciprocal, and an error in the last bit shows only at a tie."""
    rng, scheme = np.random.default_rng(0), aq.Scheme(element, 16)
    codes = np.arange(2**scheme.element.bits) + (scheme.element.min if "int" in element else 0)
    levels = aq.decode(codes, element)
    levels = np.unique(levels[np.isfinite(levels)])
    scale = np.float32(rng.uniform(1, 2, (1500, 1)) * 2.0 ** rng.integers(-126, 70, (1500, 1)))
    scale[::50] = np.nextafter(np.float32(2), np.float32(0))  # the hardest reciprocal
    x = rng.choice((levels[1:] + levels[:-1]) / 2, (1500, 16)) * scale
    x = (x.view(np.int32) + rng.integers(-1, 2, x.shape, np.int32) * (x != 0)).view(np.float32)
    q = aq.quantize(place.put(x), scheme, params=aq.Params(scale))
    assert_same_tensor(q, aq.quantize(x, scheme, params=aq.Params(scale), backend="reference"))


@pytest.mark.parametrize("seed", range(2))
def test_scales_under_a_tensor_scale_match_the_definition(place, seed):
    rng = np.random.default_rng(400 + seed)
    for _ in range(25):
        x, scheme = random_case(rng, symmetric=rng.random() < 0.8)
        scheme = replace(scheme, scale_dtype=aq.Scheme(pick(rng, ["fp8_e4m3", "fp8_e5m2", "fp4"])))
        balanced = not scheme.asymmetric and scheme.zero_point is None
        conventions = ["amax", "half_range", "signed_extreme"]
        signed = balanced and -scheme.element.min >= scheme.element.max
        options = {"convention": pick(rng, conventions)} if signed else {}
        assert_quantizes_alike(place, x, scheme, nonfinite="saturate", **options)


@pytest.mark.parametrize("scheme", ["int8-row", "uint4-g32", "nf4", "mxfp4", "nvfp4"])
def test_a_scale_carries_nan_through_decoding(place, scheme):
    x = weights((4, 128))
    x[1, 3], x[2, 70] = np.nan, -np.inf
    q = aq.quantize(place.put(x), scheme, nonfinite="propagate")
    expected = aq.quantize(x, scheme, nonfinite="propagate", backend="reference")
    assert_same_tensor(q, expected)
    values = place.get(q.dequantize())
    assert np.isnan(values[[1, 2], [3, 70]]).all()
    assert_same_values(values, expected.dequantize(backend="reference"))


def test_memory_off_a_16_byte_boundary(place):
    x = weights(257)
    q = aq.quantize(place.put(x)[1:], "int4-g32")
    assert_same_tensor(q, aq.quantize(x[1:], "int4-g32", backend="reference"))


def test_bad_input_raises_the_definitions_errors(place):
    with pytest.raises(aq.NonFiniteError, match=r"index \(1,\)"):
        aq.quantize(place.put(np.float32([1, np.inf])), "int8")
    with pytest.raises(aq.ScaleError, match="fp16"):
        aq.quantize(place.put(np.float32([1e9])), "int8", scale_dtype="fp16", nonfinite="saturate")
    with pytest.raises(aq.OptionError, match="codebook"):
        aq.quantize(place.put(weights(8)), aq.Scheme(TABLE), rounding="up")


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "name", ["int4-g16", "mxfp4", "nf4", "uint4-g128", "fp8-row", "fp8-128x128"]
)
def test_minmax_is_one_launch_where_the_block_allows(host, name):
    aq.fake_quantize(weights((130, 256)), name)
    assert [variant.kernel for variant in host.launcher.launched] in (["minmax"], ["minmax_groups"])


def test_schemes_without_a_kernel_are_declined(host):
    declined = [
        aq.Scheme("uint4", (16,), offset_dtype="fp16"),
        aq.Scheme(aq.Int(11)),
        aq.Scheme(aq.Codebook(tuple(range(300)))),
    ]
    assert not any(host.accepts(weights(8), scheme) for scheme in declined)


@pytest.mark.parametrize("dtype", DTYPES[:3])
@pytest.mark.parametrize(
    ("scheme", "shape", "count"),
    [
        ("int4-g32", (37, 1056), 1),
        ("uint3-asym-g8", (5, 40), 3),
        ("int8-row", (70, 264), 8),
        ("int8", (3, 8), 2),
        ("fp8_e4m3-128x128", (130, 256), 1),
        ("fp8_e5m2fnuz-row", (9, 64), 5),
        ("nvfp4", (16, 64), 2),
        ("nf4", (6, 128), 4),
        ("bf16", (6, 128), 1),
        ("uint8-asym-g16", (7, 1040), 2),
        ("q4_k", (5, 256), 1),
    ],
    ids=str,
)
def test_a_few_rows_are_multiplied_by_packed_weights(place, scheme, shape, count, dtype):
    w, x = weights(shape), weights((count, shape[1]), dtype)
    w[1, 3] = np.nan if scheme not in ("nf4", "q4_k") else 0
    q = aq.quantize(w, scheme, backend="reference", nonfinite="propagate")
    params = q.params and q.params.map(place.put)
    found = place.get(
        place.kernels.multiply(place.put(x), place.put(q.data), shape, q.scheme, params)
    )
    expected = x.astype(np.float64) @ q.dequantize("float64", backend="reference").T
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(np.float64), expected, ml_dtypes.finfo(dtype).eps, 1e-4)


@pytest.mark.parametrize(
    ("scheme", "shape", "count"),
    [("int4-g5", (8, 40), 1), ("int8", (8, 4), 1), ("int8", (8, 8), 9)],
)
def test_other_products_are_left_to_decoding(place, scheme, shape, count):
    q, x = aq.quantize(place.put(weights(shape)), scheme), place.put(weights((count, shape[1])))
    assert place.kernels.multiply(x, q.data, shape, q.scheme, q.params) is None


@pytest.mark.parametrize("seed", range(2))
def test_decoding_with_offsets_matches_the_definition(place, seed):
    rng = np.random.default_rng(seed)
    for _ in range(15):
        x, scheme = random_case(rng, symmetric=True)
        scheme = aq.Scheme(scheme.element, scheme.block, axis=scheme.axis, offset_dtype="fp32")
        q = aq.quantize(x, scheme, method="minmax", nonfinite="saturate", backend="reference")
        there = place.put(q.data), q.shape, scheme, q.params.map(place.put), x.dtype
        found = place.get(place.kernels.decode(*there))
        assert_same_values(found, q.dequantize(backend="reference"))
