"""What transforms and codecs gain, and how their tensors are cut, joined, stored and refused."""

import functools
import hashlib
import json
import pickle
import sys

import numpy as np
import pytest
from safetensors import safe_open

import anyquant as aq
from anyquant.common import progress
from anyquant.dispatch.transforms import transformed
from example_plugins import Shear, Trits
from paths import FIXTURES
from samples import assert_same_bits, assert_same_tensor, weights

RNG = np.random.default_rng(0)
NORMAL = RNG.standard_normal((128, 1024), np.float32)
HEAVY = RNG.standard_t(3, (128, 1024)).astype(np.float32)
SCHEMES = [
    "int4-g32-h64",
    "int3-ch0-hrow",
    "int8-h32",
    "q4_k-h128",
    "trellis3",
    "trellis2-g128-h64",
    aq.Scheme(Trits(), (10,)),
]


def gap_db(x, scheme):
    q = aq.quantize(x, scheme)
    return 6.02 * q.bits_per_value - aq.error(x, q).sqnr_db


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6])
def test_a_trellis_is_near_the_rate_distortion_bound(bits):
    assert gap_db(NORMAL, f"trellis{bits}") < 1.25
    assert gap_db(HEAVY, f"trellis{bits}") < 1.25


@pytest.mark.parametrize("bits", range(1, 7))
def test_computed_levels_are_nearly_as_good(bits):
    assert gap_db(NORMAL, f"tcq{bits}") < 1.4
    assert gap_db(HEAVY, f"tcq{bits}") < 1.4


def test_a_row_of_zeros_stays_zero_under_a_codec():
    x = NORMAL[:2] * np.float32([[0], [1]])
    assert aq.fake_quantize(x, "trellis2").any(axis=1).tolist() == [False, True]


def test_a_rotation_tames_heavy_tails():
    assert gap_db(HEAVY, "int4-g128-h128") < gap_db(HEAVY, "int4-g128") - 5


@pytest.mark.parametrize("size", [2, 16, 32, 64, 128, 1024])
def test_the_rotation_is_sylvesters_matrix_after_the_documented_signs(size):
    sylvester = functools.reduce(np.kron, [[[1, 1], [1, -1]]] * (size.bit_length() - 1))
    digest = hashlib.shake_128(b"anyquant hadamard").digest(size)
    signs = np.where(np.frombuffer(digest, np.uint8) >= 128, -1, 1)
    for name, matrix in {"h": signs[:, None] * sylvester, "w": sylvester}.items():
        found = transformed(np.eye(size, dtype="f4"), aq.get_scheme(f"int8-{name}{size}"))
        np.testing.assert_allclose(found * size**0.5, matrix, atol=1e-6)


@pytest.mark.parametrize("width", [1, 3, 33, 576, 960, 1023])
def test_a_row_of_any_width_is_rotated_and_no_outlier_survives(width):
    matrix = transformed(np.eye(width, dtype="f4"), aq.get_scheme("int8-hrow"))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-5)
    assert np.abs(matrix).max() * width**0.5 < 5


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("scheme", ["int4-asym-g128-h128", "fp8_e4m3-row-hrow", "mxfp4-h32"])
def test_a_large_array_is_rotated_in_pieces_with_the_same_result(scheme, dtype, threads):
    x = weights((1500, 768), dtype)
    expected = aq.quantize(x, scheme, backend="reference")
    for count, given in ((1, x), (3, x), (2, np.asfortranarray(x))):
        threads(count)
        assert_same_tensor(aq.quantize(given, scheme), expected)
    x[1400, 3] = np.inf
    with pytest.raises(aq.NonFiniteError, match=r"\(1400, 3\)"):
        aq.quantize(x, scheme)


@pytest.mark.parametrize("method", ["minmax", "mse", "hqq", "percentile", "entropy", "cosine"])
@pytest.mark.parametrize("plain", ["int4-row", "uint3-g64", "fp8_e4m3", "nf4", "q5_1"])
def test_a_rotation_works_with_every_method(plain, method):
    x, scheme = HEAVY[:4, :128], aq.get_scheme(f"{plain}-h64")
    expected = aq.quantize(
        scheme.transform.forward(x.reshape(-1, 64)).reshape(4, -1), plain, method=method
    )
    q = aq.quantize(x, scheme, method=method)
    assert_same_bits(q.data, expected.data)
    assert_same_bits(aq.fake_quantize(x, scheme, method=method), q.dequantize())


def test_importance_follows_the_columns_through_a_transform():
    x, scheme = HEAVY[:64, :64], aq.Scheme(aq.Int(3), (None,), transform=Shear(8))
    importance = np.where(np.arange(64) < 8, 100, 1).astype("f4")
    weighted, even = (
        ((aq.fake_quantize(x, scheme, method="mse", importance=each) - x) ** 2 @ importance).sum()
        for each in (importance, None)
    )
    assert weighted < 0.9 * even


