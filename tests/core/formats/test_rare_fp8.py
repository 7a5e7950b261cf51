"""The FP8 formats that few libraries have, beside ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq

DTYPES = {
    "fp8_e3m4": ml_dtypes.float8_e3m4,
    "fp8_e4m3ieee": ml_dtypes.float8_e4m3,
    "fp8_e4m3b11fnuz": ml_dtypes.float8_e4m3b11fnuz,
}
CODES = np.arange(256, dtype=np.uint8)


@pytest.mark.parametrize("name", DTYPES)
def test_every_code_and_every_tie(xp, name):
    dtype = DTYPES[name]
    assert aq.get_format(dtype).name == name
    values = CODES.view(dtype).astype(np.float32)
    decoded, numbers = xp.numpy(aq.decode(xp(CODES), dtype)), ~np.isnan(values)
    np.testing.assert_array_equal(decoded, values)
    np.testing.assert_array_equal(np.signbit(decoded[numbers]), np.signbit(values[numbers]))
    levels = np.unique(values[np.isfinite(values)])
    ties = (levels[1:] + levels[:-1]) / 2
    near = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([values[numbers], ties, *near, levels[-1] * np.float32([1.01, 1.1, 4])])
    codes = xp.numpy(aq.encode(xp(x), dtype, overflow="nonsaturating"))
    np.testing.assert_array_equal(codes, x.astype(dtype).view(np.uint8))


@pytest.mark.parametrize("name", DTYPES)
def test_native_codes_and_files(name, tmp_path):
    q = aq.quantize(np.float32([[1, -0.3, 0.01]]), f"{name}-row")
    aq.save(path := tmp_path / "q.safetensors", {"q": q})
    native = aq.load(path)["q"].native_codes
    assert native.dtype == DTYPES[name]
    np.testing.assert_array_equal(native.astype(np.float32) * q.scale, q.dequantize())


def test_the_short_names_of_e4m3_mean_the_format_without_infinity():
    assert {aq.get_format(name).max for name in ("fp8", "e4m3", "fp8_e4m3")} == {448}
    assert aq.get_format("float8_e4m3").max == 240
