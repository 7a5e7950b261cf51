"""A quantized tensor is checked when it is built or unpickled, so that kernels can trust it."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest

import anyquant as aq
from samples import weights

X = weights((4, 64))


def with_part(q, name, change):
    return {"parts": {**q.parts, name: change(q.parts[name])}}


def other(scheme, x=X):
    return aq.quantize(x, scheme).parts["scale"]


DAMAGE = [
    ("int4-g32", lambda q: {"shape": (1 << 17, 1024)}, aq.ShapeError, "packed codes"),
    ("int8", lambda q: {"shape": (-4, -64)}, aq.ShapeError, "at least 0"),
    ("int8-row", lambda q: {"shape": (64, 4)}, aq.ShapeError, r"scale .* \(64, 1\)"),
    ("int8", lambda q: {"shape": (np.int32(2**24 + 1), np.int32(256))}, aq.ShapeError, "codes"),
    ("int8", lambda q: {"shape": 256}, aq.DTypeError, "a shape"),
    ("int8-h32", lambda q: {"shape": (16, 16)}, aq.ShapeError, "runs of 32"),
    ("int4", lambda q: {"scheme": aq.get_scheme("int8")}, aq.ShapeError, "packed codes"),
    ("int4", lambda q: {"scheme": aq.get_scheme("int4-g32")}, aq.ShapeError, "the scale"),
    ("int4", lambda q: {"scheme": "int4"}, aq.DTypeError, "a Scheme"),
    ("int4", lambda q: {"dtype": "int8"}, aq.DTypeError, "dtype must be"),
    ("int4", lambda q: {"data": q.data[:-1]}, aq.ShapeError, "packed codes"),
    ("int4", lambda q: {"data": q.data.view(np.int8)}, aq.DTypeError, "uint8, not int8"),
    ("int4", lambda q: {"parts": {}}, aq.ShapeError, "the parts"),
    ("int4-g32", lambda q: with_part(q, "scale", np.ravel), aq.ShapeError, "the scale"),
    ("int4-g32", lambda q: with_part(q, "scale", np.float16), aq.DTypeError, "not float16"),
    ("int4-g32", lambda q: {"parts": {"scale": other("q4_0")}}, aq.DTypeError, "an array"),
    ("uint4-g32", lambda q: with_part(q, "zero_point", np.asarray), aq.DTypeError, "zero_point"),
    ("uint4-g32", lambda q: with_part(q, "zero_point", lambda z: z[1:]), aq.ShapeError, "blocks"),
    ("q4_0", lambda q: {"parts": {"scale": other("mxfp4")}}, aq.DTypeError, "quantized to fp16"),
    ("q4_0", lambda q: {"parts": {"scale": other("q4_0", X[:1])}}, aq.ShapeError, "blocks form"),
]


@pytest.mark.parametrize(("scheme", "damage", "kind", "message"), DAMAGE)
def test_a_tensor_whose_arrays_do_not_fit_is_refused(scheme, damage, kind, message):
    q = aq.quantize(X, scheme)
    with pytest.raises(kind, match=message):
        replace(q, **damage(q))
    vars(q).update(damage(q))
    with pytest.raises(kind, match=message):
        pickle.loads(pickle.dumps(q))


def test_an_unpickled_scheme_is_checked_too():
    scheme = copy.copy(aq.get_scheme("int4-g32"))
    vars(scheme)["block"] = (-32,)
    with pytest.raises(aq.SchemeError, match="positive integers"):
        pickle.loads(pickle.dumps(scheme))


def test_a_shape_that_fits_may_be_changed(xp):
    q = aq.quantize(xp(X), "int4")
    values = xp.numpy(replace(q, shape=[64, 4]).dequantize())
    np.testing.assert_array_equal(values, xp.numpy(q.dequantize()).reshape(64, 4))


@pytest.mark.parametrize("count", [3, 17, 129, 257])
def test_a_code_past_the_end_of_a_codebook_decodes_to_nan(xp, count):
    q = aq.quantize(xp(X), aq.Scheme(aq.Codebook(tuple(np.linspace(-1, 1, count))), (32,)))
    q = replace(q, data=xp(np.full(q.data.shape, 255, np.uint8)))
    assert np.isnan(xp.numpy(q.dequantize())).all()
    assert np.isnan(xp.numpy(aq.matmul(xp(X[:1]), q))).all()


@pytest.mark.eager
def test_a_given_code_past_the_end_of_a_codebook_is_refused(xp):
    with pytest.raises(aq.OptionError, match=r"3 is not a code of codebook \(0 to 2\)"):
        aq.decode(xp([0, 3], np.uint8), aq.Codebook((-1, 0, 1)))