def sample(scheme):
    return aq.quantize(weights((6, 30 if "trits" in str(scheme) else 512)), scheme)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_indexing_gives_the_decoded_values(scheme, transposed):
    q = sample(scheme)
    values, half = q.dequantize(), q.shape[1] // 2 // 10 * 10 if q.shape[1] < 64 else 256
    keys = [2, (slice(1, 4),), [4, 0], (..., slice(half, None)), (..., slice(3, 20, 2)), (1, 7)]
    keys += [(..., None), (None, 3), (..., slice(None, None, -1)), (..., [9, 1]), (..., slice(0))]
    for key in keys:
        key = key if isinstance(key, tuple) else (key,)
        if transposed and None not in key:
            key = (*(slice(None) if each is ... else each for each in key), slice(None))[1::-1]
        given, expected = (q.T, values.T) if transposed else (q, values)
        assert_same_bits(np.asarray(given[key]), np.asarray(expected[key]))
    assert q[1:4].scheme == q.scheme
    assert isinstance(q[:, 3:20], np.ndarray)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_joining_and_multiplying_keep_the_values(scheme):
    q = sample(scheme)
    values = q.dequantize()
    assert_same_bits(np.asarray(aq.concat([q[4:], q])), np.concatenate([values[4:], values]))
    assert_same_bits(np.asarray(aq.concat([q.T, q.T], 1)), np.concatenate([values, values]).T)
    if q.scheme.transform and q.scheme.transform.size is None:
        with pytest.raises(aq.ShapeError, match="whole rows"):
            aq.concat([q, q], 1)
    else:
        assert_same_bits(np.asarray(aq.concat([q, q], 1)), np.tile(values, 2))
    x = weights((9, 6))
    for found in (x @ q, aq.matmul(x, q.T)):
        np.testing.assert_allclose(found, x @ values, atol=1e-4)
    np.testing.assert_allclose(q @ q.T, values @ values.T, atol=2e-3)
    assert_same_tensor(aq.QuantizedTensor.from_codes(q.codes, q.scheme, q.params), q)
    assert aq.quantize(values[:0], q.scheme).dequantize().shape == (0, q.shape[1])


def version_of(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["anyquant"])["version"]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_only_a_file_that_needs_it_has_version_2(scheme, tmp_path):
    aq.register("codec", "trits", Trits())
    q, path = sample(scheme), tmp_path / "q.safetensors"
    aq.save(path, {"q": q, "t": q.T})
    assert version_of(path) == 2
    loaded = aq.load(path)
    assert loaded["q"].scheme == q.scheme
    for found in (loaded["q"], loaded["t"].T, pickle.loads(pickle.dumps(q))):
        assert_same_bits(found.dequantize(), q.dequantize())
    aq.save(path, {"q": sample("binary-row")})
    assert version_of(path) == 1


def test_a_stored_file_decodes_as_it_did_when_it_was_written():
    stored = aq.load(FIXTURES / "version-2.safetensors")
    for name in (*(f"trellis{bits}" for bits in range(2, 7)), "int4-g32-h64", "int8-row-w32"):
        assert_same_bits(stored[name].dequantize(), stored[f"{name} decoded"])
        assert_same_tensor(aq.quantize(stored["source"], name), stored[name])


def test_an_observer_stores_its_transform(tmp_path):
    observer = aq.observer("minmax", "int8-h64").update(HEAVY)
    observer.save(tmp_path / "o.safetensors")
    assert json.loads(bytes(observer.state_dict()["header"]))["version"] == 2
    loaded = aq.load_observer(tmp_path / "o.safetensors")
    assert_same_tensor(
        aq.quantize(HEAVY, "int8-h64", method=loaded), aq.quantize(HEAVY, "int8-h64")
    )
    with pytest.raises(aq.CalibrationError, match="do not fit"):
        aq.quantize(HEAVY, "int8", method=loaded)


@pytest.mark.parametrize(
    ("kind", "name", "value", "scheme"),
    [("transform", "shear", Shear, "int8-shear10"), ("codec", "trits", Trits(), "trits-row")],
)
def test_a_file_names_the_plugin_that_it_needs(kind, name, value, scheme, tmp_path):
    from anyquant.registry.entries import registry

    aq.register(kind, name, value)
    q = aq.quantize(weights((2, 30)), scheme)
    aq.save(tmp_path / "q.safetensors", {"q": q})
    registry().remove("aq.register")
    with pytest.raises(aq.PluginError, match=f"{kind} '{name}' needs the plugin 'aq.register'"):
        aq.load(tmp_path / "q.safetensors")
    with pytest.raises(aq.SchemeError, match="once a plugin registers it"):
        aq.save(tmp_path / "q.safetensors", {"q": q})


@pytest.mark.parametrize(
    ("scheme", "options", "error", "message"),
    [
        ("int4-g32-h128", {}, aq.ShapeError, "width 96; -h32 fits"),
        ("trellis3", {}, aq.ShapeError, "blocks of 64 values, which do not divide the width 96"),
        ("trellis3-g32", {}, aq.SchemeError, "must share a scale"),
        ("trellis3-asym-row", {}, aq.SchemeError, "centred on zero"),
        ("int8-h32-h32", {}, aq.SchemeError, "has a transform already"),
        ("int8-h1", {}, aq.SchemeError, "at least 2"),
        ("int8-h32", {"method": "rms"}, aq.OptionError, "for codecs"),
    ],
)
def test_what_cannot_work_is_refused(scheme, options, error, message):
    with pytest.raises(error, match=message):
        aq.quantize(NORMAL[:2, :96], scheme, **options)


def test_a_codec_refuses_what_is_defined_for_single_values():
    with pytest.raises(aq.OptionError, match="chooses its own codes"):
        aq.quantize(NORMAL[:1], "trellis2", rounding="stochastic")
    with pytest.raises(aq.SchemeError, match="is a codec"):
        aq.observer("mse", "trellis2").update(NORMAL[:1]).params()
    with pytest.raises(aq.SchemeError, match="is a codec"):
        aq.encode(NORMAL[:1], "trellis2")
    with pytest.raises(aq.ShapeError, match="several scales in one block"):
        aq.quantize(NORMAL[:1], "trellis2-ch1")


@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.needs("rich")
def test_long_work_shows_its_progress_on_a_terminal(terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE_SECONDS", -1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    aq.quantize(NORMAL[:1], "trellis2")
    assert ("Encoding trellis2" in capsys.readouterr().err) == terminal
