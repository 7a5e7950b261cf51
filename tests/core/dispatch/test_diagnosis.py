"""A library that has no backend and departs from the standard gets an error that says how."""

import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_bits, weights

W = weights((4, 32))


class Foreign(np.lib.mixins.NDArrayOperatorsMixin):
    """A stand-in for another library's array, which NumPy computes."""

    def __init__(self, values):
        self.values = values

    def __array_namespace__(self, api_version=None):
        return Namespace()

    def __getattr__(self, name):
        return wrapped(getattr(self.values, name))

    def __getitem__(self, key):
        return wrapped(self.values.__getitem__)(key)

    def __array_ufunc__(self, function, method, *arguments, **options):
        return wrapped(function)(*arguments)

    def __bool__(self):
        return bool(self.values)


class Namespace:
    __name__ = "foreign"

    def __getattr__(self, name):
        return wrapped(getattr(np, name))


def unwrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(unwrapped, value))
    return value.values if isinstance(value, Foreign) else value


def wrapped(value):
    if callable(value) and not isinstance(value, type):
        return lambda *arguments, **options: wrapped(value(*unwrapped(arguments), **options))
    return Foreign(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def unimplemented(*arguments, **options):
    raise NotImplementedError


def take_by_int64(table, indices, **options):
    if indices.dtype != np.int64:
        raise TypeError("the indices must be int64")
    return wrapped(np.take)(table, indices, **options)


@pytest.mark.parametrize(
    ("name", "function", "scheme", "lack"),
    [
        ("signbit", unimplemented, "fp8", "signbit"),  # These two are as in ndonnx.
        ("take", take_by_int64, "fp8", "take with int32 indices"),
        ("astype", lambda x, dtype: x.astype(dtype), "int8", r"astype\(copy=\)"),  # As in MLX.
    ],
)
def test_the_error_names_what_is_lacking(monkeypatch, name, function, scheme, lack):
    assert_same_bits(aq.fake_quantize(Foreign(W), scheme).values, aq.fake_quantize(W, scheme))
    monkeypatch.setattr(Namespace, name, staticmethod(function), raising=False)
    for call in (aq.quantize, aq.fake_quantize):
        with pytest.raises(aq.BackendError, match=f"lacks {lack}, .* backend plugin"):
            call(Foreign(W), scheme)


def test_other_errors_pass_unchanged(monkeypatch):
    def method(blocks):
        raise ZeroDivisionError

    monkeypatch.setattr(Namespace, "signbit", unimplemented, raising=False)
    with pytest.raises(ZeroDivisionError):
        aq.quantize(Foreign(W), "int8", method=method)


@pytest.mark.needs("ndonnx")
def test_ndonnx():
    import ndonnx

    x = ndonnx.asarray(W)
    assert_same_bits(aq.fake_quantize(x, "int8").unwrap_numpy(), aq.fake_quantize(W, "int8"))
    with pytest.raises(aq.BackendError, match="ndonnx lacks signbit"):
        aq.quantize(x, "fp8")


@pytest.mark.needs("cubed")
def test_cubed_with_its_own_spec():
    import cubed

    with cubed.config.set({"spec.allowed_mem": "200MB"}):
        x = cubed.asarray(W)
        assert_same_bits(aq.fake_quantize(x, "int8").compute(), aq.fake_quantize(W, "int8"))
    with pytest.raises(aq.BackendError, match=r"cubed lacks a way to combine.*cubed\.config"):
        aq.quantize(cubed.asarray(W, spec=cubed.Spec(allowed_mem="200MB")), "int8")
