import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from samples import INTEGERS, ML_DTYPES, assert_same_bits, weights


def every_code(name):
    bits = aq.get_format(name).bits
    return np.arange(2**bits).astype(np.uint8 if bits <= 8 else np.uint16)


def values_of(codes, name):
    with np.errstate(invalid="ignore"):
        return codes.view(ML_DTYPES[name]).astype(np.float32)


def levels_of(name):
    values = values_of(every_code(name), name)
    return np.unique(values[np.isfinite(values)]).astype(np.float64)


def probes(name):
    """Every value, every midpoint (the one past the maximum too), and their neighbours."""
    levels = levels_of(name)
    beyond = levels[-1] + (levels[-1] - levels[-2]) / 2
    points = np.concatenate([levels, (levels[1:] + levels[:-1]) / 2, [beyond, -beyond, -0.0]])
    points = points.astype(np.float32)
    far = np.float32([1e-45, -1e-45, 3.4e38, -3.4e38, np.inf, -np.inf])
    return np.concatenate(
        [points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf), far]
    )


@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_code_decodes_as_in_ml_dtypes(xp, name):
    codes = every_code(name)
    ours, theirs = xp.numpy(aq.decode(xp(codes), name)), values_of(codes, name)
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))
    assert_same_bits(ours[~np.isnan(theirs)], theirs[~np.isnan(theirs)])


@pytest.mark.parametrize("name", ML_DTYPES)
def test_saturating_cast_equals_ml_dtypes(xp, name):
    x, largest = probes(name), float(ml_dtypes.finfo(ML_DTYPES[name]).max)
    expected = np.clip(x, -largest, largest).astype(ML_DTYPES[name]).view(every_code(name).dtype)
    assert_same_bits(xp.numpy(aq.encode(xp(x), name)), expected)


@pytest.mark.parametrize("name", [n for n in ML_DTYPES if aq.get_format(n).bits >= 8])
def test_nonsaturating_cast_equals_ml_dtypes(xp, name):
    x = np.append(probes(name), np.float32([np.nan, -np.nan]))
    with np.errstate(over="ignore", invalid="ignore"):
        expected = x.astype(ML_DTYPES[name]).view(every_code(name).dtype)
    assert_same_bits(xp.numpy(aq.encode(xp(x), name, overflow="nonsaturating")), expected)


def test_e4m3_overflow(xp):
    def cast(**options):
        return xp.numpy(aq.decode(aq.encode(xp([464, 465, 1000]), "fp8", **options), "fp8"))

    np.testing.assert_array_equal(cast(), [448, 448, 448])
    np.testing.assert_array_equal(cast(overflow="nonsaturating"), [448, np.nan, np.nan])


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2fnuz", "fp4_e2m1", "fp16", "int4"])
@pytest.mark.parametrize("mode", ["up", "down", "toward_zero", "nearest_away"])
def test_directed_rounding_picks_the_right_neighbour(xp, name, mode):
    integer = name == "int4"
    levels = np.arange(-8.0, 8) if integer else levels_of(name)
    x = np.arange(-9, 9, 0.25, dtype=np.float32) if integer else probes(name)
    if xp.owner == "jax":  # On the CPU it takes float32 subnormals for zero, as the manual says.
        x = x[(x == 0) | (np.abs(x) >= np.finfo(np.float32).smallest_normal)]
    held = np.clip(x, levels[0], levels[-1])
    up, down = (
        levels[np.searchsorted(levels, held)],
        levels[np.searchsorted(levels, held, "right") - 1],
    )
    nearer_up = np.where(held > 0, up - held <= held - down, up - held < held - down)
    goes_up = {"up": True, "down": False, "toward_zero": held < 0, "nearest_away": nearer_up}[mode]
    result = aq.decode(aq.encode(xp(x), name, rounding=mode), name)
    np.testing.assert_array_equal(xp.numpy(result), np.where(goes_up, up, down))


def test_rounding_toward_zero_never_overflows(xp):
    codes = aq.encode(xp([1e6, -1e6, np.inf]), "e5m2", rounding="down", overflow="nonsaturating")
    assert xp.list(aq.decode(codes, "e5m2")) == [57344, -np.inf, np.inf]


@pytest.mark.parametrize(
    ("name", "value", "neighbours"),
    [
        ("int8", 2.3, [2, 3]),
        ("int4", -0.9, [-1, 0]),
        ("fp8", 1.1, [1, 1.125]),
        ("fp4", -4.5, [-6, -4]),
    ],
)
def test_stochastic_rounding_is_unbiased(xp, name, value, neighbours):
    codes = aq.encode(xp(np.full(100_000, value, np.float32)), name, rounding="stochastic", seed=1)
    result = xp.numpy(aq.decode(codes, name)).astype(np.float64)
    assert np.unique(result).tolist() == neighbours
    assert result.mean() == pytest.approx(value, abs=0.005 * (neighbours[1] - neighbours[0]))
    assert abs(np.corrcoef(result[1:], result[:-1])[0, 1]) < 0.015


def test_a_seed_gives_the_same_codes_everywhere(xp):
    x = weights((70, 1000))

    def codes(x, **options):
        return aq.encode(x, "fp8", rounding="stochastic", **options)

    expected = codes(x, seed=2**70, backend="reference")
    assert_same_bits(xp.numpy(codes(xp(x), seed=2**70)), expected)
    assert (xp.numpy(codes(xp(x), seed=8)) != expected).any()
    assert (xp.numpy(codes(xp(x))) != xp.numpy(codes(xp(x)))).any()


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("count", [1, 5, 8, 67])
def test_packing_is_a_dense_little_endian_stream(xp, name, count):
    element = aq.get_format(name)
    codes = np.random.default_rng(count).integers(element.min, element.max + 1, count, np.int32)
    q = aq.QuantizedTensor.from_codes(xp(codes), aq.Scheme(element, scale_dtype=None))
    fields = (int(code) % 2**element.bits << i * element.bits for i, code in enumerate(codes))
    assert xp.numpy(q.data).tobytes() == sum(fields).to_bytes(
        -(-count * element.bits // 8), "little"
    )
    assert xp.list(q.codes) == codes.tolist()


def test_a_codebook_takes_the_nearest_value(xp):
    table = aq.Codebook((-1, 0, 0.5))
    codes = aq.encode(xp([-9, -0.6, -0.5, -0.4, 0.3, np.inf]), table)
    assert xp.list(aq.decode(codes, table)) == [-1, -1, -1, 0, 0.5, 0.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounding": "banker"}, "nearest_even"),
        ({"overflow": "wrap"}, "saturate"),
        ({"seed": 1}, "stochastic"),
        ({"seed": 0.5, "rounding": "stochastic"}, "integer"),
        ({"overflow": "nonsaturating"}, "has neither"),
    ],
)
def test_options_that_cannot_be_honoured(xp, options, message):
    with pytest.raises(aq.OptionError, match=message):
        aq.encode(xp([1]), "fp4", **options)


@pytest.mark.eager
def test_nan_needs_a_format_that_has_one(xp):
    with pytest.raises(aq.NonFiniteError, match="fp4_e2m1 has no NaN"):
        aq.encode(xp([1, np.nan]), "fp4")


@pytest.mark.eager
def test_decode_refuses_what_is_no_code(xp):
    with pytest.raises(aq.OptionError, match="16 is not a code of fp4_e2m1"):
        aq.decode(xp([3, 16], np.uint8), "fp4")
    with pytest.raises(aq.DTypeError, match="integers"):
        aq.decode(xp([3.0]), "fp4")
