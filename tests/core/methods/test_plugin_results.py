"""A plugin's result either decodes as the plugin meant, or is refused."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pytest

import anyquant as aq
from anyquant import extend as ax, testing
from example_plugins import Posit8, Shear, Trits

X = np.random.default_rng(0).standard_normal((32, 320), np.float32)


@pytest.mark.parametrize("method", ["minmax", "mse", "percentile"])
@pytest.mark.parametrize("block", [None, (None,), (32,)])
def test_a_format_can_say_where_its_precision_lies(block, method):
    assert aq.error(X, aq.quantize(X, aq.Scheme(Posit8(), block), method=method)).sqnr_db > 31
    assert aq.error(X, aq.quantize(X, aq.Scheme(Posit8(None), block))).sqnr_db < 6


class Rotated(aq.QuantizedTensor):
    def dequantize(self, dtype=None, *, backend=None):
        return -super().dequantize(dtype)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q: Rotated(q.scheme, q.shape, q.dtype, q.data, q.parts), "subclass"),
        (lambda q: dataclasses.replace(q, data=q.data[1:]), "packed codes"),
        (lambda q: dataclasses.replace(q, data=q.data.view("i1")), "packed codes"),
        (lambda q: dataclasses.replace(q, parts={}), "the parts"),
        (lambda q: dataclasses.replace(q, parts={"scale": q.scale.T}), "the scale"),
        (lambda q: dataclasses.replace(q, parts={"scale": q.scale.astype("f2")}), "the scale"),
    ],
)
@pytest.mark.needs("anyquant_plugins.models", "filelock")
def test_a_tensor_that_would_decode_wrongly_is_refused(spoil, message, tmp_path):
    aq.register("method", "own", lambda blocks: spoil(aq.quantize(blocks.values, blocks.scheme)))
    aq.save(tmp_path / "in.safetensors", {"fc.weight": X})
    with pytest.raises((aq.PluginError, aq.ShapeError, aq.DTypeError), match=message):
        aq.quantize_checkpoint(
            tmp_path / "in.safetensors", tmp_path / "o", "int4-g32", method="own"
        )

    class Own(ax.LayerMethod):
        def solve(self, problem):
            return spoil(super().solve(problem))

    with pytest.raises(aq.ConformanceError, match=message):
        testing.check_layer_method(Own)


@dataclass(frozen=True)
class Diffusing:
    """Each value's code makes up for the error of the one before it."""

    name, bits, min, max = "diffusing", 2, -1.5, 1.5

    def encode(self, values, rounding):
        sums = np.round(np.cumsum(np.clip(values, -1.5, 1.5) + 1.5, axis=-1))
        return np.clip(np.diff(sums, prepend=0), 0, 3).astype(np.int32)

    def decode(self, codes):
        return codes.astype(np.float32) - 1.5


@dataclass(frozen=True)
class Smoothing(Diffusing):
    def decode(self, codes):
        return (codes + np.roll(codes, 1, axis=-1)).astype(np.float32) / 2 - 1.5


@pytest.mark.needs("anyquant_plugins.models")
def test_a_layer_method_points_a_format_that_codes_blocks_to_codecs():
    with pytest.raises(aq.ConformanceError, match=r"encode of .* must be a codec"):
        testing.check_layer_method("gptq", aq.Scheme(Diffusing(), (None,)))


def test_a_format_that_codes_blocks_is_pointed_to_codecs():
    with pytest.raises(aq.PluginError, match=r"decode of .* must be a codec"):
        aq.quantize(X, aq.Scheme(Smoothing(), (None,)))


def spoilt(base, *arguments, **changes):
    kind = dataclasses.dataclass(frozen=True)(type("Spoilt", (base,), changes))
    return kind(*arguments) if arguments or base is Trits else kind


BAD_TRANSFORMS = [
    ({"inverse": lambda self, runs: runs}, "does not undo"),
    ({"orthogonal": True}, "changes lengths"),
    ({"forward": lambda self, x: x**3, "inverse": lambda self, x: np.cbrt(x)}, "linear map"),
    ({"forward": lambda self, runs: runs.astype("f8")}, "float64"),
]


@pytest.mark.parametrize(("changes", "message"), BAD_TRANSFORMS)
def test_a_wrong_transform_is_refused_in_use_and_by_the_kit(changes, message):
    with pytest.raises(aq.PluginError, match=message):
        aq.quantize(X, aq.Scheme(aq.Int(8), transform=spoilt(Shear, 8, **changes)))
    with pytest.raises(aq.ConformanceError, match=message):
        testing.check_transform(spoilt(Shear, **changes))


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"encode": lambda self, x: Trits.encode(self, x).astype("i4")}, "dtypes and shapes"),
        ({"decode": lambda self, c: Trits.decode(self, c)[:, :4]}, "dtypes and shapes"),
        ({"decode": lambda self, c: np.where(c > 242, 99, Trits.decode(self, c))}, "any bytes"),
        ({"decode": lambda self, c: -Trits.decode(self, c)}, "follows the data"),
        ({"decode": lambda self, c: Trits.decode(self, c[::-1])}, "each run alone"),
        ({"nbytes": 0.5}, "protocol"),
    ],
)
def test_the_kit_finds_a_wrong_codec(changes, rule):
    with pytest.raises(aq.ConformanceError, match=rule):
        testing.check_codec(spoilt(Trits, **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"encode": lambda self, x: Trits.encode(self, x).astype("i4")},
        {"decode": lambda self, codes: Trits.decode(self, codes) * np.float32("nan")},
    ],
)
def test_a_wrong_codec_is_refused_in_use(changes):
    with pytest.raises(aq.PluginError, match="the codec trits"):
        aq.fake_quantize(X, aq.Scheme(spoilt(Trits, **changes)))


def test_the_bundled_and_the_sample_plugins_conform():
    for name in ("h", "w"):
        testing.check_transform(name, (2, 32, 48, None))
    testing.check_transform(Shear)
    for codec in (*(f"trellis{bits}" for bits in range(2, 7)), Trits()):
        testing.check_codec(codec)
    for format in ("binary", Posit8()):
        testing.check_format(format)
    testing.check_method("mse", ["binary-row", "binary-g16-h16", "trellis2"])
