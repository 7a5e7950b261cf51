import dask
import dask.array as da
import numpy as np
import pytest

import anyquant as aq
from samples import assert_same_tensor, weights

pytestmark = [pytest.mark.needs("dask"), pytest.mark.versions]


def refuse(*_, **__):
    raise AssertionError("something was computed")


@pytest.mark.parametrize("method", ["minmax", "percentile", "mse"])
def test_nothing_is_computed_until_asked(method):
    x = weights((8, 40))
    with dask.config.set(scheduler=refuse):
        q = aq.quantize(da.from_array(x, (3, 25)), "int4-g16", method=method)
        assert all(isinstance(each, da.Array) for each in (q.codes, q.scale, q.dequantize()))
    assert_same_tensor(q, aq.quantize(x, "int4-g16", method=method, backend="reference"))


def test_lazy_arrays_propagate_since_they_cannot_raise():
    x = da.from_array(np.float32([7, np.inf, np.nan, -2.2]), 2)
    with dask.config.set(scheduler=refuse):
        values, q = aq.fake_quantize(x, "int4"), aq.quantize(x, "int4")
    np.testing.assert_array_equal(values.compute(), [7, np.inf, np.nan, -2])
    assert np.isnan(q.dequantize().compute()).all()
    assert aq.fake_quantize(x, "int4", nonfinite="saturate").compute().tolist() == [7, 7, 0, -2]
    codes = aq.encode(x, "int4")
    with pytest.raises(aq.NonFiniteError, match="int4 has no NaN"):
        codes.compute()


@pytest.mark.parametrize("name", ["minmax", "moving_average", "percentile"])
def test_an_observer_reduces_over_the_chunks(name):
    x = weights((30, 4))
    ours = aq.observer(name, "uint8-ch1").update(da.from_array(x, (7, 3))).state_dict()
    for key, expected in aq.observer(name, "uint8-ch1").update(x).state_dict().items():
        assert isinstance(ours[key], np.ndarray)
        np.testing.assert_array_equal(ours[key], expected)
