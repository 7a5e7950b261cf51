"""``use_backend`` takes effect, or warns that it has none."""

import warnings

import numpy as np
import pytest

import anyquant as aq
from anyquant.dispatch.lookup import chosen_backend, get_backend


def test_a_choice_outside_with_warns_at_the_caller():
    with pytest.warns(aq.AnyquantWarning, match="no effect outside a `with`") as caught:
        aq.use_backend("reference")
    assert [warning.filename for warning in caught] == [__file__]


def test_a_choice_that_is_used_is_silent():
    @aq.use_backend("reference")
    def kernels():
        return aq.which_kernels(np.ones(64, np.float32), "int8")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with aq.use_backend("numpy"):
            assert kernels() == kernels() == "reference"
            assert chosen_backend() is get_backend("numpy")
        with pytest.raises(aq.BackendError), aq.use_backend("unknown"):
            pass
        del kernels
    assert not caught
