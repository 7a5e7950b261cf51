"""The IQ, ternary and one-bit types, beside ggml's own encoders and decoders."""

import itertools
import pickle

import numpy as np
import pytest

import anyquant as aq
import libggml
from anyquant.testing import check_codec
from anyquant_plugins.ggml import from_bytes, to_bytes
from anyquant_plugins.ggml.iq.codec import CODECS
from anyquant_plugins.ggml.iq.types import sign_table, tables_of
from samples import assert_same_tensor, weights

pytestmark = pytest.mark.needs("gguf")

NAMES = [*CODECS, "tq1_0", "tq2_0", "q1_0", "mxfp4"]
IMPORTANCE = np.exp(np.random.default_rng(0).normal(size=512)).astype(np.float32)


def awkward():
    """Rows from below fp16's smallest scales to large ones, with zeros, ties and an outlier."""
    x = weights((12, 512)) * np.geomspace(1e-9, 1e2, 12, dtype=np.float32)[:, None]
    x[0], x[5], x[6], x[7, 3] = 0, 3, np.tile([1, -1], 256), 40
    return x


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", NAMES)
def test_ggml_decodes_our_bytes_to_our_values(name):
    q = aq.quantize(awkward(), name)
    np.testing.assert_array_equal(libggml.dequantize(to_bytes(q), name), q.dequantize())
    assert abs(q.dequantize()[0]).max() < 1e-7


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", NAMES)
def test_we_decode_ggml_s_bytes_to_its_values(name):
    data = libggml.quantize(awkward()[2:], name, IMPORTANCE)
    q = from_bytes(data, name, (10, 512))
    np.testing.assert_array_equal(q.dequantize(), libggml.dequantize(data, name))
    np.testing.assert_array_equal(to_bytes(q), data)
    assert q.nbytes == data.size


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", NAMES)
def test_the_weighted_error_is_less_than_ggml_s(name):
    x = weights((32, 512))
    ours = aq.fake_quantize(x, name, method="mse", importance=IMPORTANCE)
    theirs = libggml.dequantize(libggml.quantize(x, name, IMPORTANCE), name)
    assert ((ours - x) ** 2 @ IMPORTANCE).sum() < ((theirs - x) ** 2 @ IMPORTANCE).sum()


@pytest.mark.parametrize("name", ["tq1_0", "tq2_0"])
def test_ternary_weights_come_back_exactly(name):
    x = np.sign(np.round(weights((8, 512)))) * np.float32(0.375)
    np.testing.assert_array_equal(aq.fake_quantize(x, name), x)


@pytest.mark.parametrize("name", [*CODECS, "tq1_0"])
def test_the_codecs_conform(name):
    check_codec(name)


@pytest.mark.parametrize("name", ["iq2_s", "iq1_m"])
def test_no_word_and_signs_are_nearer_than_those_chosen(name):
    codec, x, importance = CODECS[name], weights((6, 8)), IMPORTANCE[:48].reshape(6, 8)
    choices = np.full(6, 5, np.int32)
    chosen = codec.levels(codec.codes(x, importance, choices), choices)
    step = 11 * codec.kind.step / 2**codec.kind.unit
    every = (tables_of(name)[0][:, None] * sign_table(codec.kind.width("signs"))).reshape(-1, 8)
    for run, own, ours in zip(x, importance, chosen, strict=True):
        assert (ours - run) ** 2 @ own <= 1.0001 * ((every * step - run) ** 2 @ own).min()


@pytest.mark.slow_on("jax", "dask")
@pytest.mark.parametrize(("name", "method"), [*zip(CODECS, itertools.cycle(["balanced", "mse"]))])
def test_every_library_gives_the_same_bytes(xp, name, method):
    x, options = awkward()[4:9], {"method": method, "importance": IMPORTANCE}
    expected = aq.quantize(x, name, backend="reference", **options)
    q = aq.quantize(xp(x), name, **options)
    assert_same_tensor(q, expected)
    np.testing.assert_array_equal(xp.list(q.dequantize()), expected.dequantize())


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_is_saved_pickled_and_sliced(name, tmp_path):
    q = aq.quantize(weights((4, 512)), name)
    aq.save(tmp_path / "q.safetensors", {"q": q})
    for same in (aq.load(tmp_path / "q.safetensors")["q"], pickle.loads(pickle.dumps(q))):
        np.testing.assert_array_equal(to_bytes(same), to_bytes(q))
    np.testing.assert_array_equal(q[1:3, 256:].dequantize(), q.dequantize()[1:3, 256:])


def test_what_an_iq_type_cannot_hold_is_refused():
    with pytest.raises(aq.ShapeError, match="256"):
        aq.quantize(weights((2, 320)), "iq2_xs")
    with pytest.raises(aq.ScaleError, match="fp16"):
        aq.quantize(weights((2, 256)) * 1e9, "iq2_xs")
    with pytest.raises(aq.NonFiniteError):
        aq.quantize(np.full((2, 256), np.nan, np.float32), "iq2_xs")
