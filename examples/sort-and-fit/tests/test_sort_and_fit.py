import pytest

import anyquant as aq
from anyquant.testing import check_block_method, check_rewrite


def test_fit_scales_conforms(xp):
    check_block_method("fit_scales", backend=xp.name, steps=2)


def test_sort_channels_conforms(xp):
    check_rewrite("sort_channels", backend=xp.name)


def test_a_bad_number_of_steps_is_refused():
    with pytest.raises(aq.OptionError, match="steps must be"):
        check_block_method("fit_scales", steps=0)
