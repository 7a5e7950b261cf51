"""A library with a current device, as CuPy has, makes every array on the device of its input."""

from contextlib import contextmanager

import numpy as np
import pytest

import anyquant as aq
from anyquant_backends.numpy.backend import BACKEND
from samples import weights

X = weights((8, 64))
MAKERS = ("asarray", "astype", "arange", "full", "full_like", "ones_like", "where", "zeros", "sum")


def observe():
    first, second = (aq.observer("percentile", "int8-asym").update(X).update(X) for _ in range(2))
    return first.merge(second).params()


CALLS = {
    "quantize": lambda: aq.quantize(X, "uint4-g32", method="mse"),
    "fake_quantize": lambda: aq.fake_quantize(X, "nvfp4", method="mse"),
    "dequantize": lambda: aq.quantize(X, "nvfp4").dequantize(),
    "zero_point": lambda: aq.quantize(X, aq.Scheme("uint8", zero_point=128)).zero_point,
    "encode": lambda: aq.encode(X, "fp4"),
    "from_codes": lambda: aq.QuantizedTensor.from_codes(np.int8([1, 2]), "int4", aq.Params(2)),
    "matmul": lambda: aq.matmul(X, aq.quantize(X, "int4-g5")),
    "error": lambda: aq.error(X, aq.quantize(X, "int4")),
    "observer": observe,
    "delayed scaling": lambda: aq.FP8Quantizer(aq.FP8Config()).quantize(X),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_arrays_are_made_only_while_the_device_is_current(monkeypatch, call):
    entered, made = [], []

    @contextmanager
    def working_on(x):
        entered.append(x)
        yield x
        entered.pop()

    def watched(name, make):
        return lambda *args, **kwargs: made.append((name, bool(entered))) or make(*args, **kwargs)

    namespace = BACKEND.namespace
    monkeypatch.setattr(BACKEND, "working_on", working_on, raising=False)
    for name in MAKERS:
        monkeypatch.setattr(namespace, name, watched(name, getattr(namespace, name)))
    with aq.use_backend("reference"):
        call()
    assert made
    assert [name for name, inside in made if not inside] == []
